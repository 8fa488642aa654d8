"""Each command that writes, on real tiny models: whatever it is told, the user's files are as they were."""

import hashlib
import shutil
from pathlib import Path

import pytest
import yaml

import rmkit
from rmkit.errors import RunError

pytestmark = pytest.mark.slow
RELEASED = Path(__file__).parents[1] / "formats" / "1"


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@pytest.fixture(scope="module")
def project(world, tmp_path_factory):
    """`sft` is a whole model, and `rm` an adapter on it. Tests must leave both as they are."""
    folder = tmp_path_factory.mktemp("project")
    shared = {"data": world.pairs, "device": "cpu", "eval_share": 0, "max_steps": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rmkit.commands.lifecycle.write_report", lambda run: None)
        rmkit.train_sft(model=world.lm, lora=False, out=folder / "sft", **shared)
        rmkit.train_rm(model=folder / "sft", out=folder / "rm", **shared)
    shutil.copytree(RELEASED / "train-rm", folder / "released")
    (folder / "site").mkdir()
    (folder / "site" / "index.html").write_text("mine")
    suite = {"checks": {"length": {"command": "eval-rm", "model": world.reward("length"), "data": str(world.test)}}}
    suite["defaults"] = {"device": "cpu", "probe_samples": 0, "limit": 4}
    (folder / "suite.yaml").write_text(yaml.safe_dump(suite))
    (folder / "home.yaml").write_text("model: ~/sft\nout: ~/sft\noverwrite: true\n")
    return folder


@pytest.mark.parametrize(
    "line",
    [
        "score --model rm --data DATA --out sft --overwrite",
        "eval-rm --model released --baseline rm --data DATA --out sft --overwrite",
        "eval-rm --model rm --data released/ex*.jsonl --out released --overwrite",
        "inspect --model rm --data DATA --out sft --overwrite",
        "compare --model org/model --reward-model rm --data DATA --out sft --overwrite",
        "train-sft --config home.yaml --data DATA",
        "train-rm --model rm --data DATA --out sft --overwrite",
        "dpo --model org/model --ref-model sft --data DATA --out sft --overwrite",
        "online-dpo --model org/model --reward-model released --monitor-reward rm --data DATA --out sft --overwrite",
        "from-trl dpo --model_name_or_path sft --dataset_name DATA --output_dir sft --overwrite_output_dir",
        "demo --model sft --out sft --overwrite",
        "score --model rm --data DATA --out released/model",
        "check-sft --model sft --data DATA --out new --fix sft/model",
        "check-sft --model sft --data DATA --out new --fix site",
        "check-sft --model sft --data DATA --out new --fix released/model/fixed",
        "export rm --out released/model --overwrite",
        "export rm --out sft/model --overwrite",
        "export rm --out sft --overwrite",
        "export rm --out site --overwrite",
        "nightly suite.yaml --out site",
        "nightly suite.yaml --out sft",
        "report released --out site/index.html",
        "report released --out sft",
    ],
)
def test_a_command_that_would_destroy_something_is_refused(cli, world, project, monkeypatch, line):
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(project))
    before = contents(project)
    code, said = cli(*line.replace("DATA", str(world.pairs)).split())
    assert code == 2, said
    assert any(words in said for words in ("another --", "new folder", "folder of its own")), said
    assert contents(project) == before


def test_online_dpo_that_fails_leaves_the_earlier_model_usable_and_one_that_ends_replaces_it(
    run, world, project, tmp_path
):
    out = Path(shutil.copytree(project / "sft", tmp_path / "policy"))
    mine = Path(shutil.copytree(out / "checkpoints/step-00000001", out / "checkpoints/my-best-step-4"))
    kept = {folder: contents(folder) for folder in (mine, out / "model")}
    options = {"model": world.lm, "data": world.pairs, "out": out, "eval_share": 0, "max_new_tokens": 4}
    options |= {"max_steps": 3, "save_steps": 1, "batch_size": 4}

    def constant(completions, **_):
        return [1.0] * len(completions)

    assert run("online_dpo", **options, reward_model=constant, overwrite=True).status == "failed"
    calls = []

    def flaky(completions, **_):
        calls.append(completions)
        if len(calls) == 2:
            raise ConnectionError
        return list(map(float, range(len(completions))))

    options |= {"reward_model": flaky, "preflight": False}
    with pytest.raises(RunError, match="ConnectionError"):
        run("online_dpo", **options, overwrite=True)
    assert {folder: contents(folder) for folder in kept} == kept
    assert rmkit.export(out, out=tmp_path / "exported", device="cpu").command == "train-sft"

    assert run("online_dpo", **options, resume=True).metrics["steps"] == 3
    assert not (out / "model" / "model.safetensors").exists()
    assert (out / "model" / "adapter_model.safetensors").exists()
    assert not list(out.glob("previous-run-*"))
    assert contents(mine) == kept[mine]


def test_a_new_export_replaces_an_earlier_one_but_not_the_notes_beside_it(project, tmp_path):
    rmkit.export(project / "rm", out=tmp_path / "out", merge=False, device="cpu")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    rmkit.export(project / "rm", out=tmp_path / "out", overwrite=True, device="cpu")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "out" / "adapter_config.json").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_keep_prunes_a_night_but_not_the_notes_in_it(run, project, tmp_path):
    options = {"suite": project / "suite.yaml", "out": tmp_path / "nightly", "keep": 1}
    first = tmp_path / "nightly" / run("nightly", **options).summary["details"]["night"]
    (first / "length" / "notes.txt").write_text("mine")
    run("nightly", **options)
    run("nightly", **options)
    assert [path.name for path in (first / "length").iterdir()] == ["notes.txt"]
