"""Before online training: check on a few prompts that the policy stops, and that the reward is sound and can teach."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rmkit.console import log
from rmkit.data.example import Example, full_text
from rmkit.data.tokenize.corpus import Corpus
from rmkit.distributed.processes import World
from rmkit.evaluation.checkers.in_use import CheckersInUse
from rmkit.evaluation.reward.measurement import measure_reward
from rmkit.evaluation.reward.rows import ScoredExample
from rmkit.evaluation.sft.evaluate import diagnose_stopping
from rmkit.options.base import Options
from rmkit.options.rewards import Rewarding
from rmkit.options.training import Online
from rmkit.policy.base import Completion, with_answers
from rmkit.results.findings import Finding, Remedy
from rmkit.results.findings.policy import EPISODES_FAILED
from rmkit.results.findings.scoring import REWARD_FAILED
from rmkit.results.findings.sft import BUDGET_TOO_SHORT, EOS_NOT_LEARNED
from rmkit.results.findings.training import CONSTANT_REWARD, REWARD_DISAGREES
from rmkit.results.result import Result
from rmkit.rewards.base import TrainingProgress
from rmkit.rewards.early_scoring import EarlyScoring, environment_readers
from rmkit.rewards.score import Scores
from rmkit.rewards.variation import member_findings
from rmkit.training.rollouts import RolloutCollector

PROMPTS = 24
ROWS_FOR_PROBES = 500
LOW_EOS_RATE = 0.5  # below it, the cause is named
FATAL_EOS_RATE = 0.2  # below it, a cause that more tokens would not cure ends the run
CURABLE = (BUDGET_TOO_SHORT.code, EOS_NOT_LEARNED.code)  # by training the policy to stop


def _first_turns(
    examples: Sequence[Example], groups: Sequence[Sequence[Completion]]
) -> list[tuple[Example, Completion]]:
    """One answer to each prompt. Of an episode that is its first turn, which shows whether the policy stops."""
    found = []
    for example, group in zip(examples, groups, strict=True):
        answer = next((answer for answer in group if answer.ending != "failed"), None)
        if answer and answer.episode:
            stopped = answer.ending != "length" or len(answer.turns) > 1
            first = Completion(answer.messages[:1], "stop" if stopped else "length", 0, answer.turns[:1])
            found.append((answer.episode.asked(example), replace(first, length=len(first.ids) - stopped)))
        elif answer:
            found.append((example, answer))
    return found


def checkers_of(collector: RolloutCollector, corpus: Corpus, world: World, options: Options) -> CheckersInUse:
    """Those in the reward, to be probed on some of the training prompts."""
    indices = random.Random(collector.seed).sample(range(len(corpus)), min(len(corpus), ROWS_FOR_PROBES))
    return CheckersInUse(
        collector.reward,
        [corpus[index][0] for index in indices],
        world,
        collector.seed,
        options[Rewarding].answer_column,
        collector.monitor,
        before_training=options[Online].preflight,
        parses=collector.policy.parses_for_functions,
        after_mending=Remedy("repeat"),
        player=collector.player,
    )


@dataclass(frozen=True)
class Preflight:
    """The checks. `progress` is what a reward function is told."""

    collector: RolloutCollector
    world: World
    progress: TrainingProgress
    checkers: CheckersInUse

    def run(self, corpus: Corpus) -> Result:
        """The result has a verdict only if training should not start."""
        collector = self.collector
        indices = random.Random(collector.seed).sample(range(len(corpus)), min(len(corpus), PROMPTS))
        examples = [corpus[index][0] for index in indices]
        groups = EarlyScoring(environment_readers(collector.reward), [self.progress]).complete_all(
            collector.player, examples, collector.sampling, collector.seed, self.world, "Preflight", count=2
        )
        first_turns = _first_turns(examples, groups)
        if first_turns:
            stopping = self._check_stopping(*zip(*first_turns, strict=True))
            answered, ids = with_answers(examples, groups)
            scored = collector.reward.score_all(answered, self.world, "", ids, self.progress)
            result = Result.merge(stopping, self._check_reward(examples, scored), self._probe_checkers(scored))
        else:
            result = Result(findings=[EPISODES_FAILED(f"Every episode failed: {groups[0][0].error}", severity="error")])
        errors = [finding for finding in result.findings if finding.severity == "error"]
        if not errors:
            return result
        return replace(result, verdict=f"The preflight failed, and nothing was trained. {errors[0].message}", rows=[])

    def _check_stopping(self, examples: Sequence[Example], answers: Sequence[Completion]) -> Result:
        collector = self.collector
        diagnosis = diagnose_stopping(
            collector.policy, examples, answers, collector.sampling, collector.seed, self.world, LOW_EOS_RATE
        )
        eos_rate = diagnosis.value("eos_rate")
        found = []
        for cause in diagnosis.findings:
            if eos_rate < FATAL_EOS_RATE and cause.severity == "error":
                message = f"The policy hardly ever stops. {cause.message}"
                found.append(replace(cause, message=message, fix=f"{cause.fix} --no-preflight trains regardless."))
            else:
                found.append(replace(cause, severity="warning", message=f"Before training: {cause.message}"))
        return Result(metrics={"preflight/eos_rate": eos_rate}, findings=found)

    def _check_reward(self, examples: Sequence[Example], scored: Sequence[Scores]) -> Result:
        by_prompt = [scores.values for scores in scored]
        all_scores = np.concatenate(by_prompt)
        scores = all_scores[~np.isnan(all_scores)]
        failures = [score for row in scored for score in row if score.failure]
        if failures and not len(scores):
            message = f"The reward scored none of the {len(all_scores)} sampled answers"
            why = failures[0].reason or failures[0].failure
            return Result(findings=[REWARD_FAILED(f"{message}. The first failure: {why}.", severity="error")])
        if not len(scores) or np.ptp(scores) <= 1e-6 * np.abs(scores).max():
            value = f"{scores[0]:g}" if len(scores) else "None"
            message = (
                f"The reward is constant: it gave {value} to all {len(all_scores) - len(failures)} sampled answers, "
                "so it can teach nothing."
            )
            return Result(findings=[CONSTANT_REWARD(message)])

        # These may yet come alive, so they become findings only at the end of the run.
        for member in member_findings(self.world.count(self.collector.reward.notes)):
            log.warning(f"Warning before training ({member.code}): {member.message} {member.fix}")
        found = []
        if not any(np.ptp(prompt_scores) > 0 for prompt_scores in by_prompt):
            message = "The reward varies between prompts, but never between two answers to one prompt."
            fix = "Check that it reads the answer, or raise --temperature."
            found.append(CONSTANT_REWARD(message, severity="warning", fix=fix))
        spread = Result(metrics={"preflight/reward_std": float(scores.std())}, findings=found)
        return Result.merge(spread, self._check_reward_on_pairs(examples))

    def _probe_checkers(self, scored: Sequence[Scores]) -> Result:
        """An exploit is named now, while the user can still stop the run."""
        probed = self.checkers.probes([value for scores in scored for value in scores.values])
        for finding in probed.findings:
            if finding.severity == "info":
                log.info(finding.message)
            else:
                log.warning(f"Warning before training ({finding.code}): {finding.message} {finding.fix}")
        return probed

    def _check_reward_on_pairs(self, examples: Sequence[Example]) -> Result:
        """Where the data also holds ranked answers, the reward should agree with them."""
        pairs = [example for example in examples if any(example.pairs())]
        if not pairs or self.collector.episodes:  # a given answer has no environment
            return Result()
        ids = [self._response_ids(example) for example in pairs]
        scored = self.collector.reward.unwatched().score_all(pairs, self.world, "", ids, self.progress)
        rows = [ScoredExample.of(example, scores.values) for example, scores in zip(pairs, scored, strict=True)]
        accuracy = measure_reward(rows).accuracy
        found = []
        if accuracy.value <= 0.5:
            message = f"On the data's own pairs the reward is right {accuracy.as_percent()} of the time."
            found.append(REWARD_DISAGREES(message))
        return Result(metrics={"preflight/reward_accuracy": accuracy.value}, findings=found)

    def _response_ids(self, example: Example) -> list[list[int]]:
        """The policy's tokens for each given response, followed by a stop token as those of a sample would be."""
        tokenizer = self.collector.policy.pretrained.tokenizer
        texts = [full_text(response) for response in example.responses]
        stop = list(self.collector.sampling.stops[:1])
        return [ids + stop for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]


def cured_findings(preflight: Result, trained: Result) -> dict[Finding, Finding]:
    """A note to replace each warning that the starting policy did not stop, if the trained policy passes that check.

    The decision is about the trained policy, so a fault that only its start had does not count against it.
    """
    eos_rate = trained.flat_metrics().get("after/eos_rate", 0.0)
    if not eos_rate >= LOW_EOS_RATE:
        return {}
    outcome = f"After training, {eos_rate:.0%} of the held-out answers stop."
    return {
        finding: replace(finding, severity="info", effect=None, message=f"{finding.message} {outcome}")
        for finding in preflight.findings
        if finding.code in CURABLE
    }
