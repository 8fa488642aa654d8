"""Evaluations of many episodes: how many instances are alive, which tries are one task, and what is kept of them."""

import itertools
import weakref

import pytest

import rmkit
from rmkit.evaluation.malformed_calls import malformed_turns
from rmkit.rewards.function import FunctionReward
from tests import templates, tiny
from tests.labelling import labels_for
from tests.policy.playing import Scripted, call

ROWS = [{"prompt": [templates.user(f"Box {box}?")], "box": box} for box in range(12)]
OPEN, WRONG_KEY = call("open_box", '{"key": "k"}'), call("open_box", '{"key": "no"}')
UNREADABLE = call("open_box", '{"key": ')


class Box:
    def reset(self, **_):
        self.opened = False

    def open_box(self, key: str) -> str:
        """Open the box.

        Args:
            key: Its key.
        """
        if key != "k":
            raise ValueError("wrong key")
        self.opened = True
        return "SECRET"

    def get_reward(self):
        return float(self.opened)


def once(context, key):
    return "So." if "<tool_response>" in context.rpartition("Box")[2] else OPEN if key % 2 else WRONG_KEY


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    tokenizer = templates.tokenizer(templates.source("qwen2_5"))
    return tokenizer, templates.save(tmp_path_factory.mktemp("agent") / "model", tokenizer)


@pytest.fixture
def play(run, agent, monkeypatch):
    tokenizer, model = agent

    def play(command, write=once, **options):
        monkeypatch.setattr("rmkit.runtime.generator_for", lambda engine: Scripted(tokenizer, write, engine))
        return run(command, **{"model": model, "data": ROWS, "environment": Box, "max_new_tokens": 900} | options)

    return play


def opened(environments, trainer_state):
    return [box.opened + trainer_state.global_step for box in environments]


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("command", ["eval_policy", "compare", "grpo"])
def test_only_a_batch_of_instances_is_alive(play, agent, command, reuse):
    alive, peaks = weakref.WeakSet(), []

    class Sandbox(Box):
        def reset(self, **row):
            alive.add(self)
            peaks.append(len(alive))
            self.cycle = self
            super().reset()

    training = {"data": [{"prompt": "Box?"}], "eval_data": ROWS, "batch_size": 1, "num_generations": 2}
    training |= {"max_steps": 2, "eval_steps": 1}
    options = {"eval_policy": {}, "compare": {"baseline": agent[1]}, "grpo": training | {"preflight": False}}[command]
    result = play(
        command,
        environment=Sandbox,
        reward_model=opened,
        max_concurrent_episodes=2,
        reuse_environments=reuse,
        **options,
    )
    assert max(peaks) == 2
    step = 2 * (command == "grpo")
    for row in result.examples():
        for side in {"eval_policy": [""], "compare": ["", "baseline_"], "grpo": ["", "before_"]}[command]:
            assert row[f"{side}score"] == 2 * (row[f"{side}messages"][1]["content"] == "SECRET") + step


def test_a_reward_that_reads_no_instance_is_told_the_step_of_each_evaluation(play):
    def step(trainer_state, completions):
        return [trainer_state.global_step] * len(completions)

    options = {"eval_data": ROWS[:2], "batch_size": 1, "num_generations": 2, "max_steps": 2, "eval_steps": 1}
    result = play("grpo", reward_model=secret, monitor_reward=step, preflight=False, data=ROWS[2:], **options)
    assert [row["eval_monitor_reward"] for row in result.steps()] == [1, 2]


def secret(environments):
    return [getattr(box, "secret", 0) for box in environments]


@pytest.mark.parametrize(
    ("function", "reads"),
    [
        (lambda completions: 0, False),
        (lambda completions, **kwargs: 0, False),
        (lambda environments: 0, True),
        (lambda completions, **kwargs: (completions, kwargs), True),
        (lambda **kwargs: lambda: kwargs, True),
    ],
)
def test_a_function_is_called_early_only_if_it_can_see_an_instance(function, reads):
    assert FunctionReward(function).may_read("environments") == reads


def drawing(shown, hidden):
    numbers = itertools.count()

    class Drawing(Box):
        def reset(self, **_):
            number = next(numbers)
            self.opened, self.secret = False, number % hidden
            return f" Number {number % shown}."

        def get_reward(self):
            return self.opened + self.secret

    return Drawing


@pytest.mark.parametrize(
    ("are_copies", "shown", "hidden", "tasks"),
    [(True, 1, 1, 1), (True, 3, 1, 3), (True, 99, 1, 12), (True, 1, 99, 12), (False, 3, 1, 3), (False, 1, 1, 12)],
    ids=["identical", "a few", "all new", "drawn in secret", "a few from seeds", "rows of their own"],
)
def test_copies_of_a_task_are_one_cluster(play, are_copies, shown, hidden, tasks):
    rows = [{"prompt": "Box?", "seed": 0 if are_copies else seed} for seed in range(12)]
    result = play("eval_policy", data=rows, environment=drawing(shown, hidden), tool_threads=False)
    assert (result.metrics["n"], result.metrics["n_clusters"]) == (12, tasks)
    assert len({row["example_id"] for row in result.examples()}) == 12


COPIES = [{"prompt": "Box?"}] * 12


@pytest.mark.parametrize(("shown", "tasks"), [(3, 3), (99, 12)])
@pytest.mark.parametrize("command", ["compare", "grpo"])
def test_a_comparison_has_the_same_clusters_and_can_be_labelled(play, agent, tmp_path, command, shown, tasks):
    turns = itertools.count()

    def write(context, key):
        return f"Answer {next(turns)}."

    def odd(completions):
        return [one[-1]["content"][-2:-1] in "13579" for one in completions]

    training = {"eval_data": COPIES, "batch_size": 1, "num_generations": 2, "max_steps": 1, "preflight": False}
    options = {"compare": {"baseline": agent[1]}, "grpo": training}[command]
    options |= {"data": COPIES, "environment": drawing(shown, 1), "reward_model": odd}
    result = play(command, write, tool_threads=False, **options)
    assert (result.metrics["n"], result.metrics["n_clusters"]) == (12, tasks)
    assert len({row["cluster"] for row in result.examples()}) == tasks
    assert any("12 prompts only 3 tasks" in finding.message for finding in result.findings) == (tasks == 3)
    labels = labels_for(result, tmp_path / "labels.jsonl", lambda *_: "left")
    assert rmkit.label(result, human_labels=labels, out=tmp_path / "labelled").metrics["human_labels"] == 12


@pytest.mark.parametrize("command", ["eval_policy", "compare"])
def test_a_draw_that_only_a_reward_function_sees_makes_tasks_distinct(play, agent, command):
    class Silent(drawing(1, 99)):
        def get_reward(self):
            return 0

    options = {"baseline": agent[1]} if command == "compare" else {}
    result = play(command, data=COPIES, environment=Silent, reward_model=secret, tool_threads=False, **options)
    assert result.metrics["n_clusters"] == 12


@pytest.mark.parametrize(("target", "decision"), [(0.6, "do-not-ship"), (0.45, "unproven"), (0.1, "ship")])
def test_the_first_line_states_the_mean_once(run, target, decision):
    rows = [{"prompt": f"Q{row}?", "completion": f"It is {row}.", "reward": row % 2} for row in range(60)]
    result = run("eval_policy", data=rows, min_reward=target, trained_on_reward=False)
    verdict = result.summary["verdict"]
    assert (result.decision, verdict.count("50.0%"), verdict.count("60 tries at 60 tasks")) == (decision, 1, 1)


def stumbling(first_turns):
    def write(context, key):
        episode = context.rpartition("Box ")[2]
        if "<tool_response>" not in episode:
            return next(first_turns)
        return "Done." if "SECRET" in episode else OPEN

    return write


def test_a_clean_episode_beats_an_equal_one_with_a_malformed_call(play):
    result = play("sample", stumbling(itertools.cycle([UNREADABLE, OPEN])), num_generations=2)
    assert [len(row["completion"]) for row in tiny.read_jsonl(result.path / "best.jsonl")] == [3] * 12
    assert "malformed-calls" not in tiny.codes(result)


@pytest.mark.parametrize(
    "first",
    [UNREADABLE, call("smash", "{}"), call("open_box", '{"lock": "k"}'), WRONG_KEY],
    ids=["unreadable", "unknown tool", "unknown argument", "sound"],
)
def test_a_malformed_call_that_is_kept_is_named_and_gets_no_loss(play, run, agent, first):
    result = play("sample", stumbling(itertools.cycle([first, "No."])), num_generations=2, data=ROWS[:2])
    is_sound = first == WRONG_KEY
    assert ("malformed-calls" in tiny.codes(result)) != is_sound
    for command, name in (("train_sft", "best"), ("dpo", "pairs")):
        data = result.path / f"{name}.jsonl"
        trained = run(command, model=agent[1], data=data, max_steps=1, eval_share=0, max_length=2000)
        assert sum(has_loss for _, has_loss in trained.stored.details["rendered"]) == 2 + is_sound


def test_an_answer_that_ends_with_a_malformed_call_is_not_picked(run):
    tools = [{"type": "function", "function": {"name": "open_box"}}]
    answers = [[templates.assistant(text)] for text in (UNREADABLE, "No.")]
    rows = [{"prompt": row["prompt"], "completion": one, "tools": tools} for row in ROWS for one in answers]
    result = run("sample", data=rows, reward_model=lambda completions: [len(one[0]["content"]) for one in completions])
    assert (result.metrics["best"], result.metrics["pairs"]) == (0, 0)
    assert "malformed-calls" in tiny.codes(result)
    assert not malformed_turns(answers[0], None)  # without tools, it is only text
