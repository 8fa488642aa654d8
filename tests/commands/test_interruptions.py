"""Of two commands that want one output, one is refused. SIGTERM ends any command with code 3, and leaves no draft."""

import json
import multiprocessing
import signal
import threading
import time

import pytest
import yaml

import rmkit
from rmkit.commands import export
from rmkit.errors import InputError, RunError
from rmkit.training import signals
from rmkit.training.checkpoints import CheckpointWriter

pytestmark = pytest.mark.slow
SIGNALLING = """
import pathlib, signal

def reward(completions, **_):
    calls = pathlib.Path(__file__).parents[1] / "calls"
    calls.write_text(calls.read_text() + "x")
    if len(calls.read_text()) == {call}:
        signal.pthread_kill({thread}, signal.SIGTERM)
    return [len(str(completion)) for completion in completions]
"""


def signalling_reward(folder, call):
    (folder / "calls").write_text("")
    (folder / "code").mkdir()
    file = folder / "code" / f"signalling_{folder.name}.py"
    file.write_text(SIGNALLING.format(call=call, thread=threading.main_thread().ident))
    return f"{file}:reward"


def litter(folder):
    return list(folder.rglob(".rmkit-*"))


@pytest.fixture
def trained(run, world):
    return run("dpo", model=world.lm, data=world.pairs, max_steps=1, eval_share=0).path


def test_no_other_command_takes_the_folder_of_an_export_that_is_under_way(trained, run, world, tmp_path, monkeypatch):
    out = tmp_path / "out"
    (tmp_path / "link").symlink_to(out)
    verify = export._verify

    def verify_among_rivals(*arguments):
        for spelling in (out, tmp_path / "link"):
            with pytest.raises(InputError, match="Another rmkit run"):
                rmkit.export(trained, out=spelling, overwrite=True)
            with pytest.raises(InputError, match="Another rmkit run"):
                run("score", model=world.reward("length"), data=world.test, out=spelling)
        monkeypatch.setattr(export, "_verify", verify)
        rmkit.export(trained, out=tmp_path / "neighbour", device="cpu")
        return verify(*arguments)

    monkeypatch.setattr(export, "_verify", verify_among_rivals)
    rmkit.export(trained, out=out, device="cpu")
    assert {file.name for file in out.iterdir()} == {file.name for file in (tmp_path / "neighbour").iterdir()}
    assert not litter(tmp_path)


def test_a_terminated_export_keeps_the_earlier_one(trained, cli, tmp_path, monkeypatch):
    out = rmkit.export(trained, out=tmp_path / "out", device="cpu").path
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    monkeypatch.setattr(export, "_verify", lambda *_: signal.raise_signal(signal.SIGTERM))
    code, said = cli("export", trained, "--out", out, "--overwrite", "--device", "cpu")
    assert code == 3
    assert "Interrupted by SIGTERM" in said
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before
    assert not litter(tmp_path)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_terminated_sample_resumes_to_the_same_answers(run, world, tmp_path):
    options = {"model": world.lm, "data": world.test, "limit": 12, "num_generations": 2, "max_new_tokens": 3}
    options |= {"reward_model": signalling_reward(tmp_path, 3), "prompts_per_batch": 2}
    with pytest.raises(RunError, match="SIGTERM"):
        run("sample", out=tmp_path / "out", **options)
    assert rmkit.Run.open(tmp_path / "out").status == "broken"
    assert not litter(tmp_path)
    resumed = run("sample", out=tmp_path / "out", resume=True)
    assert (resumed.path / "ranked.jsonl").read_text() == (run("sample", **options).path / "ranked.jsonl").read_text()


def test_a_terminated_night_runs_no_further_check(run, world, tmp_path):
    check = {"command": "eval-rm", "model": signalling_reward(tmp_path, 1), "data": str(world.test), "probe_samples": 0}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump({"checks": {"first": check, "second": dict(check)}}))
    with pytest.raises(RunError, match="SIGTERM"):
        run("nightly", suite=tmp_path / "suite.yaml", out=tmp_path / "out")
    assert "SIGTERM" in json.loads((tmp_path / "out" / "summary.json").read_text())["verdict"]
    assert not [path for path in (tmp_path / "out").iterdir() if path.is_dir()]


def test_a_signal_during_the_last_save_is_not_lost(run, world, tmp_path, monkeypatch):
    save = CheckpointWriter.save
    monkeypatch.setattr(CheckpointWriter, "save", lambda *given: (signal.raise_signal(signal.SIGTERM), save(*given)))
    with pytest.raises(RunError, match="SIGTERM after step 1 of 1"):
        run("dpo", model=world.lm, data=world.pairs, max_steps=1, eval_share=0, out=tmp_path / "out")
    assert run("dpo", out=tmp_path / "out", resume=True).status == "passed"


def test_a_swallowed_signal_comes_again_but_spares_the_clean_up(monkeypatch):
    monkeypatch.setattr(signals, "REPEAT_SECONDS", 0.01)
    cleaned = []

    @signals.ending_on_sigterm()
    def work():
        try:  # noqa: SIM105
            signal.raise_signal(signal.SIGTERM)
        except BaseException:
            pass
        try:
            time.sleep(30)
        finally:
            signal.raise_signal(signal.SIGTERM)
            cleaned.append(True)

    with pytest.raises(RunError, match="SIGTERM"):
        work()
    assert cleaned


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("handling", [signals.ending_on_sigterm, signals.defer_signals])
def test_a_forked_worker_can_be_terminated(handling):
    with handling():
        worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        worker.start()
        worker.join()
    assert worker.exitcode == -signal.SIGTERM
