"""An online run's held-out prompts: answered before training, at `--eval-steps` and at the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from rmkit.data.example import Example
from rmkit.data.seen_prompts import seen_among
from rmkit.data.tree import Tree
from rmkit.engine.base import Engine, Mode
from rmkit.evaluation.checkers.in_use import CheckersInUse
from rmkit.evaluation.episodes import count_episodes, failed_episodes, repeated_tasks
from rmkit.evaluation.lineage.independence import lost_record_findings, why_cannot_certify, why_data_cannot_certify
from rmkit.evaluation.policy.conclusion import Bars
from rmkit.evaluation.policy.evaluate import compare_before_and_after
from rmkit.evaluation.policy.rows import ComparedAnswers
from rmkit.evaluation.policy.traits import Reader
from rmkit.evaluation.sequential import draws, until_clear
from rmkit.options.sampling import Drawing
from rmkit.options.tools import Tooling
from rmkit.options.training import Holdout
from rmkit.policy.base import Completion
from rmkit.results.decision import DO_NOT_SHIP
from rmkit.results.findings import Finding
from rmkit.results.lineage import Lineage
from rmkit.results.result import Result
from rmkit.rewards.early_scoring import EarlyScoring, environment_readers
from rmkit.training.history import History
from rmkit.training.plan import Plan
from rmkit.training.rollouts import RolloutCollector
from rmkit.training.setup import Setup
from rmkit.training.weights import copy_weights, load_weights

# The columns of an evaluation in metrics.csv, without their `eval_`, and the metric that each one holds.
COLUMNS = {
    "reward": "after/reward",
    "monitor_reward": "after/monitor_reward",
    "independent_gain": "independent_gain",
    "win_rate": "win_rate",
    "eos_rate": "after/eos_rate",
    "length": "after/length",
    "kl": "after/kl",
}


class HeldOutComparison:
    """Make it before the first step. The sampling noise is always the same, so only the weights differ."""

    def __init__(
        self,
        setup: Setup,
        collector: RolloutCollector,
        monitor: Lineage,
        reference: Engine,
        plan: Plan,
        checkers: CheckersInUse,
    ) -> None:
        self._checkers = checkers
        self._collector = collector
        self._reference = reference
        self._plan = plan
        self._world = setup.world
        self._examples = setup.data.held_out.examples()
        self._draws = {len(self._examples): self._examples}
        if setup.options[Drawing].until_clear and self._examples:
            self._draws = draws(self._examples, collector.seed)
        self._bars = Bars(
            monitor=why_cannot_certify(setup.description.lineage, monitor),
            references=why_data_cannot_certify(setup.description.lineage, setup.data.held_out_lineage),
            seen=seen_among(self._examples, setup.trained_on),
            looks=tuple(self._draws),
        )
        self._lost_record = lost_record_findings(setup.description.lineage)
        self._latest: dict[int, Result] = {}  # the latest evaluation between steps, by its step
        # The starting policy answers the prompts of later looks only if they are drawn.
        self._starting_weights = copy_weights(setup.model.engine) if len(self._draws) > 1 else {}
        has_instances = collector.episodes and setup.options[Tooling].environment
        self._readers = environment_readers(collector.reward, collector.monitor) if has_instances else []
        # The starting policy's instances are gone by the time of an evaluation, so they are scored now for each one.
        self._planned = [plan.steps]
        holdout = setup.options[Holdout]
        self._follows_plan = any(reader.may_read("trainer_state") for reader in self._readers)
        if holdout.eval_steps and self._follows_plan:
            first = 0 if holdout.keep_best else holdout.eval_steps  # it may keep the start
            self._planned += range(first, plan.steps, holdout.eval_steps)
        self._before = self._sample(self._draws[min(self._draws)], "Held-out answers, before", self._planned)

    def _sample(self, examples: Sequence[Example], label: str, steps: Sequence[int]) -> list[Completion]:
        """Answers that can be scored as at any of these steps."""
        if not examples:
            return []
        collector = self._collector
        collector.publish_weights()
        seed = [collector.seed, "held out"]
        early = EarlyScoring(self._readers, list(map(self._plan.progress, steps)))
        groups = early.complete_all(collector.player, examples, collector.sampling, seed, self._world, label)
        return [group[0] for group in groups]

    def _starting_answers(self, examples: Sequence[Example]) -> list[Completion]:
        if len(examples) > len(self._before):
            engine = self._collector.policy.engine
            trained = copy_weights(engine)
            load_weights(engine, self._starting_weights)
            try:
                self._before += self._sample(examples[len(self._before) :], "Held-out answers, before", self._planned)
            finally:
                load_weights(engine, trained)
        return self._before[: len(examples)]

    def measure(
        self,
        step: int,
        training_findings: Sequence[Finding] = (),
        *,
        is_chosen: bool = False,
        chosen_from: int = 1,
        is_last: bool = True,
    ) -> Result:
        """The current weights, which are those of `step`, against the starting ones. A collective.

        `is_chosen` says that the step was picked from several for its `independent_gain`, which is then so no longer.
        `chosen_from` counts the steps that it was picked from by any measure.
        Only the last evaluation goes beyond the first look.
        """
        if not self._examples:
            return Result(findings=training_findings)
        if step in self._latest and not training_findings and chosen_from == 1 and len(self._draws) == 1:
            return self._latest[step]
        collector = self._collector
        bars = self._checkers.vetted(self._without_chooser() if is_chosen else self._bars)
        bars = replace(bars, verifiers=tuple(replace(one, chosen_from=chosen_from) for one in bars.verifiers))
        scored_as = min((one for one in self._planned if one >= step), default=step) if self._follows_plan else step
        after: list[Completion] = []
        rows: list[ComparedAnswers] = []

        def evaluate(examples: Sequence[Example]) -> Result:
            before = self._starting_answers(examples)
            after.extend(self._sample(examples[len(after) :], f"Held-out answers, after step {step}", [scored_as]))
            result = compare_before_and_after(
                examples,
                before,
                after,
                collector.reward,
                self._world,
                penalise=collector.penalties.apply,
                monitor=collector.monitor,
                bars=bars,
                reader=Reader(self._reference, collector.policy.encoder),
                training_findings=training_findings,
                training=self._plan.progress(scored_as),
                scored=rows,
            )
            rows[:] = cast(list[ComparedAnswers], result.rows)
            return result

        comparison = until_clear(self._draws, evaluate) if is_last else evaluate(self._draws[min(self._draws)])
        on_checkers = self._checkers.on_comparison(rows)
        before = self._before[: len(after)]
        on_tasks = repeated_tasks([row.example for row in rows], before, after)
        on_failures = failed_episodes(count_episodes([*before, *after]), "held-out episodes")
        on_model = Result(metrics={"after/kl": self._kl(after)}, findings=self._lost_record)
        return Result.merge(comparison, on_checkers, on_tasks, on_failures, on_model)

    @property
    def follows_monitor(self) -> bool:
        """Whether `independent_gain` is the monitor's."""
        return bool(self._collector.monitor) and not self._bars.monitor

    def _without_chooser(self) -> Bars:
        if self.follows_monitor:
            return replace(self._bars, monitor="it chose this step")
        return replace(self._bars, references=self._bars.references or "it chose this step")

    def columns(self, history: History) -> dict[str, float]:
        """What metrics.csv gets of an evaluation after the last of these steps."""
        result = self.measure(len(history), is_last=False)
        self._latest = {len(history): result}
        values = {column: result.value(metric) for column, metric in COLUMNS.items() if metric in result.metrics}
        defined = {column: value for column, value in values.items() if not math.isnan(value)}
        return defined | {"condemned": float(result.allows == DO_NOT_SHIP)}

    def _kl(self, answers: Sequence[Completion]) -> float:
        """The k3 estimate of the KL from the reference, in nats per answer."""
        trees = [Tree(part.context, [part.ids], [part.mask]) for answer in answers for part in answer.transcripts()]
        if not trees:
            return math.nan
        policy = self._logps(self._collector.policy.engine, "reward", trees)
        log_ratios = self._logps(self._reference, "reference", trees) - policy
        return float((np.expm1(log_ratios) - log_ratios).sum()) / sum(bool(answer.turns) for answer in answers)

    def _logps(self, engine: Engine, mode: Mode, trees: Sequence[Tree]) -> NDArray[np.float64]:
        with engine.forward(mode):
            padded = self._world.map(lambda share: engine.each(engine.logps, share), trees)
        rows = [logps[0, : len(tree.targets(0))] for tree, logps in zip(trees, padded, strict=True)]
        return np.concatenate(rows, dtype=np.float64)
