"""Real kills, at random points, of real processes."""

import multiprocessing
import os
import random
import signal
import time
from unittest import mock

import pytest

import rmkit
from rmkit.errors import InputError, RunError
from rmkit.results.record import Run
from rmkit.training import checkpoints
from tests import tiny, workers

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")]
STEPS = 14


def settings(command, world):
    extra = {
        "train_rm": {
            "lora_dropout": 0.2,
            "eval_data": world.test,
            "eval_steps": 5,
            "keep_best": True,
            "probe_samples": 0,
        },
        "train_sft": {"neftune_noise_alpha": 5, "lora": False},
        "dpo": {"beta": [0.1, 0.3], "optim": "adamw_8bit", "lora_r": 128},
        "online_dpo": {"reward_model": world.rm, "max_new_tokens": 6, "preflight": False, "num_iterations": 3},
    }
    shared = {"model": world.lm, "data": world.pairs, "device": "cpu", "eval_share": 0, "learning_rate": 1e-3}
    return shared | {"max_steps": STEPS, "batch_size": 5, "save_steps": 1} | extra[command]


def start(command, options, die_in_save=0):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.workers"])
    process = context.Process(target=workers.run_command, args=(command, options, die_in_save))
    # Importing bitsandbytes starts CUDA in the fork server. A child cannot use that, and torch's AdamW asks for it
    # even on a CPU.
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        process.start()
    return process


def wait_for(process, out, step):
    while process.is_alive() and not any(int(path.name[5:]) >= step for path in out.glob("checkpoints/step-*")):
        time.sleep(0.002)


def finish(command, options):
    process = start(command, options)
    process.join(120)
    assert process.exitcode == 0
    return Run.open(options["out"])


@pytest.mark.parametrize("command", ["train_rm", "train_sft", "dpo", "online_dpo"])
def test_killed_and_resumed_equals_unbroken_bit_for_bit(world, tmp_path, command):
    options, rng = settings(command, world), random.Random(command)
    if command == "online_dpo":  # from an SFT adapter, so that a wrong reference would show
        options["model"] = finish(
            "train_sft", settings("train_sft", world) | {"lora": True, "out": tmp_path / "sft"}
        ).path
    unbroken = finish(command, options | {"out": tmp_path / "unbroken"})
    options |= {"out": tmp_path / "killed", "resume": True}
    (process := start(command, options, die_in_save=3)).join(120)
    assert process.exitcode == -signal.SIGKILL
    for step in (4, 8):
        wait_for(process := start(command, options), options["out"], step)
        time.sleep(rng.uniform(0, 0.04))
        process.kill()
        process.join()
        assert Run.open(options["out"]).status == "broken"
    resumed = finish(command, options)
    tiny.assert_same_weights(unbroken, resumed, 0)
    tiny.assert_same_steps(unbroken, resumed, 0)
    assert sorted(path.name for path in (resumed.path / "checkpoints").iterdir()) == ["step-00000013", "step-00000014"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first_and_two_runs_cannot_share_a_folder(world, tmp_path, number):
    options = settings("train_sft", world) | {"max_steps": 100_000, "save_steps": 100_000, "out": tmp_path}
    process = start("train_sft", options)
    try:
        while process.is_alive() and len(Run(tmp_path, {}).steps()) < 2:
            time.sleep(0.01)
        assert process.is_alive()  # or the next call would train for ever
        with pytest.raises(InputError, match="Another rmkit run"):
            rmkit.train_sft(**options, overwrite=True)
        os.kill(process.pid, number)
        process.join(60)
    finally:
        process.kill()
    stopped = Run.open(tmp_path)
    assert (process.exitcode, stopped.status) == (3, "broken")
    assert (tmp_path / "checkpoints" / f"step-{len(stopped.steps()):08}").is_dir()
    assert "--resume" in stopped.report.read_text()


@pytest.fixture
def full_disk_at_step_4(run, world, tmp_path, monkeypatch):
    data = tiny.jsonl(tmp_path / "d.jsonl", tiny.pairs(48))
    options = settings("train_sft", world) | {"model": tiny.save(tmp_path / "lm"), "data": data, "max_steps": 6}
    save = checkpoints.save_file

    def failing(tensors, path):
        if "00000004" in str(path):
            raise OSError(28, "No space left on device")
        save(tensors, path)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_file", failing)
        with pytest.raises(RunError, match="No space left.*--resume"):
            run("train_sft", **options, out=tmp_path / "out")
    return options


def test_a_damaged_checkpoint_falls_back_and_says_so(run, tmp_path, full_disk_at_step_4):
    weights = tmp_path / "out" / "checkpoints" / "step-00000003" / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    resumed = run("train_sft", out=tmp_path / "out", resume=True)
    assert "damaged-checkpoint" in tiny.codes(resumed)
    tiny.assert_same_weights(resumed, run("train_sft", **full_disk_at_step_4), 0)
    assert run("train_sft", out=tmp_path / "out", resume=True).summary == resumed.summary
    with pytest.raises(InputError, match="the data and .* changed"):  # even though it has finished
        run("train_sft", out=tmp_path / "out", resume=True, data=tiny.jsonl(tmp_path / "e.jsonl", tiny.pairs(9)))


def test_resuming_with_a_difference_is_refused_by_name(run, tmp_path, full_disk_at_step_4):
    options = full_disk_at_step_4 | {"out": tmp_path / "out", "resume": True}
    before = (tmp_path / "out" / "metrics.csv").read_text()
    with pytest.raises(InputError, match="--learning-rate was 0.001 and is 0.002"):
        run("train_sft", **options | {"learning_rate": 0.002})
    tiny.jsonl(tmp_path / "d.jsonl", tiny.pairs(48, seed=3))
    with pytest.raises(InputError, match="the data and .* changed"):
        run("train_sft", **options)
    tiny.jsonl(tmp_path / "d.jsonl", tiny.pairs(48))
    tiny.save(tmp_path / "lm", seed=3)
    with pytest.raises(InputError, match="the starting model changed"):
        run("train_sft", **options)
    assert (tmp_path / "out" / "metrics.csv").read_text() == before
