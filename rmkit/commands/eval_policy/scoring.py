"""Answers from a policy or from the rows, scored by a reward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from rmkit.commands.eval_policy.stored import ScoredTries, as_tries, read_answers
from rmkit.commands.policies import open_policy, read_prompts
from rmkit.data.example import Example
from rmkit.data.seen_prompts import seen_among
from rmkit.distributed.processes import World
from rmkit.errors import InputError
from rmkit.evaluation.checkers.in_use import CheckedSample, CheckersInUse
from rmkit.evaluation.episodes import count_episodes, episode_result, tasks_played
from rmkit.evaluation.lineage.independence import lost_record_findings, warn_of_flaws, why_cannot_certify
from rmkit.evaluation.lineage.seen_prompts import trained_prompts
from rmkit.evaluation.lineage.tracing import as_reward, data_lineage, reward_lineage
from rmkit.evaluation.policy.tries import Try, check_grouping, task_of
from rmkit.evaluation.rendering import check_reward_input, scorable_prompts
from rmkit.evaluation.reward.criteria import describe_rubric
from rmkit.options.commands.policies import EvalPolicyOptions
from rmkit.options.values import as_list
from rmkit.policy.base import EPISODE, Completion, Policy, with_answers
from rmkit.policy.stored import StoredPolicy, stored_completions
from rmkit.results.folder import RunFolder
from rmkit.results.lineage import Lineage
from rmkit.results.result import Result
from rmkit.rewards.base import Reward, TrainingProgress
from rmkit.rewards.early_scoring import EarlyScoring, environment_readers
from rmkit.rewards.loading import RewardLoader, check_data
from rmkit.rewards.notes import judge_metrics, note_findings, nothing_scored
from rmkit.rewards.score import Scores
from rmkit.runtime import start_runtime


def with_reward(options: EvalPolicyOptions, run: RunFolder) -> ScoredTries:
    """Everything that can be refused is, before anything is sampled."""
    runtime = start_runtime(options, run)
    world = runtime.world
    policy = None
    if options.asks_policy:
        policy = open_policy("model", options.model, options, runtime, run, options.server.served_model)
        examples, _ = read_prompts(policy, options, run)
        shaped_by = policy.lineage
    else:
        examples, tally = read_answers(options, run)
        check_data(options, lambda: examples)
        shaped_by = data_lineage(options.data or str(options.model), tally, examples)
    group_by = check_grouping(examples, options.group_by, options.slice_by)
    for example in examples if policy else ():
        task_of(example, group_by)

    weights = as_list(options.rewarding.reward_weights)
    reward = RewardLoader(runtime, subject=False).load(options.reward_model, "reward", weights, judge=True)
    judging = reward_lineage(options, options.reward_model, reward, judge=True)
    warn_of_flaws(judging, run)
    if policy:
        examples = scorable_prompts(run, [reward], examples, options.reading)
        rows = _sampled(policy, examples, reward, group_by, options, world)
    else:
        examples = check_reward_input(run, reward, examples, options.reading)
        rows = _stored(examples, reward, group_by, world)
    notes = world.count(reward.notes)
    answers = [row.answer for row in rows]
    episodes = episode_result(count_episodes(answers))
    if all(answer.ending == "failed" for answer in answers):
        raise InputError(f"All {len(answers)} tries failed. The first: {answers[0].error}")
    if all(row.score.value is None for row in rows):
        raise nothing_scored(reward, notes, "every answer")
    noted = Result(metrics=judge_metrics(notes), findings=list(note_findings(notes, sampled=bool(policy))))
    run.record(Result.merge(noted, episodes, describe_rubric(reward, rows, notes)))

    files = policy.files if policy else None
    itself = as_reward(files) if files else shaped_by  # a policy can be its own reward, or its own judge
    if options.trained_on_reward is not False:
        run.record(Result(findings=lost_record_findings(itself)))
    if files:
        seen = seen_among(examples, trained_prompts(files))
        rows = [replace(row, seen=row.example.prompt_key in seen) for row in rows]
    is_sampled = bool(policy and policy.samples)
    lineage = Lineage.of(shaped_by.passed_on("sampled") if is_sampled else shaped_by, judging.passed_on("picked"))
    checkers = CheckersInUse(
        reward, examples, world, options.compute.seed, options.rewarding.answer_column, player=policy
    )
    run.record(checkers.probes([row.score.number for row in rows]))
    run.record(checkers.on_samples([CheckedSample(row.example, row.answer, row.score) for row in rows]))
    return ScoredTries(rows, lineage, _barred(itself, judging, is_sampled, options, checkers.is_verified), files)


def _barred(policy: Lineage, reward: Lineage, is_sampled: bool, options: EvalPolicyOptions, is_verified: bool) -> str:
    """`is_verified`: the reward is a checker that passed its probes, so training against it takes nothing away."""
    if options.trained_on_reward and not is_verified:
        return "it was trained against this reward"
    if options.trained_on_reward is False:  # the user vouches for what a lost record would have said
        reward = Lineage(rewards=reward.rewards)
    pickers = [ours.name for ours, _ in policy.used("picked").shared_with(reward)]
    if pickers and not is_sampled:
        return f"{pickers[0]} has scored these answers before, and may have picked them"
    return "" if is_verified else why_cannot_certify(policy, reward)


def _sampled(
    policy: Policy,
    examples: Sequence[Example],
    reward: Reward,
    group_by: str | None,
    options: EvalPolicyOptions,
    world: World,
) -> list[Try]:
    count = options.num_generations or (policy.most_answers if isinstance(policy, StoredPolicy) else 1)
    examples = policy.accepted(examples, count)
    sampling = policy.sampling(options.generation, options.stopping)
    early = EarlyScoring(environment_readers(reward), [TrainingProgress()])

    def play(share: Sequence[Example]) -> list[tuple[list[Completion], Scores]]:
        """Each process scores its own answers, since an environment cannot be sent to another."""
        groups = early.complete_all(policy, share, sampling, options.compute.seed, World(), "Sampling", count)
        policy.release()
        answered, ids = with_answers(share, groups)
        return list(zip(groups, reward.score_all(answered, World(), ids=ids, training=TrainingProgress()), strict=True))

    rows = []
    for example, (answers, scores) in zip(examples, world.map(play, examples), strict=True):
        task = task_of(example, group_by)
        rows += [Try(example, answer, score, cluster=task) for answer, score in zip(answers, scores, strict=True)]
    if group_by:
        return rows
    tasks = tasks_played([row.example for row in rows], [row.answer for row in rows])
    return [replace(row, cluster=task) for row, task in zip(rows, tasks, strict=True)]


def _stored(examples: Sequence[Example], reward: Reward, group_by: str | None, world: World) -> list[Try]:
    groups = [stored_completions(example) for example in examples]
    # A row with a failed answer goes the way of a policy's answers, which never shows that one to the reward.
    asked = [
        replace(example, response_columns=[{EPISODE: answer} for answer in answers])
        if any(answer.ending == "failed" for answer in answers)
        else example
        for example, answers in zip(examples, groups, strict=True)
    ]
    scored = zip(examples, groups, reward.score_all(asked, world, training=TrainingProgress()), strict=True)
    return [row for example, answers, scores in scored for row in as_tries(example, answers, list(scores), group_by)]
