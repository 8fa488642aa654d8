"""Online training with `--generator URL`, against a server that really samples from the adapters that it is sent."""

import os
import signal
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from rmkit.errors import InputError, RunError
from rmkit.options.commands.policy_training import GrpoOptions
from rmkit.policy.sampling import Sampling
from rmkit.policy.vllm.client import VllmClient
from rmkit.policy.vllm.replicas import GroupRequest, Replicas
from rmkit.results.config import layered
from rmkit.training.group_losses import sampler_weights
from tests import tiny
from tests.models import forms
from tests.training.vllm_server import serving

slow = pytest.mark.slow
LOADS_OF_THE_CHECKS = 3


@pytest.fixture
def vllm(world):
    with serving(world.lm) as server:
        yield server


@pytest.fixture
def train(run, world, vllm, tmp_path):
    options = {"model": world.lm, "data": world.pairs, "limit": 4, "eval_share": 0, "out": tmp_path / "out"}
    options |= {"reward_model": world.reward("length"), "generator": vllm.url, "preflight": False}
    options |= {"batch_size": 2, "num_generations": 4, "max_new_tokens": 3, "max_steps": 3, "learning_rate": 3e-3}
    return lambda command="grpo", **changes: run(command, **options | changes)


def names(vllm, route, key="lora_name"):
    return [request[key] for request in vllm.requests(f"/v1/{route}")]


@slow
@pytest.mark.parametrize("command", ["grpo", "online_dpo"])
def test_each_step_samples_from_a_new_adapter_and_none_is_left(train, vllm, world, tmp_path, command):
    vllm.fault = "hides /tokenize" if command == "grpo" else None
    folder = {"generator_folder": tmp_path / "shared"} if command == "grpo" else {}
    result = train(command, temperature=0.8, generator=f"{vllm.url}/v1/", eval_data=world.test, eval_limit=2, **folder)
    assert all(step["val/sampler_gap"] < 1e-4 for step in result.steps())
    assert [check["passed"] for check in result.summary["checks"] if "generator" in check["name"]] == [True] * 3

    loaded = names(vllm, "load_lora_adapter")
    paths = names(vllm, "load_lora_adapter", "lora_path")
    assert len(set(loaded)) == len(set(paths)) == LOADS_OF_THE_CHECKS + 1 + 3 + 1
    assert names(vllm, "unload_lora_adapter") == loaded
    assert names(vllm, "completions", "model")[-8:] == [name for name in loaded[-4:] for _ in range(2)]
    assert not any(map(os.path.exists, map(os.path.dirname, paths)))
    assert all(path.startswith(str(tmp_path / ("shared" if folder else "out"))) for path in paths)
    last = vllm.requests("/v1/completions")[-1]
    assert (last["temperature"], last["top_k"], last["top_p"], last["stop_token_ids"]) == (0.8, 0, 1, [1])


@slow
def test_sampling_ahead_is_one_batch_stale_and_corrected_for(train, vllm):
    steps = train(generator_ahead=True, vllm_importance_sampling_mode="token_truncate").steps()
    first, second, _ = names(vllm, "load_lora_adapter")[LOADS_OF_THE_CHECKS:]
    assert sorted(names(vllm, "completions", "model")[-6:]) == [first] * 4 + [second] * 2
    assert [step["val/sampler_gap"] > 1e-3 for step in steps] == [False, True, True]
    assert steps[1]["sampling/importance_sampling_ratio/mean"] != pytest.approx(1, abs=1e-4)
    assert not vllm.adapters


@slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("dies", "cannot be reached"),
        ("stalls", "no reply for 1 seconds"),
        ("returns too few", "3 samples for a prompt, where 4"),
        ("aborts", "finish_reason: abort"),
        ("ignores", "ignores the adapter"),
        ("is stale", "stale adapter"),
    ],
)
def test_a_server_that_fails_costs_no_finished_step(train, vllm, tmp_path, fault, said):
    def reward(completions, trainer_state, **_):
        if trainer_state.global_step == 1:
            vllm.fault = fault
        return [len(text) for text in completions]

    with pytest.raises(RunError, match=said):
        train(reward_model=reward, generator_timeout=1 if fault == "stalls" else 600)
    assert [path.name for path in tmp_path.glob("out/checkpoints/*")] == ["step-00000002"]
    if fault == "dies":
        assert len(train(reward_model=reward, resume=True, generator="auto").steps()) == 3


@slow
def test_sigterm_ends_the_wait_for_the_server(train, vllm, monkeypatch):
    sample = vllm.completions

    def terminating(request):
        if len(vllm.history) == LOADS_OF_THE_CHECKS + 2 and not vllm.released.is_set():
            os.kill(os.getpid(), signal.SIGTERM)
            vllm.released.wait()
        return sample(request)

    monkeypatch.setattr(vllm, "completions", terminating)
    monkeypatch.setattr("rmkit.policy.vllm.generator.FAREWELL_SECONDS", 0.01)
    with pytest.raises(RunError, match="SIGTERM after step 1 of 3"):
        train()


@slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("has other weights", "does not hold this run's base model"),
        ("has other tokens", "has another tokenizer"),
        ("has a short context", "--max-model-len"),
        ("ignores", "ignores the adapter that it is sent"),
        ("has no LoRA routes", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
    ],
)
def test_the_wrong_server_is_refused_before_training(train, vllm, tmp_path, fault, said):
    vllm.fault = fault
    if fault == "has other weights":
        vllm.load(tiny.save(tmp_path / "other", seed=5))
    if fault == "has other tokens":
        vllm.tokenizer.add_tokens(["return"])
    if fault == "has a short context":
        vllm.max_model_len = 6
    with pytest.raises((InputError, RunError), match=said):
        train(temperature=0.5)
    assert not vllm.adapters
    assert not (tmp_path / "out" / "metrics.csv").exists()


@slow
def test_processed_log_probs_train_as_raw_ones_do(train, vllm, tmp_path):
    raw = train(temperature=0.5, max_steps=2)
    vllm.fault = "processes log-probs"
    tiny.assert_same_steps(train(temperature=0.5, max_steps=2, out=tmp_path / "processed"), raw)


@slow
def test_all_weights_reach_the_server_which_gets_its_own_back(train, vllm, tmp_path):
    result = train(lora=False)
    assert all(step["val/sampler_gap"] < 1e-4 and step["grad_norm"] > 0 for step in result.steps())
    first, disturbed, undisturbed, *_, last, restored = (forms.logits(model) for model in vllm.history)
    assert [torch.equal(first, other) for other in (disturbed, undisturbed, last, restored)] == [0, 1, 0, 1]
    assert not vllm.is_paused
    for fault, said in [("skips", "or a part of them"), ("is not in dev mode", "VLLM_SERVER_DEV_MODE=1")]:
        vllm.fault = fault
        with pytest.raises((InputError, RunError), match=said):
            train(lora=False, out=tmp_path / fault)


@slow
def test_a_server_that_reloads_badly_is_helped_or_named(train, vllm, tmp_path, capfd):
    vllm.load(tiny.save(tmp_path / "tied", tie_word_embeddings=True))
    vllm.fault = "has a packed head"
    result = train(model=vllm.folder, lora=False, max_steps=2)
    assert all(step["val/sampler_gap"] < 1e-4 for step in result.steps())
    assert torch.equal(forms.logits(vllm.whole), forms.logits(vllm.base()))
    assert "Restart" not in "".join(capfd.readouterr())

    vllm.fault = "reloads badly"
    with pytest.raises(InputError, match="drop --no-lora"):
        train(model=vllm.folder, lora=False, out=tmp_path / "badly")
    assert "Restart" in "".join(capfd.readouterr())


@slow
@pytest.mark.parametrize("fault", ["dies", "stalls", "is stale"])
def test_losing_a_replica_changes_no_update(train, vllm, world, tmp_path, monkeypatch, fault):
    monkeypatch.setattr("rmkit.policy.vllm.generator.FAREWELL_SECONDS", 1)
    alone = train(out=tmp_path / "alone")
    with serving(world.lm) as second:
        second.fault, second.healthy_loads = fault, LOADS_OF_THE_CHECKS + 1
        if fault == "stalls":
            monkeypatch.setattr(
                VllmClient, "timeout", property(lambda client: _timeout(client, second), _ignore), False
            )
        both = train(generator=[vllm.url, second.url])
    tiny.assert_same_weights(both, alone)
    assert [second.url in finding.message for finding in both.findings if finding.code == "replica-lost"] == [True]
    assert not vllm.adapters


def _timeout(client, stalling):
    """Short only where it is meant to pass."""
    return 0.3 if client.url == stalling.url and stalling.has("stalls") else 600


def _ignore(*_):
    pass


@slow
def test_a_slow_replica_gets_less_work(world, vllm):
    with serving(world.lm) as second, Replicas.connect([vllm.url, second.url], None, 600, nullcontext) as replicas:
        replicas.all[0].pace, replicas.all[1].pace = 1.0, 5.0
        jobs = [GroupRequest(None, np.arange(5, 9), 1, seed, Sampling(1, ())) for seed in range(12)]
        replicas.finish(jobs)
    assert [len(server.requests("/v1/completions")) for server in (vllm, second)] == [10, 2]
    assert all(job.choices for job in jobs)


@slow
def test_an_old_server_that_skips_a_text_adapter_is_told_the_version(train, vllm, tmp_path):
    forms.qwen35(tmp_path / "multimodal")
    vllm.load(str(tmp_path / "multimodal"))
    vllm.fault = "ignores"
    with pytest.raises(InputError, match=r"vLLM 0\.34"):
        train(model=vllm.folder)


@slow
def test_a_server_that_only_rounds_is_no_alarm_and_its_gap_weights_the_loss(train, vllm, tmp_path):
    vllm.fault = "rounds"
    corrected = train().steps()
    masked = train(out=tmp_path / "masked", max_steps=1, vllm_importance_sampling_clip_max=1.0).steps()
    plain = train(out=tmp_path / "plain", max_steps=1, vllm_importance_sampling_correction=False).steps()
    assert corrected[0]["sampling/sampling_logp_difference/mean"] == pytest.approx(0.05, abs=1e-4)
    assert 0 < masked[0]["sampling/frac_modified_importance_sampling_ratio"] < 1
    assert len({round(steps[0]["grad_norm"], 5) for steps in (corrected, masked, plain)}) == 3


@pytest.mark.parametrize(
    ("mode", "least", "wanted"),
    [
        ("sequence_mask", None, [[2], [0]]),
        ("sequence_truncate", None, [[2], [3]]),
        ("token_mask", None, [[0, 0.5], [2, 2]]),
        ("token_mask", 0.8, [[0, 0], [2, 2]]),
        ("token_truncate", None, [[3, 0.5], [2, 2]]),
        ("token_truncate", 0.8, [[3, 0.8], [2, 2]]),
    ],
)
def test_the_correction_by_hand(mode, least, wanted):
    correction = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_min": least}
    options = GrpoOptions(model="m", data="d", reward_model="r", **correction)
    weights, _ = sampler_weights(torch.tensor([[4, 0.5], [2, 2]]).log(), options)
    torch.testing.assert_close(weights, torch.tensor(wanted, dtype=torch.float32))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"lora": False, "generator_ahead": True}, "one version of the weights"),
        ({"generator": ["http://localhost", "http://localhost/v1"]}, "each of them once"),
        ({"generator": ["http://localhost", "auto"]}, "each of them once"),
        ({"generator": "localhost:8000"}, "should be a URL"),
        ({"generator": "http://me:secret@localhost"}, "no password"),
        ({"generator": "auto", "generator_ahead": True}, "needs a server"),
    ],
)
def test_what_a_server_cannot_do_is_refused(options, said):
    with pytest.raises(InputError, match=said):
        layered(
            GrpoOptions, {"model": "m", "data": "d", "reward_model": "r", "generator": "http://localhost"} | options
        )
