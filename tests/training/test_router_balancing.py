"""A router that trains gets transformers' load-balancing loss, whatever the engine and the micro-batches."""

import datasets
import pytest
import torch
import transformers
import trl
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from rmkit.errors import InputError
from rmkit.training.optimizer import Optimizer
from tests import tiny
from tests.models import forms

pytestmark = pytest.mark.slow
ROWS = tiny.pairs(6)
COEFFICIENT = 0.5
ONE_STEP = {"max_steps": 1, "batch_size": 6, "eval_share": 0, "lora": False, "max_grad_norm": 0}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    forms.mixture(folder)
    forms.edit_json(folder / "config.json", router_aux_loss_coef=COEFFICIENT)
    return folder


@pytest.fixture
def data(tmp_path):
    return tiny.jsonl(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def gradients(monkeypatch):
    """Of the last step, by the names of the weights."""
    found = {}
    step = Optimizer.step

    def noting(optimizer, *arguments):
        found.update({name: weight.grad.clone() for name, weight in optimizer._parameters.items()})
        step(optimizer, *arguments)

    monkeypatch.setattr(Optimizer, "step", noting)
    return found


def stock_imbalance(model, rows=ROWS):
    texts = [row["prompt"] + row[side] + "<eos>" for row in rows for side in ("chosen", "rejected")]
    inputs = tiny.tokenizer()(texts, padding=True, return_tensors="pt")
    logits = model.base_model(**inputs, output_router_logits=True).router_logits
    return load_balancing_loss_func(logits, 4, 2, inputs["attention_mask"])


@pytest.fixture(scope="module")
def trl_step(mixture, tmp_path_factory):
    """The loss of TRL's DPO trainer on one batch of all rows, and the model with its gradients."""
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(mixture) for _ in range(2))
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    arguments = trl.DPOConfig(str(tmp_path_factory.mktemp("trl")), **quiet)
    rows = datasets.Dataset.from_list(ROWS)
    trainer = trl.DPOTrainer(model, reference, arguments, train_dataset=rows, processing_class=tiny.tokenizer())
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item(), trainer.model


@pytest.mark.parametrize("engine", ["fused", "packed", "stock"])
@pytest.mark.parametrize("memory", [{}, {"max_batch_tokens": 20, "gradient_checkpointing": True}], ids=["whole", "cut"])
def test_the_loss_and_gradient_of_dpo_are_trls(engine, memory, mixture, data, run, gradients, trl_step, monkeypatch):
    monkeypatch.setattr("rmkit.engine.fused.engine.row_multiple", lambda _: 16)  # as on a GPU, rows end in filler
    (step,) = run("dpo", model=mixture, data=data, engine=engine, **memory, **ONE_STEP).steps()
    loss, model = trl_step
    assert step["loss"] == pytest.approx(loss, rel=1e-5)
    assert step["aux_loss"] == pytest.approx(stock_imbalance(model).item(), rel=1e-5)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(gradients[name], weight.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", forms.EXPERTS)
def test_a_reward_model_gains_just_the_gradient_of_that_loss(kind, data, run, gradients, tmp_path):
    stock = forms.mixture(tmp_path / "model", kind)
    options = ONE_STEP | {"model": tmp_path / "model", "data": data, "max_batch_tokens": 20}
    (without,) = run("train_rm", **options, router_aux_loss_coef=0).steps()
    plain = dict(gradients)
    (step,) = run("train_rm", **options, router_aux_loss_coef=2).steps()
    added = 2 * stock_imbalance(stock)
    added.backward()
    assert "aux_loss" not in without
    assert step["loss"] - without["loss"] == pytest.approx(added.item(), rel=1e-4)
    for name, weight in stock.named_parameters():
        if weight.grad is not None:
            torch.testing.assert_close(gradients[name] - plain[name], weight.grad, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("command", ["train_sft", "online_dpo", "grpo"])
def test_the_other_commands_do_not_depend_on_the_engine_or_the_cut(command, mixture, data, run, gradients, world):
    options = ONE_STEP | {"model": mixture, "data": data}
    if command != "train_sft":
        options |= {"reward_model": world.reward("length"), "num_generations": 2, "max_new_tokens": 2}
        options |= {"preflight": False, "min_reward_gap": 2, "beta": 0.1}  # so that some prompts are tied
    (whole,) = run(command, **options, engine="fused").steps()
    wanted = dict(gradients)
    (cut,) = run(command, **options, engine="packed", max_batch_tokens=12).steps()
    assert whole["aux_loss"] > 1.5
    assert (cut["loss"], cut["aux_loss"]) == pytest.approx((whole["loss"], whole["aux_loss"]), rel=1e-4)
    torch.testing.assert_close(gradients, wanted, atol=1e-5, rtol=1e-3)


def test_only_a_router_that_trains_is_balanced(mixture, data, run, world, tmp_path):
    options = ONE_STEP | {"data": data, "lora": True}
    assert "aux_loss" not in run("dpo", model=mixture, **options).steps()[0]
    for model in (mixture, world.lm):
        with pytest.raises(InputError, match="--router-aux-loss-coef has no effect"):
            run("dpo", model=model, router_aux_loss_coef=0.1, **options)
    base = transformers.AutoModelForCausalLM.from_pretrained(mixture)
    adapted = forms.adapted(base, tmp_path / "adapter", target_modules=["q_proj"], target_parameters=["gate.weight"])
    (step,) = run("dpo", model=tmp_path / "adapter", **options).steps()
    assert step["aux_loss"] == pytest.approx(stock_imbalance(adapted.get_base_model()).item(), rel=1e-5)
