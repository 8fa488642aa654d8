"""rmkit compare"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from rmkit.commands.lifecycle import framed
from rmkit.commands.policies import open_policy, read_prompts
from rmkit.data.example import Example
from rmkit.data.seen_prompts import seen_among
from rmkit.distributed.processes import World
from rmkit.errors import InputError
from rmkit.evaluation.checkers.in_use import CheckersInUse, excused_exploits
from rmkit.evaluation.episodes import (
    count_episodes,
    count_failures,
    episode_result,
    failed_episodes,
    failure_result,
    repeated_tasks,
)
from rmkit.evaluation.human_labels import HumanLabels
from rmkit.evaluation.lineage.independence import (
    lost_record_findings,
    uphold_record,
    warn_of_flaws,
    why_cannot_certify,
    why_data_cannot_certify,
)
from rmkit.evaluation.lineage.seen_prompts import trained_prompts
from rmkit.evaluation.lineage.tracing import as_reward, reward_lineage
from rmkit.evaluation.policy.baseline import PairedAnswers, compare_with_baseline, reference_candidates
from rmkit.evaluation.policy.conclusion import Bars
from rmkit.evaluation.policy.examination import Side, examine, examine_against_references
from rmkit.evaluation.policy.people import with_people
from rmkit.evaluation.policy.rows import ComparedAnswers, scores_in
from rmkit.evaluation.policy.traits import Reader
from rmkit.evaluation.sequential import draws, until_clear
from rmkit.models.pretrained import Pretrained
from rmkit.options.commands.policies import CompareOptions
from rmkit.options.values import as_list
from rmkit.policy.base import Completion, Policy
from rmkit.policy.stored import StoredPolicy
from rmkit.results.decision import SHIP
from rmkit.results.findings.policy import INDEPENDENCE_ASSUMED
from rmkit.results.folder import RunFolder
from rmkit.results.lineage import LINEAGE, Lineage
from rmkit.results.result import Result
from rmkit.rewards.early_scoring import EarlyScoring, environment_readers
from rmkit.rewards.loading import RewardLoader
from rmkit.runtime import Model, start_runtime

SHAPE = ("model_type", "hidden_size", "num_hidden_layers")


def _bars(
    policy: Policy,
    reward: Lineage,
    data: Lineage,
    examples: Sequence[Example],
    options: CompareOptions,
    run: RunFolder,
) -> Bars:
    """What may not speak for the policy. Its lineage is recorded in the run."""
    itself = policy.lineage
    if policy.files or itself.rewards:
        run.record(Result(facts={LINEAGE: itself}))
    seen: frozenset[str] = frozenset()
    if policy.files:
        itself = as_reward(policy.files)  # a policy can be its own reward, or its own judge
        seen = seen_among(examples, trained_prompts(policy.files))
    if options.trained_on_reward is False:  # the user vouches for what a lost record would have said
        reward = Lineage(rewards=reward.rewards)
    else:
        run.record(Result(findings=lost_record_findings(itself)))
    why = "it was trained against this reward" if options.trained_on_reward else why_cannot_certify(itself, reward)
    return Bars(reward=why, references=why_data_cannot_certify(itself, data), seen=seen)


def _check_has_references(examples: Sequence[Example]) -> None:
    for example in examples:
        if not example.responses:
            raise InputError(f"{example.where} has no reference answer to compare with. Name a --baseline model.")


def _may_descend_from(policy: Pretrained | None, other: Pretrained | None) -> bool:
    """Whether one could have been trained from the other: both are local, with one shape and one vocabulary."""
    if policy is None or other is None:
        return False
    configs = [model.config.get_text_config() for model in (policy, other)]
    same_shape = all(getattr(configs[0], name, None) == getattr(configs[1], name, None) for name in SHAPE)
    return same_shape and policy.tokenizer.get_vocab() == other.tokenizer.get_vocab()


def _as_read_by(
    baseline: Policy, examples: Sequence[Example], answers: Sequence[Completion], most_tokens: int | None, world: World
) -> Side:
    """With their likelihoods, which only a local model gives. `Reader.read` explains `most_tokens`."""
    model = baseline.sampler
    if not isinstance(model, Model):
        return Side(answers)
    reader = Reader(model.engine, model.encoder, "reward")
    return Side(answers, *reader.read(examples, [answers], world, most_tokens=most_tokens))


@dataclass
class _Contest:
    """Both sides' answers so far."""

    policy: Policy
    baseline: Policy | None
    options: CompareOptions
    world: World
    looks: tuple[int, ...]
    early: EarlyScoring
    ours: list[Completion] = field(default_factory=list)
    theirs: list[Completion] = field(default_factory=list)

    def _answers(self, role: str, policy: Policy, examples: Sequence[Example]) -> list[Completion]:
        """Both sides draw the same noise, which makes the paired test tighter."""
        sampling = policy.sampling(self.options.generation, self.options.stopping)
        seed = self.options.compute.seed
        groups = self.early.complete_all(policy, examples, sampling, seed, self.world, f"Sampling the {role}")
        return [group[0] for group in groups]

    def on(self, examples: Sequence[Example]) -> PairedAnswers:
        """The examples begin with those that it has answered."""
        policy, baseline, world = self.policy, self.baseline, self.world
        new = examples[len(self.ours) :]
        self.ours += self._answers("model", policy, new)
        policy.release()  # one model at a time is in memory
        if not baseline:
            references = reference_candidates(examples, policy.files.tokenizer if policy.files else None)
            examination = examine_against_references(examples, self.ours)
            return PairedAnswers(examples, self.ours, references, "the reference answers", examination)
        related = _may_descend_from(policy.files, baseline.files)
        most_tokens = None if related else self.options.stopping.max_new_tokens
        self.theirs += self._answers("baseline", baseline, new)
        sides = [_as_read_by(baseline, examples, side, most_tokens, world) for side in (self.theirs, self.ours)]
        baseline.release()
        examination = examine(examples, *sides, before_is_ancestor=related, looks=self.looks)
        return PairedAnswers(examples, self.ours, self.theirs, "the baseline", examination)


@framed
def main(options: CompareOptions, run: RunFolder) -> None:
    """Measure the win rate of a policy over a baseline model, or over the data's own answers."""
    labels = HumanLabels.given(options.labelling)  # a bad file must not cost the sampling
    runtime = start_runtime(options, run)
    world = runtime.world
    policy = open_policy("model", options.model, options, runtime, run, options.server.served_model)
    examples, of_data = read_prompts(policy, options, run)
    baseline = None
    if options.baseline:
        baseline = open_policy("baseline", options.baseline, options, runtime, run, options.served_baseline)
        if isinstance(baseline, StoredPolicy) and not options.data:
            examples = baseline.with_own_prompts(examples)[: options.reading.limit]
        examples = baseline.accepted(examples)
    else:
        _check_has_references(examples)
    examples = policy.accepted(examples)  # last, because the report shows the last rendering
    loader = RewardLoader(runtime, subject=False)
    reward = loader.load(options.reward_model, "reward", as_list(options.rewarding.reward_weights), judge=True)
    judging = reward_lineage(options, options.reward_model, reward, judge=True)
    warn_of_flaws(judging, run)
    bars = _bars(policy, judging, of_data, examples, options, run)
    monitor = loader.load(options.monitor_reward, "monitor") if as_list(options.monitor_reward) else None
    if monitor:
        watching = reward_lineage(options, options.monitor_reward, monitor)
        warn_of_flaws(watching, run)
        itself = as_reward(policy.files) if policy.files else policy.lineage
        why = why_cannot_certify(itself, watching)
        if not why and list(judging.shared_with(watching)):
            why = "it is no second opinion beside the reward"
        bars = replace(bars, monitor=why)
    plan = draws(examples, options.compute.seed) if options.drawing.until_clear else {len(examples): examples}
    bars = replace(bars, looks=tuple(plan))
    contest = _Contest(policy, baseline, options, world, bars.looks, EarlyScoring(environment_readers(reward, monitor)))
    checkers = CheckersInUse(
        reward, examples, world, options.compute.seed, options.rewarding.answer_column, monitor, player=policy
    )
    rows: list[ComparedAnswers] = []

    def evaluate(drawn: Sequence[Example]) -> Result:
        answers = contest.on(drawn)
        result = compare_with_baseline(
            answers, reward, world, bars, options.min_win_rate, monitor=monitor, scored=rows, vetted=checkers.vetted
        )
        rows[:] = cast(list[ComparedAnswers], result.rows)
        return result

    comparison = until_clear(plan, evaluate, options.min_win_rate)
    run.record(Result.merge(episode_result(count_episodes(contest.ours)), failure_result(count_failures(contest.ours))))
    run.record(failure_result(count_failures(contest.theirs), "answers of the baseline"))
    run.record(failed_episodes(count_episodes(contest.theirs), "episodes of the baseline"))
    if bars.reward and baseline:  # it may have been trained in this environment
        run.record(repeated_tasks([row.example for row in rows], contest.ours, contest.theirs))
    outcome, probes = with_people(comparison, labels), checkers.probes(scores_in(comparison))
    run.record(Result.merge(probes, checkers.on_comparison(rows), outcome))
    run.replace_findings(excused_exploits(probes, outcome))
    if policy.files:
        uphold_record(policy.files, run)

    if run.decision == SHIP and not (policy.files and policy.files.record.lineage):
        message = (
            f"{options.model} has no full record of its training, "
            "so this reward is taken as independent, and these prompts as held out."
        )
        run.record(Result(findings=[INDEPENDENCE_ASSUMED(message)]))
