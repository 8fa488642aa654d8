"""The progress of online training, piped and on a terminal."""

import io
import re

import pytest
from rich.console import Console
from rich.text import Text

from rmkit import console
from rmkit.training.history import progress_note


@pytest.mark.slow
@pytest.mark.parametrize("command", ["online_dpo", "grpo"])
def test_the_line_shows_the_steps_reward_length_and_kl(run, world, caplog, command):
    options = {"model": world.lm, "data": world.pairs, "max_new_tokens": 4, "preflight": False, "eval_share": 0}
    last = run(command, reward_model=world.reward("length"), max_steps=2, beta=0.1, **options).steps()[-1]
    shown = re.search(r"Training 2/2 reward (\S+), length (\S+), KL (\S+), loss", caplog.text).groups()
    logged = [last["objective/scores"], last["val/length"], last["objective/kl_k3"]]
    assert list(map(float, shown)) == pytest.approx(logged, rel=0.02)


def test_a_narrow_terminal_shows_the_count_and_the_whole_note(monkeypatch, caplog):
    screen = io.StringIO()
    monkeypatch.setattr(console, "console", Console(file=screen, force_terminal=True, width=60, _environ={}))
    note = "reward -0.1234, length 212.5, KL 0.00123, loss -0.0000"
    with console.progress("Training", 12_000, 11_000) as advance:
        advance(1, note)
    assert caplog.messages == [f"Training 11001/12000 {note}"]
    lines = Text.from_ansi(screen.getvalue()).plain.splitlines()
    assert note in lines
    assert any("━ 11001/12000" in line for line in lines)


def test_a_kl_that_is_not_measured_is_said_to_be():
    assert progress_note({"loss": 0.5}) == "loss 0.5000"
    online = {"loss": 0.0, "objective/scores": 0.25, "val/length": 31}
    assert progress_note(online) == "reward 0.25, length 31.0, loss 0.0000 (no KL at --beta 0)"
