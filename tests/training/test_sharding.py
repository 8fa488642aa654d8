"""A sharded run gives what one whole model gives. Three processes, so that rows and batches divide unevenly."""

import json
import os
import re
import shutil
import time
import weakref
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.distributed import distributed_c10d
from torch.distributed.checkpoint import HuggingFaceStorageReader
from transformers import AutoModelForCausalLM

import rmkit
from rmkit.distributed.processes import World
from rmkit.distributed.sharding import is_sharded, load_sharded, local
from rmkit.distributed.storage import load_shards, save_model_weights, save_shards, whole_tensors
from rmkit.errors import InputError, RunError
from rmkit.hardware import Hardware
from rmkit.models.pretrained import Pretrained
from rmkit.models.tuning import Tuning
from rmkit.results.record import Run
from rmkit_kernels.logprobs import Head, token_logprobs
from tests import tiny
from tests.engine.plain import build
from tests.models import forms
from tests.models.test_token_rows import with_tag
from tests.test_formats import STORED
from tests.training.test_processes import training
from tests.training.vllm_server import serving
from tests.workers import launched, run_jobs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
CPU = Hardware.choose("cpu")
FULL = {"lora": False}


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def in_bf16(folder):
    forms.stored(build("gemma3_text").bfloat16(), folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def load_each_form(cases, pissa):
    world = World.join(CPU)
    for folder, scorer, wanted in cases:
        pretrained = Pretrained.find(str(folder), True)
        for tuning in (None, Tuning(), Tuning(lora=False)):
            found = []
            model, _ = load_sharded(pretrained, CPU, world, scorer=scorer, tuning=tuning, on_finding=found.append)
            for _ in range(world.rank + 1):  # the others serve their rows from the gather
                torch.testing.assert_close(
                    forms.logits(model), torch.tensor(wanted), atol=1e-4, rtol=1e-4, msg=str(folder)
                )
            assert {finding.code for finding in found} <= {"experts-frozen"}
            held = sum(local(weight).numel() for weight in model.parameters())
            shares = world.gather(held / sum(weight.numel() for weight in model.parameters()))
        assert max(shares) < 0.55, folder
        assert is_sharded(model.get_input_embeddings().weight)
        (folder / "saved").mkdir(exist_ok=True)
        save_model_weights(model, folder / "saved", world)
        streamed = dict(whole_tensors(model, world))
        torch.testing.assert_close(streamed, stored_tensors(folder / "saved"), atol=0, rtol=0)
    with pytest.raises(InputError, match="rewrites its base"):
        load_sharded(Pretrained.find(str(pissa)), CPU, world, scorer=False, on_finding=print)


def test_each_form_of_model_loads_and_saves_sharded(tmp_path):
    makers = {name: (make, False) for name, make in forms.LANGUAGE_MODELS.items()} | {"bf16": (in_bf16, False)}
    makers |= {name: (make, True) for name, make in forms.SCORERS.items()}
    cases = []
    for name, (make, scorer) in makers.items():
        if "4-bit" not in name:
            folder = tmp_path / name.replace(" ", "-")
            cases.append((folder, scorer, forms.logits(make(folder)).tolist()))
    pissa = tmp_path / "pissa"
    forms.adapted(forms.dense_base(pissa), pissa, target_modules=["q_proj"], init_lora_weights="pissa_niter_1")
    with launched(3, load_each_form, cases, pissa):
        pass
    for folder, scorer, wanted in cases:
        if not scorer:
            saved = AutoModelForCausalLM.from_pretrained(folder / "saved")
            torch.testing.assert_close(forms.logits(saved), torch.tensor(wanted), atol=1e-4, rtol=1e-4)
    mixture = tmp_path / "mixture-of-experts"
    assert stored_tensors(mixture / "saved").keys() == stored_tensors(mixture).keys()


def hold_one_table(folder):
    world = World.join(CPU)
    pretrained = Pretrained.find(str(folder))
    model, shards = load_sharded(pretrained, CPU, world, scorer=False, tuning=Tuning(), on_finding=print)
    tables = []

    def output_layer():
        tables.append(weakref.ref(model.get_output_embeddings().weight))
        return tables[-1]()

    hidden = torch.ones(1, model.config.hidden_size, requires_grad=True)
    run = partial(shards.run, model.get_output_embeddings())
    kept = [run(lambda x: F.linear(x, output_layer()), hidden) for _ in range(2)]
    assert tables[0]() is tables[1]() is not None  # the backward passes of both need it
    del kept
    logps = run(lambda x: token_logprobs(x, Head(output_layer()), torch.tensor([1])), hidden)
    assert logps.requires_grad
    assert [table() for table in tables] == [None] * 3


def test_a_frozen_table_is_whole_once_and_only_while_it_is_needed(world):
    with launched(2, hold_one_table, world.lm):
        pass


def assert_same_run(sharded, whole):
    assert sharded.summary["engine"] == whole.summary["engine"]
    assert tiny.codes(sharded) == tiny.codes(whole)
    results = {k: v for k, v in sharded.metrics.items() if not re.search("seconds|memory", k) and v is not None}
    shared = {name: whole.metrics[name] for name in results}  # dpo --no-lora keeps no reference for its answers
    assert results == pytest.approx(shared, rel=2e-3, abs=1e-4), sharded.path
    if "steps" in whole.metrics:
        tiny.assert_same_weights(sharded, whole)
        tiny.assert_same_steps(sharded, whole)


def sharded_job(command, options, out, **more):
    return {"command": command, "options": options | {"out": out, "shard": True}, **more}


def test_each_command_gives_the_results_of_one_process(run, world, tmp_path):
    def saved(kind, **changes):
        forms.stored(build(kind, **changes), tmp_path / kind)
        return {"model": tmp_path / kind}

    base = training(world) | {"max_batch_tokens": 20, "max_steps": 3}
    reward = base | {"probe_samples": 0}
    sft = base | {"max_new_tokens": 3, "min_eos_rate": 0}
    online = base | {"reward_model": world.reward("length"), "max_new_tokens": 3, "preflight": False}
    tagged = tiny.jsonl(tmp_path / "tagged.jsonl", [row | {"chosen": " <tag> good"} for row in tiny.pairs(9)])
    rated = [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": n % 4 > 0}
        for n, row in enumerate(tiny.pairs(12))
    ]
    thumbs = reward | {"data": tiny.jsonl(tmp_path / "thumbs.jsonl", rated), "eval_data": None, "eval_limit": None}
    scoring = {"model": world.rm, "data": world.test, "device": "cpu"}
    with serving(world.lm) as vllm:
        cases = [
            ("train_rm", base | {"probe_samples": 3, "harden": True}),
            ("train_rm", reward | FULL | saved("modernbert", scorer=True)),
            ("train_rm", reward | FULL | {"engine": "stock", "gradient_checkpointing": True}),
            ("train_rm", thumbs | FULL | {"loss_type": "binary"}),
            ("train_sft", sft | FULL | saved("qwen3", tie_word_embeddings=True) | {"eval_steps": 1, "keep_best": True}),
            ("train_sft", sft | FULL | saved("qwen3_moe", num_experts=2) | {"router_aux_loss_coef": 0.1}),
            ("train_sft", sft | FULL | saved("t5")),
            (
                "train_sft",
                sft | {"model": with_tag(tmp_path / "tag", "outside", tie_word_embeddings=True), "data": tagged},
            ),
            (
                "dpo",
                base | saved("qwen3_5_text") | {"loss_type": "aot", "gradient_checkpointing": True, "eval_limit": 2},
            ),
            ("dpo", base | saved("gpt2") | {"gradient_checkpointing": True, "eval_limit": 2}),
            ("online_dpo", online | {"generator": vllm.url}),
            ("grpo", online | {"generator": vllm.url, "num_generations": 3, "beta": 0.1}),
            ("grpo", online | FULL | {"num_generations": 3, "beta": 0.1, "num_iterations": 2, "max_steps": 4}),
            ("eval_rm", scoring | {"limit": 7, "probe_samples": 3}),
            ("score", scoring | {"limit": 1}),
        ]
        jobs = [sharded_job(*case, tmp_path / f"sharded-{number}") for number, case in enumerate(cases)]
        with launched(3, run_jobs, jobs):
            pass
        for job, (command, options) in zip(jobs, cases, strict=True):
            sharded = Run.open(job["options"]["out"])
            assert_same_run(sharded, run(command, **options))
            if "max_steps" in options:
                assert 0.33 < sharded.summary["details"]["local_share"] < 0.4


@pytest.mark.gpu
def test_two_processes_on_one_gpu_over_nccl(run, world, tmp_path):
    base = training(world) | {"device": "cuda:0", "dtype": "fp32", "max_steps": 3, "save_steps": 1}
    online = base | {"reward_model": world.reward("length"), "max_new_tokens": 3, "preflight": False}
    with serving(world.lm) as vllm:
        cases = [
            ("train_rm", base | FULL | {"probe_samples": 0, "model": world.rm}),  # --shard draws a new head on the CPU
            ("dpo", base | {"gradient_checkpointing": True, "eval_limit": 2}),
            ("grpo", online | {"generator": vllm.url, "num_generations": 3, "beta": 0.1}),
            ("score", {"model": world.rm, "data": world.test, "device": "cuda", "dtype": "fp32", "limit": 5}),
        ]
        jobs = [sharded_job(*case, tmp_path / f"sharded-{number}") for number, case in enumerate(cases)]
        in_bf16 = cases[0][1] | {"dtype": "bf16"}
        stopped = sharded_job("train_rm", in_bf16, tmp_path / "bf16", terminated_at=2, breaks=True)
        resumed = sharded_job("train_rm", {"resume": True}, tmp_path / "bf16")
        exports = [(tmp_path / "sharded-1", tmp_path / "merged")]
        with launched(2, train_and_export, [*jobs, stopped, resumed], exports, "cuda", on_gpu=True):
            wholes = [run(command, **options) for command, options in cases]
            whole_in_bf16 = run("train_rm", **in_bf16)
    for job, whole in zip(jobs, wholes, strict=True):
        assert whole.summary["engine"] == "fused"
        assert_same_run(Run.open(job["options"]["out"]), whole)
    losses = [[row["loss"] for row in found.steps()] for found in (Run.open(tmp_path / "bf16"), whole_in_bf16)]
    assert losses[0] == pytest.approx(losses[1], abs=0.01)


def test_a_stopped_run_loses_only_the_step_in_hand_and_resumes_on_any_number_of_processes(run, world, tmp_path):
    options = training(world) | FULL | {"max_steps": 6, "eval_steps": 1, "keep_best": True, "probe_samples": 0}
    out = tmp_path / "out"
    again = {"out": out, "resume": True}
    legs = [
        (1, {"options": options | {"out": out}, "terminated_at": 2}),
        (3, {"options": again | {"shard": True}, "terminated_at": 3}),
        (2, {"options": again | {"shard": True}, "worker_raises_at": 4}),
        (1, {"options": again | {"shard": True}, "terminated_at": 5}),
    ]
    for finished, (size, job) in enumerate(legs, 1):
        with launched(size, run_jobs, [job | {"command": "train_rm", "breaks": True}]):
            pass
        newest = max(out.glob("checkpoints/*"))
        assert newest.name == f"step-{finished:08}"
        assert {file.suffix for file in (newest / "shards").rglob("*") if file.is_file()} <= {".safetensors"}
    resumed, unbroken = run("train_rm", **again, shard=False), run("train_rm", **options)
    tiny.assert_same_weights(resumed, unbroken)
    tiny.assert_same_steps(resumed, unbroken)


@pytest.mark.filterwarnings("error:torch.distributed is disabled")
def test_ctrl_c_while_shards_are_read_stays_ctrl_c(tmp_path):
    save_shards({"weight": torch.eye(2)}, tmp_path, World())
    assert load_shards(tmp_path, {})["weight"].equal(torch.eye(2))
    interrupted = mock.patch.object(HuggingFaceStorageReader, "read_data", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        load_shards(tmp_path, {})


def resume_in(folder):
    os.chdir(folder)
    options = {"out": "dpo", "resume": True, "model": "base", "data": "pairs.jsonl", "device": "cpu", "shard": True}
    run_jobs([{"command": "dpo", "options": options}])


def test_a_checkpoint_of_the_first_format_resumes_sharded(tmp_path):
    with launched(2, resume_in, shutil.copytree(STORED / "1", tmp_path / "moved")):
        pass
    losses = [row["loss"] for row in Run.open(tmp_path / "moved" / "dpo").steps()]
    assert losses[2:] == pytest.approx([0.656425, 0.646996], abs=1e-5)  # of the unbroken run


def train_and_export(jobs, exports, device="cpu"):
    run_jobs(jobs)
    for source, out in exports:
        rmkit.export(source, out=out, device=device)


def test_checkpoints_and_exports_are_models(run, world, tmp_path):
    options = training(world) | {
        "max_steps": 2,
        "save_steps": 1,
        "eval_data": None,
        "eval_limit": None,
        "eval_share": 0,
    }
    jobs = [
        sharded_job("dpo", options, tmp_path / "lora"),
        sharded_job("dpo", options | FULL, tmp_path / "full"),
        sharded_job("train_rm", options | FULL | {"dtype": "bf16"}, tmp_path / "bf16"),
    ]
    checkpoint = tmp_path / "full" / "checkpoints" / "step-00000001"
    exports = [(tmp_path / "lora", tmp_path / "merged"), (checkpoint, tmp_path / "copied")]
    with launched(2, train_and_export, jobs, exports):
        unsharded = run("dpo", **options | FULL)
    tiny.assert_same_weights(Run.open(tmp_path / "full"), unsharded)
    for source, out in exports:
        alone = rmkit.export(source, out=out.with_name(f"{out.name}-alone"), device="cpu").path
        torch.testing.assert_close(stored_tensors(out), stored_tensors(alone))
        assert json.loads((out / "config.json").read_text()) == json.loads((alone / "config.json").read_text())
    assert not list((tmp_path / "copied").glob("shards"))


SLOW_ON_RANK_1 = """
import os, time

def length(completions, **_):
    if os.environ.get("RANK") == "1":
        time.sleep(3)
    return [len(text) for text in completions]
"""


def wait_for_a_slow_process(job):
    World.join(CPU).gather(None)
    distributed_c10d._set_pg_timeout(timedelta(seconds=2))  # of the group that carries tensors, as NCCL's does
    run_jobs([job])
    world = World.join(CPU, timeout=0.5)
    if world.rank:
        time.sleep(1.5)
        return
    with pytest.raises(RunError, match="--ddp-timeout"):
        world.gather(None)


def test_a_slow_reward_is_waited_for_outside_the_tensors_group_and_until_the_timeout(world, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_ON_RANK_1)
    options = training(world) | {"max_steps": 1, "max_new_tokens": 2, "preflight": False, "eval_share": 0}
    options |= {"reward_model": f"{tmp_path / 'slow.py'}:length", "eval_data": None, "eval_limit": None}
    with launched(2, wait_for_a_slow_process, sharded_job("grpo", options, tmp_path / "out")):
        pass
    assert Run.open(tmp_path / "out").metrics["steps"] == 1


def test_cuda_0_is_each_process_own_card(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    assert [Hardware.choose(device).device.index for device in ("cuda", "cuda:0", "cuda:3")] == [2, 2, 3]
