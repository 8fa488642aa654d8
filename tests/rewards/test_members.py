"""A member of a sum that tells no answers apart is named, in every command. One that does is not."""

import re
from contextlib import nullcontext

import pytest

import rmkit
from rmkit.data.example import Example
from rmkit.rewards.base import Ensemble
from rmkit.rewards.function import FunctionReward
from rmkit.rewards.variation import member_findings
from tests import tiny
from tests.serving.running import serving


def length(completions):
    return [len(str(completion)) for completion in completions]


def dead(completions):
    return [0.0] * len(completions)


def absent(completions):
    return [None] * len(completions)


def reads_the_prompt(prompts):
    return [len(prompt) for prompt in prompts]


def rare(prompts, completions):
    return [
        float((prompt, completion) == ("p" * 40, "a")) for prompt, completion in zip(prompts, completions, strict=True)
    ]


def bonus(completions):
    return [1.0 if completion == "a" else None for completion in completions]


def named(findings):
    about_members = [finding for finding in findings if ", a part of the reward," in finding.message]
    return sorted((finding.message.split(",")[0], finding.code, finding.severity) for finding in about_members)


@pytest.mark.parametrize("processes", [1, 3, 60])
def test_the_check_adds_up_over_calls_and_processes(processes):
    members = [length, dead, absent, reads_the_prompt, rare, bonus, lambda completions: dead(completions)]
    weights = [1, 1, 1, 1, 1, 1, 0]
    sums = [Ensemble([FunctionReward(member) for member in members], weights) for _ in range(processes)]
    for size in range(60):
        sums[size % processes]([Example("p" * size, ["a", "bb"])])
    assert not list(member_findings(sums[-1].notes, fewest_answers=121))
    assert named(member_findings(sum((reward.notes for reward in sums[1:]), sums[0].notes))) == [
        ("absent", "reward-missing", "warning"),
        ("dead", "constant-reward", "warning"),
        ("reads_the_prompt", "constant-reward", "warning"),
    ]


def logged(caplog):
    return sorted(re.findall(r"(\w+), a part of the reward,", caplog.text))


@pytest.mark.parametrize("is_served", [False, True])
def test_a_reward_that_stays_loaded_logs_each_member_once(is_served, caplog):
    members = [length, dead, reads_the_prompt, absent]
    call = {"prompts": ["p" * (size // 2) for size in range(200)], "completions": ["a", "bb"] * 100}
    with serving(members) if is_served else nullcontext() as client:
        score = rmkit.Scorer(str(client.base_url) if is_served else members)
        score(**call)
        assert not logged(caplog)
        for _ in range(3):
            score(**call)
    assert logged(caplog) == ["absent", "dead", "reads_the_prompt"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["score", "eval_rm", "sample", "compare", "online_dpo", "grpo"])
def test_every_command_names_it_once(run, world, command, caplog):
    members = [length, dead, absent]
    options = {"model": members}
    if command not in ("score", "eval_rm"):
        options = {"model": world.lm, "reward_model": members, "max_new_tokens": 4}
    if command in ("online_dpo", "grpo"):
        options |= {"max_steps": 1, "batch_size": 2, "eval_share": 0, "stop_token_id": list(range(4, 200))}
    result = run(command, data=tiny.pairs(12), **options)
    assert named(result.findings) == [("absent", "reward-missing", "warning"), ("dead", "constant-reward", "warning")]
    if command in ("online_dpo", "grpo"):
        assert re.findall(r"before training \S+ (\w+), a part", caplog.text) == ["dead", "absent"]
