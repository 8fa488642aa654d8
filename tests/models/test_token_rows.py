"""The rows of a user's added tokens train under LoRA if they are untrained, and otherwise cost nothing."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import rmkit
from rmkit.models.tuning import Tuning
from tests import tiny
from tests.models import forms
from tests.models.test_loading import ONE_STEP, load, trainable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TAG = forms.TOKENS["vocab_size"]


def with_tag(folder, row, kind="llama", **changes):
    """A model whose tokenizer has `<tag>`, with a row that is "trained", the "mean" of the others, or "outside"."""
    model = tiny.model(kind, **changes)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tag>"])
    if row != "outside":
        model.resize_token_embeddings(len(tokenizer), mean_resizing=row == "mean")
    forms.stored(model, folder, tokenizer)
    return folder


@pytest.mark.parametrize(
    ("scorer", "tied", "tables"), [(False, False, 2), (False, True, 1), (True, False, 1), (True, True, 1)]
)
@pytest.mark.parametrize("row", ["trained", "mean", "outside"])
def test_only_untrained_rows_train(row, scorer, tied, tables, tmp_path):
    folder = with_tag(tmp_path, row, tie_word_embeddings=tied)
    model, found = load(folder, scorer=scorer, tuning=Tuning(token_rows=[TAG]))
    assert sum("trainable_tokens" in name for name in trainable(model)) == (0 if row == "trained" else tables)
    assert not found


def test_new_rows_never_replace_a_head_that_the_config_calls_tied(tmp_path):
    forms.edit_json(with_tag(tmp_path, "outside") / "config.json", tie_word_embeddings=True)
    wanted = forms.logits(AutoModelForCausalLM.from_pretrained(tmp_path))
    model, _ = load(tmp_path, tuning=Tuning(lora=False, token_rows=[TAG]))
    model.save_pretrained(tmp_path / "saved")
    for grown in (model, AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        assert forms.logits(grown).shape[-1] == TAG + 1
        torch.testing.assert_close(forms.logits(grown)[..., :TAG], wanted)
    with pytest.raises(rmkit.InputError, match="Set tie_word_embeddings to false"):
        load(tmp_path, tuning=Tuning(token_rows=[TAG]))


def test_a_token_that_is_never_written_needs_no_output_row(tmp_path):
    def clear_output_row(tensors):
        tensors["lm_head.weight"][TAG] = 0
        return tensors

    forms.edit_tensors(with_tag(tmp_path, "trained") / "model.safetensors", clear_output_row)
    for by_embedding_only in (False, True):
        model, _ = load(tmp_path, tuning=Tuning(token_rows=[TAG], by_embedding_only=by_embedding_only))
        assert any("trainable_tokens" in name for name in trainable(model)) != by_embedding_only


def test_rows_that_cannot_train_are_named(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(with_tag(tmp_path / "base", "mean"))
    forms.adapted(base, tmp_path / "adapter", target_modules=["q_proj"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "adapter" / name).unlink()
    assert "<tag>" in load(tmp_path / "adapter", tuning=Tuning(token_rows=[TAG]))[1]["token-rows-frozen"]
    assert not load(tmp_path / "adapter", tuning=Tuning(lora=False, token_rows=[TAG]))[1]
    assert "token-rows-frozen" in load(with_tag(tmp_path / "t5", "mean", "t5"), tuning=Tuning(token_rows=[TAG]))[1]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "row"), [("train_sft", "mean"), ("dpo", "outside"), ("train_rm", "outside")])
def test_the_row_is_learned_and_exported(command, row, run, tmp_path):
    rows = [pair | {"chosen": "<tag>" + pair["chosen"]} for pair in tiny.pairs(4)]
    data = tiny.jsonl(tmp_path / "rows.jsonl", rows)
    trained = run(command, model=with_tag(tmp_path / "base", row), data=data, **ONE_STEP)
    auto = AutoModelForSequenceClassification if command == "train_rm" else AutoModelForCausalLM
    out = rmkit.export(trained.path, out=tmp_path / "out", device="cpu").path
    table = auto.from_pretrained(out).get_input_embeddings().weight
    assert (table[TAG] - table[:TAG].mean(0)).abs().mean() > 5e-4  # Adam's first step is the learning rate
    torch.testing.assert_close(table[:TAG], tiny.model().get_input_embeddings().weight)
    if command == "dpo":  # its reference has no row for the token either
        assert run("eval_rm", model=trained.path, data=data, probe_samples=0).metrics["accuracy"] == 1
    if command == "train_sft":
        assert "token-rows-frozen" not in tiny.codes(run("train_rm", model=trained.path, data=data, **ONE_STEP))
