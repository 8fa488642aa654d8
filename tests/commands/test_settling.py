"""From `unproven` to a decision: by the command that it prints, by other evidence, and by drawing more prompts."""

import random
import shlex

import pytest

import rmkit
from tests import tiny
from tests.labelling import labels_for, prefers

REWARDS = """
def number(completions, place):
    return [float(text.split()[place]) for text in completions]

def first(completions, **_):
    return number(completions, 1)
"""
MONITOR = "def second(completions, **_):\n    return [int(text.split()[2]) - 500 for text in completions]\n"
BY_SIZE = [9, -1, 8, -1, 7, 0, 9, -1, 8, 0]  # it wins half, and by much more than it loses
SLIGHT = [1, 1, 1, -1, -1]


def sentence(*seed):
    letters = random.Random(str(seed))
    return " ".join("".join(letters.choices("abcdefghijklmnop", k=5)) for _ in range(6))


@pytest.fixture
def compare(tmp_path, monkeypatch, run):
    """Stored answers that say what they score. `gains` and `watched` repeat until there are `prompts`."""
    monkeypatch.setattr("rmkit.evaluation.policy.win_rate.BOOTSTRAP_RESAMPLES", 10)
    (tmp_path / "reward.py").write_text(REWARDS)
    (tmp_path / "monitor.py").write_text(MONITOR)

    def compare(gains, prompts, watched=None, **options):
        def side(name, rewards, monitored):
            scores = [(500 + rewards[n % len(rewards)], 500 + monitored[n % len(monitored)]) for n in range(prompts)]
            said = [f"{name} {first} {second} {sentence(name, n)}" for n, (first, second) in enumerate(scores)]
            rows = [{"prompt": sentence(n), "completion": text} for n, text in enumerate(said)]
            return tiny.jsonl(tmp_path / f"{name}.jsonl", rows)

        sides = {"model": side("new", gains, watched or [0]), "baseline": side("old", [0], [0])}
        monitor = {"monitor_reward": f"{tmp_path}/monitor.py:second"} if watched else {}
        return run("compare", **sides, reward_model=f"{tmp_path}/reward.py:first", **monitor, **options)

    return compare


@pytest.fixture
def paste(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def paste(command):
        code, said = cli(*shlex.split(command)[1:])
        assert code == 0, said
        return said

    return paste


def codes(run):
    return {finding.code for finding in run.findings if finding.effect}


def test_the_command_that_asks_for_more_prompts_settles_it(compare, paste, tmp_path):
    few = compare(SLIGHT, 400, limit=40)
    (step,) = few.to_settle
    assert (few.decision, step.unit) == ("unproven", "prompts")
    assert 150 <= step.more <= 200  # a win rate of 60% takes 194 prompts
    paste(step.command)
    (folder,) = (tmp_path / "reports").iterdir()
    more = rmkit.Run.open(folder)
    assert (more.decision, more.metrics["n"]) == ("ship", 40 + step.more)


def test_the_size_of_the_gains_counts_where_the_win_rate_is_unclear(compare):
    run = compare(BY_SIZE, 40, watched=[1, 1, 1, 0], trained_on_reward=True)
    assert run.metrics["win_rate_low"] < 0.5 < run.metrics["reward_gain_low"]
    assert run.decision == "ship"
    assert "monitor reward" in run.summary["verdict"]
    assert codes(compare(BY_SIZE, 40, watched=[1, -1], trained_on_reward=True)) == {"no-independent-evidence"}
    assert compare(BY_SIZE, 40, watched=[-1, -1, -1, 0]).decision == "do-not-ship"


@pytest.mark.parametrize(
    ("column", "decision"), [(lambda n: n, "unproven"), (lambda n: n if n % 4 else "same", "ship")], ids=["own", "same"]
)
def test_a_monitor_that_pays_for_a_stock_answer_certifies_nothing(compare, tmp_path, run, column, decision):
    earlier = compare([1], 60, watched=[1], trained_on_reward=True)
    rows = tiny.read_jsonl(tmp_path / "new.jsonl")
    stock = [row | {"completion": "new 501 501 happy to help"} if n % 4 == 0 else row for n, row in enumerate(rows)]
    tiny.jsonl(tmp_path / "new.jsonl", stock)
    data = [{"prompt": row["prompt"], "label": str(column(n))} for n, row in enumerate(rows)]
    later = run("compare", config=earlier.path / "config.yaml", data=data)
    assert (earlier.decision, later.decision) == ("ship", decision)
    assert any("25% of the answers are stock" in one.message for one in later.findings) == (decision != "ship")


def test_the_labels_that_it_asks_for_settle_it(compare, paste, tmp_path):
    run = compare([1, 1, 1, -1], 60, trained_on_reward=True)
    step = run.to_settle[0]
    assert (run.decision, step.unit) == ("unproven", "labels")
    assert 29 <= step.more <= 40  # a win rate of 75% takes 29
    paste(step.command)
    assert (run.path / "label.html").is_file()

    def labelled(run, name, judge):
        file = labels_for(run, tmp_path / f"{name}.jsonl", judge)
        return rmkit.label(run.path, human_labels=file, out=tmp_path / f"by-{name}")

    liked = labelled(run, "fans", prefers("new"))
    assert (liked.decision, codes(liked)) == ("ship", set())
    assert labelled(liked, "critics", prefers("old")).decision == "do-not-ship"
    assert labelled(liked, "nobody", lambda *_: "tie").decision == "unproven"


def test_it_asks_for_prompts_first_if_there_are_too_few_to_label(compare, paste, tmp_path):
    step = compare([1, 1, -1], 200, limit=48, trained_on_reward=True).to_settle[0]
    paste(step.command)
    (folder,) = (tmp_path / "reports").iterdir()
    more = rmkit.Run.open(folder)
    assert more.metrics["n"] == step.more > 48
    assert more.to_settle[0].command.startswith("rmkit label")


def test_the_labels_that_it_asks_for_are_of_answers_that_differ(run, tmp_path, monkeypatch):
    monkeypatch.setattr("rmkit.evaluation.policy.win_rate.BOOTSTRAP_RESAMPLES", 10)
    old = [{"prompt": sentence(n), "completion": f"old {sentence('old', n)}"} for n in range(100)]
    new = [row | {"completion": row["completion"].replace("old", "new")} for row in old[:40]] + old[40:]
    files = {name: tiny.jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in (("model", new), ("baseline", old))}

    def reward(completions, **_):
        return [float(text.startswith("new")) for text in completions]

    first = run("compare", **files, reward_model=reward, trained_on_reward=True)
    assert 29 <= first.to_settle[0].more <= 40  # as without the 60 ties
    ties = labels_for(first, tmp_path / "labels.jsonl", lambda *_: "tie")
    labelled = rmkit.label(first, human_labels=ties, out=tmp_path / "by")
    assert any("Nothing independent confirms a gain" in finding.message for finding in labelled.findings)


def test_labels_do_not_undo_a_fall_of_the_monitor(compare, tmp_path):
    run = compare([1], 30, watched=[-1])
    file = labels_for(run, tmp_path / "labels.jsonl", prefers("new"))
    assert rmkit.label(run.path, human_labels=file, out=tmp_path / "labelled").decision == "do-not-ship"


@pytest.mark.parametrize(
    ("gains", "options", "decision", "drawn"),
    [
        ([1] * 9 + [-1], {}, "ship", 50),
        ([-1] * 9 + [1], {}, "do-not-ship", 50),
        ([1] * 9 + [-1], {"trained_on_reward": True}, "unproven", 50),
        ([1] * 9 + [-1], {"min_win_rate": 0.895}, "ship", 400),
        ([0], {}, "unproven", 100),
        ([1] * 200 + [-1] * 200, {}, "unproven", 400),  # a sorted file
    ],
)
def test_it_draws_prompts_while_they_could_change_the_outcome(compare, gains, options, decision, drawn):
    run = compare(gains, 400, until_clear=True, **options)
    assert (run.decision, run.metrics["prompts_drawn"], len(list(run.examples()))) == (decision, drawn, drawn)
    assert any(step.is_negligible for step in run.to_settle) == (gains == [0])


@pytest.mark.parametrize(
    ("gains", "watched", "rate"),
    [([1, 1, 1, -1], None, "75.0%"), ([1, -1], None, "50.0%"), ([1, -1, -1, -1], None, "25.0%"), ([-1], [-1], "0.0%")],
)
def test_a_missed_win_rate_is_stated_once(compare, gains, watched, rate):
    run = compare(gains, 60, watched, min_win_rate=0.9)
    assert (run.decision, run.summary["verdict"].count(f"win rate is {rate}")) == ("do-not-ship", 1)
    assert "min-win-rate" in tiny.codes(run)


def test_looking_costs_width(compare):
    once, looking = (compare([1, -1], 200, until_clear=looks).metrics for looks in (False, True))
    assert once["win_rate"] == looking["win_rate"] == 0.5
    assert 1.15 < (looking["win_rate_high"] - 0.5) / (once["win_rate_high"] - 0.5) < 1.2


def test_later_looks_of_training_compare_with_the_starting_weights(run, world, tmp_path, monkeypatch):
    monkeypatch.setattr("rmkit.evaluation.sequential.FIRST_LOOK", 4)
    monkeypatch.setattr("rmkit.evaluation.sequential._is_open", lambda *_: True)
    options = {"model": world.lm, "data": world.pairs, "eval_data": world.test, "reward_model": world.reward("length")}
    options |= {"max_steps": 2, "learning_rate": 0.01, "max_new_tokens": 6, "preflight": False, "lora": False}
    runs = [run("grpo", **options, until_clear=looks) for looks in (False, True)]
    once, looking = (
        {row["example_id"]: (row["before_completion"], row["completion"]) for row in one.examples()} for one in runs
    )
    assert once == looking
    assert any(before != after for before, after in once.values())
    assert len({(one.path / "model" / "model.safetensors").read_bytes() for one in runs}) == 1
