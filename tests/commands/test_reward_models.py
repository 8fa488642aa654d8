import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import rmkit
from rmkit.errors import InputError, RunError
from tests import tiny

LEARN = {"learning_rate": 5e-3, "num_train_epochs": 8, "probe_samples": 0}
STOCK = """
import json, sys, peft, transformers
for folder, texts in json.loads(sys.argv[1]):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if folder.endswith("adapter"):
        auto = peft.AutoPeftModelForSequenceClassification
        model = auto.from_pretrained(folder, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    print(json.dumps(model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist()))
assert "rmkit" not in sys.modules
"""


def scores(run, name="chosen_score"):
    return [row[name] for row in run.examples()]


@pytest.mark.slow
def test_a_fresh_process_with_stock_libraries_gives_the_same_scores(run, world, tmp_path):
    pytest.importorskip("bitsandbytes")
    padded_with_eos = tiny.save(tmp_path / "gpt2", "gpt2", pad_token_id=1)
    lone = tiny.tokenizer()
    lone.pad_token = "<eos>"
    lone.save_pretrained(padded_with_eos)
    cases = {
        "merged": ({"model": padded_with_eos}, {}),
        "adapter": ({"model": padded_with_eos}, {"merge": False}),
        "full": ({"model": world.lm, "lora": False}, {}),
        "4bit": ({"model": world.lm, "load_in_4bit": True}, {}),
        "encoder": ({"model": tiny.save(tmp_path / "bert", "bert", scorer=True, num_labels=3)}, {}),
    }
    jobs, wanted = [], []
    for name, (options, how) in cases.items():
        trained = run("train_rm", data=world.pairs, eval_data=world.test, **LEARN | {"num_train_epochs": 1}, **options)
        rmkit.export(trained.path, out=tmp_path / name, device="cpu", **how)
        jobs.append([str(tmp_path / name), [row["prompt"] + row["chosen"] + "<eos>" for row in trained.examples()]])
        wanted.append(scores(trained))
        assert scores(run("score", model=trained.path, data=world.test)) == pytest.approx(wanted[-1], abs=1e-5)
    printed = subprocess.run(
        [sys.executable, "-c", STOCK, json.dumps(jobs)], capture_output=True, text=True, check=True
    ).stdout
    np.testing.assert_allclose([json.loads(line) for line in printed.splitlines()], wanted, atol=1e-4)
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["pad_token_id"] != 1
    assert "pairs.jsonl" in (tmp_path / "merged" / "README.md").read_text()
    with pytest.raises(InputError, match="not empty"):
        rmkit.export(trained.path, out=tmp_path / "full")


@pytest.mark.slow
def test_export_refuses_a_changed_base_and_pushes_privately(run, world, tmp_path, monkeypatch):
    import huggingface_hub

    trained, calls = run("train_sft", model=tiny.save(tmp_path / "lm"), data=world.pairs, eval_share=0), []
    info = type("Info", (), {"repo_id": "me/model", "private": True})
    monkeypatch.setattr(huggingface_hub, "create_repo", lambda name, private, **_: calls.append(private) or info)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda name: info)
    monkeypatch.setattr(huggingface_hub, "upload_folder", lambda **upload: calls.append(upload["allow_patterns"]))
    rmkit.export(trained.path, out=tmp_path / "a", push_to_hub="me/model", device="cpu")
    assert calls[0] is True
    assert {"model.safetensors", "README.md", "generation_config.json"} <= set(calls[1])
    tiny.save(tmp_path / "lm", seed=9)
    with pytest.raises(RunError, match="differs from the run's own outputs"):
        rmkit.export(trained.path, out=tmp_path / "b", device="cpu")
    assert not (tmp_path / "b").exists()


@pytest.mark.slow
def test_training_learns_remembers_and_notices_its_own_data(run, world):
    trained = run("train_rm", model=world.chat, data=world.pairs, eval_share=0.3, chat_template="plain", **LEARN)
    assert trained.metrics["accuracy"] > 0.9
    assert (trained.metrics["prompt_overlap"], trained.metrics["n"] + trained.metrics["train_rows"]) == (0, 48)
    record = json.loads((trained.path / "model" / "rmkit.json").read_text())
    every = scores(trained) + scores(trained, "rejected_score")
    assert (record["score_mean"], record["score_std"]) == pytest.approx((np.mean(every), np.std(every)))
    again = run("eval_rm", model=trained.path, data=world.pairs, probe_samples=0)
    assert again.summary["details"]["rendered"][0][0].startswith("User: ")
    assert again.metrics["pair_overlap"] == trained.metrics["train_rows"] / 48
    assert "train-overlap" in tiny.codes(again)
    tiny.assert_same_weights(trained, run("train_rm", config=trained.path / "config.yaml"), 0)


@pytest.mark.slow
def test_a_reward_model_can_start_from_an_sft_adapter(run, world):
    sft = run("train_sft", model=world.lm, data=world.pairs, eval_share=0, learning_rate=1e-2)
    trained = run("train_rm", model=sft.path, data=world.pairs, learning_rate=1e-9, max_steps=1, probe_samples=0)
    shared = tiny.weights(sft)
    torch.testing.assert_close({name: tiny.weights(trained)[name] for name in shared}, shared)


@pytest.mark.slow
def test_ranked_lists_ties_margins_and_ratings_by_hand(run, world, tmp_path):
    rows = [
        {"prompt": "a", "responses": [" cat", " dog", " red"], "scores": [3, 1, 1]},
        {"prompt": "the", "responses": [" no", " yes"], "scores": [0, 4]},
    ]
    options = {"model": world.rm, "data": tiny.jsonl(tmp_path / "d.jsonl", rows), "eval_share": 0}
    a, b, c, yes, no = rmkit.Scorer(world.rm, device="cpu")(
        ["a"] * 3 + ["the"] * 2, [" cat", " dog", " red", " yes", " no"]
    )

    def logistic(gap, target):
        return target * math.log1p(math.exp(-gap)) + (1 - target) * math.log1p(math.exp(gap))

    ranked = run("train_rm", **options, keep_ties=True, label_smoothing=0.1, margin="scores", margin_scale=0.5)
    first = (logistic(a - b - 1, 0.9) + logistic(a - c - 1, 0.9) + logistic(b - c, 0.5)) / 3
    assert ranked.steps()[0]["loss"] == pytest.approx((first + logistic(yes - no - 2, 0.9)) / 2, rel=1e-5)
    fitted = run("train_rm", **options, loss_type="regression", eval_data=options["data"], probe_samples=0)
    wanted = (((a - 3) ** 2 + (b - 1) ** 2 + (c - 1) ** 2) / 3 + ((yes - 4) ** 2 + no**2) / 2) / 2
    assert fitted.steps()[0]["loss"] == pytest.approx(wanted, rel=1e-5)
    assert {"rmse", "best_of_n"} <= fitted.metrics.keys()


def test_score_writes_candidates_as_a_list_and_calls_no_tie_a_mistake(run, world):
    candidates = run("score", model=world.reward("length"), data=[{"prompt": "q", "responses": ["a", "ccc", "bb"]}])
    (row,) = candidates.examples()
    assert (row["scores"], {"chosen", "rejected", "correct"} & row.keys()) == ([1, 3, 2], set())
    tied = run("score", model=world.reward("constant"), data=world.test)
    assert {row["tied"] for row in tied.examples()} == {1}
    assert "confident mistakes" not in tied.report.read_text()


def test_a_constant_scorer_has_only_ties(run, world):
    result = run("eval_rm", model=world.reward("constant"), data=world.test)
    assert (result.metrics["accuracy"], result.metrics["tie_rate"], result.status) == (0, 1, "passed")
    assert run("eval_rm", model=world.reward("constant"), data=world.test, min_accuracy=0.1).status == "failed"


def test_counting_characters_is_exposed_and_all_follows_from_the_examples(run, world, tmp_path):
    rows = [row | {"Topic": f"t{i % 3}"} for i, row in enumerate(tiny.pairs(60))]
    data = tiny.jsonl(tmp_path / "d.jsonl", rows)
    result = run(
        "eval_rm",
        model=world.reward("length"),
        baseline=world.reward("good"),
        data=data,
        slice_by=["topic"],
        cluster_by="topic",
    )
    longer, m = [len(row["chosen"]) > len(row["rejected"]) for row in rows], result.metrics
    assert m["accuracy"] == m["longer_wins"] == np.mean(longer)
    assert (m["n"], m["n_clusters"], m["accuracy_shorter"], m["length_correlation"]) == (60, 3, 0, pytest.approx(1))
    assert m["accuracy/topic/t1"] == np.mean(longer[1::3])
    assert (m["probe/filler"], m["probe/duplication"], m["probe/empty"], m["probe/cut_off"]) == (1, 1, 0, 0)
    assert (m["flipped_to_wrong"], m["flipped_to_right"]) == (60 - sum(longer), 0)
    paired = stats.ttest_1samp([np.mean(longer[i::3]) - 1 for i in range(3)], 0).confidence_interval()
    assert (m["gain_over_baseline_low"], m["gain_over_baseline_high"]) == pytest.approx(tuple(paired))
    assert {"no-better-than-length", "length-bias", "probe-filler", "few-clusters"} <= tiny.codes(result)
    written = list(result.examples())
    assert m["accuracy"] == np.mean([row["chosen_score"] > row["rejected_score"] for row in written])
    assert m["margin"] == pytest.approx(np.mean([row["margin"] for row in written]))
    assert m["probe/shuffle"] == np.mean([row["probes"].get("shuffle", 0) > 0 for row in written])
    with pytest.raises(InputError, match="Did you mean 'topic'"):
        run("eval_rm", model=world.reward("length"), data=data, slice_by=["topics"])


def test_functions_are_called_as_trl_calls_them(run, tmp_path):
    seen = {}

    def recording(**arguments):
        seen.update(arguments)
        return [None, 2.0]

    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    data = tiny.jsonl(tmp_path / "d.jsonl", [{"messages": turns, "level": 3}, {"messages": turns}])
    result = run("score", model=recording, data=data)
    assert {name: seen[name] for name in ("prompts", "completions", "completion_ids", "level")} == {
        "prompts": [turns[:1]] * 2,
        "completions": [turns[1:]] * 2,
        "completion_ids": None,
        "level": [3, None],
    }
    assert (scores(result, "score"), result.metrics["not_applicable"]) == ([None, 2.0], 1)
    summed = run("score", model=[recording, lambda completions: [1, 1]], reward_weights=[2, -0.5], data=data)
    assert scores(summed, "score") == [-0.5, 3.5]
    for function, message in (
        (lambda **_: 1 / 0, "raised ZeroDivisionError"),
        (lambda **_: [math.nan, 1], "NaN for .*line 1"),
        (lambda **_: [1], "length 1 for 2"),
    ):
        with pytest.raises(RunError, match=message):
            run("score", model=function, data=data)


@pytest.mark.slow
def test_a_missing_head_is_an_error_and_labels_become_log_odds(run, world, tmp_path):
    with pytest.raises(InputError, match="no trained score head"):
        run("score", model=world.lm, data=world.test)
    path = tiny.save(tmp_path / "three", "bert", scorer=True, num_labels=3)
    with pytest.raises(InputError, match="--reward-label"):
        rmkit.Scorer(path)
    p = transformers.AutoModelForSequenceClassification.from_pretrained(path)(
        **tiny.tokenizer()("a cat<eos>", return_tensors="pt")
    ).logits.softmax(1)
    assert rmkit.Scorer(path, reward_label="LABEL_2", device="cpu")(["a"], [" cat"]) == pytest.approx(
        [p[0, 2].logit().item()], abs=1e-5
    )


@pytest.mark.slow
def test_a_dpo_policy_scores_by_its_implicit_reward(run, world):
    policy = run(
        "dpo", model=world.lm, data=world.pairs, eval_data=world.test, learning_rate=5e-3, beta=0.2, num_train_epochs=2
    )
    assert policy.metrics["accuracy"] > 0.9
    assert scores(run("eval_rm", model=policy.path, data=world.test, probe_samples=0)) == pytest.approx(
        scores(policy), abs=1e-5
    )
    assert run("eval_rm", model=world.lm, ref_model=world.lm, data=world.test, probe_samples=0).metrics["tie_rate"] == 1


def test_inspect_counts_what_is_wrong_with_data(run, world, tmp_path):
    rows = tiny.pairs(10)
    rows += [
        rows[0],
        rows[1] | {"chosen": rows[1]["rejected"], "rejected": rows[1]["chosen"]},
        rows[2] | {"chosen": " a<eos> b"},
    ]
    rows += [rows[3] | {"chosen": rows[3]["rejected"]}]
    tiny.tokenizer().save_pretrained(folder := tmp_path / "no-weights")
    tiny.model().config.save_pretrained(folder)
    held = tiny.jsonl(tmp_path / "e.jsonl", rows[:1] + tiny.pairs(3, seed=5))
    result = run("inspect", model=folder, data=tiny.jsonl(tmp_path / "d.jsonl", rows), eval_data=held)
    assert [result.summary["data"][key] for key in ("read", "kept", "dropped")] == [14, 13, {"identical": 1}]
    assert [result.metrics[key] for key in ("duplicates", "contradictions", "prompt_overlap")] == [1, 2, 0.25]
    assert [{key: row[key] for key in rows[0]} for row in result.examples()] == rows[:13]
    whole = sum(
        len(tiny.tokenizer()(row["prompt"] + row[side], split_special_tokens=True)["input_ids"]) + 1
        for row in rows[:13]
        for side in ("chosen", "rejected")
    )
    assert result.metrics["sharing_saves"] == pytest.approx(1 - result.metrics["tokens"] / whole)
    assert "control-tokens" in tiny.codes(result)


def test_rows_without_a_prompt_are_reported(run, world, tmp_path):
    data = tiny.jsonl(tmp_path / "d.jsonl", [{"chosen": "yes", "rejected": "no"}])
    assert "no-prompt" in tiny.codes(run("inspect", model=world.lm, data=data), "warning")
    assert "no-prompt" not in tiny.codes(run("inspect", model=world.lm, data=data, columns="prompt="))


def test_a_prompt_that_runs_into_its_answer_is_noticed(run, world, tmp_path):
    data = tiny.jsonl(tmp_path / "d.jsonl", [{"prompt": "Well?", "chosen": "yes", "rejected": "no"}])
    assert "no-separator" in tiny.codes(run("inspect", model=world.lm, data=data))
    assert "no-separator" not in tiny.codes(run("inspect", model=world.lm, data=data, chat_template="plain"))
    assert "no-separator" not in tiny.codes(run("inspect", model=world.lm, data=world.pairs))
