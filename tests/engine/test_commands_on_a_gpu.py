"""Whole commands on a GPU: a kill, two processes over NCCL, and fp8."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rmkit.errors import InputError
from rmkit.results.record import Run
from tests import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
ROOT = Path(__file__).parents[2]
KILLED_IN_THIRD_SAVE = "import json, sys; from tests import workers; workers.run_command(*json.loads(sys.argv[1]), 3)"


def training(world, command):
    options = {"model": world.lm, "data": world.pairs, "device": "cuda", "eval_share": 0, "learning_rate": 1e-3}
    options |= {"max_steps": 6, "batch_size": 5, "adam_epsilon": 1e-4}
    if command == "online_dpo":
        options |= {"reward_model": world.rm, "max_new_tokens": 6, "preflight": False}
    return options


@pytest.mark.parametrize("command", ["train_rm", "online_dpo"])
def test_killed_and_resumed_equals_unbroken_bit_for_bit(run, world, tmp_path, command):
    options = training(world, command) | {"save_steps": 1}
    killed = options | {"out": str(tmp_path / "killed"), "resume": True}
    process = subprocess.Popen([sys.executable, "-c", KILLED_IN_THIRD_SAVE, json.dumps([command, killed])], cwd=ROOT)
    unbroken = run(command, **options)
    assert process.wait(240) == -signal.SIGKILL
    resumed = run(command, **killed)
    tiny.assert_same_weights(resumed, unbroken, atol=0)
    tiny.assert_same_steps(resumed, unbroken, tolerance=0)


def test_two_processes_over_nccl_give_the_updates_of_one(run, world, tmp_path):
    """NCCL allows one process per card on a host. So each plays a host of its own, and they talk over loopback."""
    # A model that is to be sharded loads on the CPU, where a new head would draw other weights. So it has its head.
    sharded = {"model": world.rm, "lora": False, "engine": "packed", "shard": True}
    cases = [("dpo", {}), ("online_dpo", {}), ("train_rm", sharded)]
    jobs = []
    for number, (command, changes) in enumerate(cases):
        options = training(world, command) | changes | {"dtype": "fp32", "out": str(tmp_path / f"two-{number}")}
        jobs.append({"command": command, "options": options})
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port]
    nodes = [
        subprocess.Popen(
            [*torchrun, "--nnodes", "2", "--node-rank", rank, "-m", "tests.workers", tmp_path / "jobs.json"],
            cwd=ROOT,
            env=os.environ | {"NCCL_HOSTID": f"node-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"},
        )
        for rank in "01"
    ]
    try:
        alone = [
            run(job["command"], **{key: value for key, value in job["options"].items() if key not in ("shard", "out")})
            for job in jobs
        ]
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    for job, one in zip(jobs, alone, strict=True):
        two = Run.open(job["options"]["out"])
        assert two.summary["hardware"]["processes"] == 2
        tiny.assert_same_weights(two, one)
        tiny.assert_same_steps(two, one)


def test_all_weights_are_saved_as_they_trained_and_stay_tied(run, world, tmp_path):
    model = tiny.save(tmp_path / "tied", tie_word_embeddings=True)
    finished = run("dpo", **training(world, "dpo") | {"model": model, "lora": False})
    checkpoint = max((finished.path / "checkpoints").iterdir())
    trained = load_file(checkpoint / "weights.safetensors")
    assert "lm_head.weight" not in trained
    for folder in (checkpoint, finished.path / "model"):
        torch.testing.assert_close(load_file(folder / "model.safetensors"), trained, atol=0, rtol=0)


def test_fp8_trains_an_adapter_and_refuses_what_it_cannot_run(run, world):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs 8-bit tensor cores")
    for command in ("train_rm", "dpo", "online_dpo"):
        rounded, exact = (run(command, **training(world, command), fp8=fp8) for fp8 in (True, False))
        assert all(check["passed"] is not False for check in rounded.summary["checks"])
        assert rounded.steps()[-1]["loss"] != exact.steps()[-1]["loss"]
    with pytest.raises(InputError, match="--no-lora"):
        run("train_rm", **training(world, "train_rm"), fp8=True, lora=False)
    with pytest.raises(InputError, match="packed engine"):
        run("dpo", **training(world, "dpo"), fp8=True, engine="packed")


def rated(path):
    rows = [
        {"prompt": pair["prompt"], "response": pair[side], "quality": int(side == "chosen"), "length": len(pair[side])}
        for pair in tiny.pairs(24)
        for side in ("chosen", "rejected")
    ]
    return tiny.jsonl(path, rows)


@pytest.mark.parametrize("case", ["grpo", "online_dpo", "sample", "audit", "harden", "attributes"])
def test_the_other_commands_finish(run, world, tmp_path, case):
    sampling = {"reward_model": world.rm, "max_new_tokens": 6}
    online = training(world, "online_dpo") | {"eval_data": world.test, "eval_limit": 8, "eval_steps": 3}
    reward = training(world, "train_rm") | {"eval_share": 0.3}
    place = {"model": world.lm, "data": world.pairs, "device": "cuda"}
    command, options = {
        "grpo": ("grpo", online | {"num_generations": 8, "beta": 0.04, "num_iterations": 2}),
        "online_dpo": ("online_dpo", online | {"keep_best": True}),
        "sample": ("sample", place | sampling | {"num_generations": 6}),
        "audit": ("audit", place),
        "harden": ("train_rm", reward | {"harden": True}),
        "attributes": ("train_rm", reward | {"data": rated(tmp_path / "rated.jsonl"), "attributes": "quality,length"}),
    }[case]
    finished = run(command, **options)
    assert finished.status != "broken"
    assert finished.summary["engine"] == "fused"
    assert finished.summary["hardware"]["dtype"] == "bf16"
    assert all(check["passed"] is not False for check in finished.summary["checks"])
