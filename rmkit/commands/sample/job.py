"""One run of `sample`: score the prompts batch by batch, and turn what is saved into files and a result."""

from __future__ import annotations

from dataclasses import replace

from rmkit.commands.sample.answers import GivenAnswers, PolicyAnswers, Raters
from rmkit.commands.sample.journal import Journal
from rmkit.commands.sample.outputs import OutputFiles, Rankings
from rmkit.console import is_main_process, progress
from rmkit.data.example import digest
from rmkit.data.inputs import source
from rmkit.evaluation.episodes import episode_result, failure_result
from rmkit.evaluation.judges.distillation import beside_judge
from rmkit.evaluation.lineage.picked_answers import remember_picks
from rmkit.evaluation.reward.criteria import describe_criteria
from rmkit.evaluation.selection import summarise
from rmkit.options.commands.policies import SampleOptions
from rmkit.options.keys import is_url
from rmkit.options.values import as_list
from rmkit.results.folder import RunFolder
from rmkit.results.lineage import Lineage, stamped
from rmkit.results.result import Result
from rmkit.rewards.environment import tools_identity
from rmkit.rewards.judges.base import Judge
from rmkit.rewards.loading import reward_identity
from rmkit.rewards.notes import judge_metrics, note_findings
from rmkit.runtime import Runtime

ANSWERS_PER_BATCH_ON_GPU = 2048
ANSWERS_PER_BATCH_ELSEWHERE = 64
UNFINISHED = "The run has not finished: it is still going, or it was killed. --resume continues it."


class SampleJob:
    """Every process scores its share of each batch. The first saves it."""

    def __init__(
        self,
        answers: GivenAnswers | PolicyAnswers,
        raters: Raters,
        lineage: Lineage,
        options: SampleOptions,
        runtime: Runtime,
        run: RunFolder,
    ) -> None:
        self._answers = answers
        self._raters = raters
        self._lineage = lineage
        self._options = options
        self._runtime = runtime
        self._run = run
        self._journal = Journal(run.path)

    def score_all(self) -> None:
        """Score the prompts that are not saved yet. If that fails, the output files hold those that are."""
        world = self._runtime.world
        total = len(self._answers.prompts)
        size = self._prompts_per_batch() * world.size
        with world.failing_together():
            if is_main_process():
                self._open_journal()
            done = world.gather(self._journal.prompts)[0]
            try:
                with progress("Prompts", total, done) as advance:
                    for start in range(done, total, size):
                        indices = range(start, min(start + size, total))
                        self._score_batch(indices)
                        advance(len(indices))
            except BaseException:
                if self._journal.prompts:
                    self._write_files()
                raise

    def finish(self) -> Result:
        """Write the output files, and say what they hold. The other processes have nothing to say."""
        if not is_main_process():
            return Result()
        written = self._write_files()
        rankings = self._rankings()
        notes = self._journal.notes
        sampled = not isinstance(self._answers, GivenAnswers)
        noted = Result(metrics=judge_metrics(notes), findings=list(note_findings(notes, sampled=sampled)))
        summary = summarise(rankings, sampled=sampled, copies_rows=self._copies_rows)
        if self._only_monitor_has_judge:
            compared = beside_judge(rankings, self._raters.reward.training_hashes(), notes)
            summary = Result.merge(summary, replace(compared, verdict=f"{summary.verdict} {compared.verdict}"))
        rows = stamped(Result(rows=rankings), self._lineage)
        return Result.merge(
            written, noted, describe_criteria(notes), episode_result(notes), failure_result(notes), summary, rows
        )

    @property
    def _only_monitor_has_judge(self) -> bool:
        return [any(isinstance(leaf, Judge) for leaf in one.leaves) for one in self._raters.each] == [False, True]

    @property
    def _copies_rows(self) -> bool:
        return isinstance(self._answers, GivenAnswers) and self._answers.has_one_per_row

    def _prompts_per_batch(self) -> int:
        answers = ANSWERS_PER_BATCH_ON_GPU if self._runtime.hardware.is_gpu else ANSWERS_PER_BATCH_ELSEWHERE
        if self._options.tooling.environment:  # an instance is free only once its batch is scored
            answers = min(answers, self._options.tooling.max_concurrent_episodes)
        return self._options.prompts_per_batch or max(answers // self._answers.answers_per_prompt, 1)

    def _open_journal(self) -> None:
        options = self._options
        rewards = [
            reward_identity(options, options.reward_model, as_list(options.rewarding.reward_weights), judge=True)
        ]
        rewards.append(reward_identity(options, options.monitor_reward))
        if options.tooling.is_used:
            rewards.append(tools_identity(options))
        rows = [digest([row.example_id, row.responses, row.tools, row.columns]) for row in self._answers.prompts]
        origin = {"policy": "", "data": digest(rows)}
        if isinstance(self._answers, PolicyAnswers):
            origin |= self._answers.policy.fingerprints()  # a key that a journal lacks is not checked
        reward = {"reward": digest([identity.fingerprint for identity in rewards])}
        if self._run.resumes:
            self._journal.check_origin(origin if options.allow_reward_change else origin | reward)
            self._journal.check_witnesses(self._raters.witnesses, options.allow_reward_change)
            if isinstance(self._answers, PolicyAnswers) and is_url(options.model):
                self._answers.check_same_model(self._journal.groups(), self._run)
        self._run.write_summary(UNFINISHED, finished=False)  # an earlier run's files are set aside here
        self._journal.open(origin | reward)

    def _score_batch(self, indices: range) -> None:
        world = self._runtime.world
        earlier_notes = self._raters.notes
        groups = world.map(self._answers.scored, indices)
        notes = world.count(self._raters.notes - earlier_notes)
        if is_main_process():
            self._journal.append(groups, notes, self._raters.witnesses)

    def _rankings(self) -> Rankings:
        return Rankings(self._answers.prompts, self._journal, self._options)

    def _write_files(self) -> Result:
        rankings = self._rankings()
        answers = self._answers
        files = OutputFiles(self._run.path, self._lineage)
        files.write_pairs(rankings)
        if not self._copies_rows:
            files.write_best_and_ranked(rankings)
        if not isinstance(answers, GivenAnswers):
            remember_picks(rankings, self._lineage)
            return Result()
        rows = source(self._options, self._options.flat()["data"], "responses")
        kept = files.write_input_rows(rankings, rows, has_one_per_row=answers.has_one_per_row)
        return Result(metrics={"kept_rows": kept})
