"""Which forwards run in fp8. A CPU gives the same rounding without 8-bit arithmetic."""

from types import SimpleNamespace

import pytest
import torch

from rmkit.engine.fused import projections
from rmkit.engine.selection import choose_engine
from rmkit.engine.settings import EngineSettings
from rmkit.errors import InputError
from rmkit.hardware import Hardware
from tests.engine.plain import CPU, build, forest, gradient, plain_scores, with_lora

FP8 = EngineSettings(fp8=True)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_policys_log_probs_are_untouched_and_its_gradient_is_close(monkeypatch, checkpointing, as_on_a_gpu):
    monkeypatch.setattr(projections, "lora_gating", SimpleNamespace(serves=lambda x: as_on_a_gpu))
    model = with_lora(build(initializer_range=0.05))
    results = []
    for fp8 in (False, True):
        engine = choose_engine(model, CPU, settings=EngineSettings(fp8=fp8, checkpointing=checkpointing))
        with engine.forward("train"):
            logps = engine.logps(forest()).sum(1)
            results.append((logps, gradient(model, logps)))
    (exact, exact_gradient), (logps, rounded_gradient) = results
    assert torch.equal(logps, exact)
    assert 0.005 < (rounded_gradient - exact_gradient).norm() / exact_gradient.norm() < 0.08


def test_a_frozen_reward_model_scores_in_fp8_whatever_the_batch():
    model = build(scorer=True).requires_grad_(False)
    engine = choose_engine(model, CPU, settings=FP8)
    scores = engine.scores(forest())
    assert 1e-3 < (scores - plain_scores(model, forest())).abs().max() < 0.3
    torch.testing.assert_close(torch.cat([engine.scores([tree]) for tree in forest()]), scores, atol=1e-4, rtol=0)
    with engine.without_fp8():
        torch.testing.assert_close(engine.scores(forest()), plain_scores(model, forest()), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_a_reward_model_trains_in_fp8_and_is_evaluated_as_it_will_be_used(kind):
    model = with_lora(build(kind, scorer=True), "SEQ_CLS")
    exact = plain_scores(model, forest())
    engine = choose_engine(model, CPU, settings=FP8)
    with engine.forward("train"):
        assert not torch.allclose(engine.scores(forest()), exact, atol=1e-3)
    with engine.forward("reward"):
        torch.testing.assert_close(engine.scores(forest()), exact, atol=1e-4, rtol=1e-5)


def test_weights_that_train_and_slower_engines_have_no_fp8():
    assert not choose_engine(build(), CPU, settings=FP8).has_fp8
    assert not choose_engine(with_lora(build()), CPU, "packed", settings=FP8).has_fp8


def test_older_cards_and_other_precisions_are_refused(monkeypatch):
    with pytest.raises(InputError, match="compute capability 8.9.*CPU"):
        CPU.require_fp8()
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    with pytest.raises(InputError, match="compute capability 8.9.*A100"):
        Hardware(torch.device("cuda"), torch.bfloat16).require_fp8()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.raises(InputError, match="bf16 only"):
        Hardware(torch.device("cuda"), torch.float16).require_fp8()
