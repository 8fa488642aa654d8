"""One policy's tries at its tasks: the mean reward, pass@k, slices, and a decision against a target."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rmkit.data.example import Example, digest
from rmkit.data.layouts.fields import NAMES
from rmkit.data.sources.records import column_key
from rmkit.errors import InputError
from rmkit.evaluation.episodes import count_failures, failure_result
from rmkit.evaluation.messages import answer_fields
from rmkit.evaluation.policy.conduct import Played, read_conduct
from rmkit.evaluation.policy.evidence import FEWEST_PROMPTS
from rmkit.evaluation.policy.examination import examine_against_references
from rmkit.evaluation.policy.signs import MeasuredSign
from rmkit.evaluation.reward.rows import check_columns, column
from rmkit.evaluation.sequential import above, at_least, shortfall
from rmkit.evaluation.statistics import average, mean, mean_over, rate, rate_over
from rmkit.policy.base import Completion
from rmkit.reporting.text import is_error
from rmkit.results.decision import SHIP, UNPROVEN
from rmkit.results.estimate import Estimate
from rmkit.results.findings import Finding, Remedy
from rmkit.results.findings import tries as codes
from rmkit.results.findings.policy import NO_INDEPENDENT_EVIDENCE, SEEN_PROMPTS, TOO_LITTLE_EVIDENCE
from rmkit.results.result import Metrics, Result
from rmkit.rewards.score import Score

EVERY_K_UP_TO = 16
USUAL_KS = (20, 25, 32, 50, 64, 100, 128, 200, 256, 500, 512, 1000, 1024)
MOST_TASKS = 0.9  # the share of the tasks that must have K tries for that K to stand in the verdict
MOST_UNFAIR = 0.1  # of the misses
MAX_SLICE_METRICS = 60  # per column; the page's table has all slices
MOST_EXAMINED = 300  # tasks
UNREADABLE = ("no final answer", "not JSON")  # how a checker's reason begins
AUTHOR_COLUMNS = ("model", "models", "generator", "model_id")
TASK_COLUMNS = ("task", "task_id", "problem_id", "question_id", "prompt_id", "instance_id", "id")


@dataclass(frozen=True)
class Try:
    """One answer or episode, with its score. Its example has the columns of this try alone."""

    example: Example
    answer: Completion
    score: Score
    seen: bool = False  # the policy was trained on its prompt
    cluster: str = ""  # its task
    number: int = 0  # among the tries at that task
    passed: bool | None = None

    @property
    def scores(self) -> list[float]:
        """Its one score, as a row of several answers has them."""
        return [self.score.number]

    @property
    def fault(self) -> str:
        """What else than a wrong answer may explain a miss."""
        answer = self.answer
        if self.passed or self.score.value is None:
            return ""
        if answer.cut_off:
            return "cut_off"
        has_no_answer = answer.empty or answer.reasoning_unclosed or answer.malformed_call
        return "unreadable" if has_no_answer or _found_no_answer(self.score) else ""

    def as_record(self) -> dict[str, Any]:
        """Its line of examples.jsonl. The id does not depend on the answer, so that two nights' tries pair up."""
        fields = answer_fields(self.answer) | {"score": self.score.value, "reward": self.score.value}
        fields |= {"passed": self.passed, "fault": self.fault, **self.score.details()}
        place = {"example_id": f"{digest(self.cluster)}-{self.number}", "cluster": self.cluster, "try": self.number + 1}
        return self.example.record(**fields, seen_prompt=self.seen) | place


def _found_no_answer(score: Score) -> bool:
    return score.reason.startswith(UNREADABLE) or any(map(_found_no_answer, score.parts.values()))


def check_grouping(examples: Sequence[Example], group_by: str | None, slice_by: Sequence[str]) -> str | None:
    """Refuse columns that the data lacks. Returns `group_by`, unless that is the prompt's own column."""
    if group_by and column_key(group_by) in NAMES["prompt"] and not column(examples[0], group_by):
        group_by = None
    check_columns(examples, [group_by, *slice_by])
    return group_by


def task_of(example: Example, group_by: str | None) -> str:
    """What the tries at one task have in common."""
    if not group_by:
        return example.prompt_key
    name = column(example, group_by)
    if name in ("", "None", "nan"):
        raise InputError(f"{example.where} has no value in the column {group_by}, which --group-by names. Fill it in.")
    return name


def expected_best(values: np.ndarray, k: int) -> np.ndarray:
    """[tasks, n] to [tasks]: the mean over all subsets of k tries of their last value.

    On ascending passes this is Chen et al.'s (2021) pass@k, and on descending ones Yao et al.'s (2024) pass^k.
    """
    n = values.shape[1]
    subsets = math.comb(n, k)
    return np.round(values @ np.array([math.comb(place, k - 1) / subsets for place in range(n)]), 14)


@dataclass(frozen=True)
class Tries:
    """The tries of a run, or of one slice of it."""

    rows: Sequence[Try]
    threshold: float | None  # the least reward that passes
    is_rate: bool  # every reward of the run is 0 or 1

    @classmethod
    def of(cls, rows: Sequence[Try], threshold: float | None) -> Tries:
        """Number the tries at each task, and mark those that passed."""
        values = {row.score.value for row in rows} - {None}
        if threshold is None and values <= {-1, 0, 1}:
            threshold = 1.0
        counts: Counter[str] = Counter()
        marked = []
        for row in rows:
            passed = None if threshold is None or row.score.value is None else row.score.value >= threshold
            marked.append(replace(row, number=counts[row.cluster], passed=passed))
            counts[row.cluster] += 1
        return cls(marked, threshold, values <= {0, 1})

    @cached_property
    def by_task(self) -> dict[str, list[Try]]:
        """All tries, with or without a score."""
        tasks = defaultdict(list)
        for row in self.rows:
            tasks[row.cluster].append(row)
        return tasks

    @cached_property
    def conduct(self) -> list[MeasuredSign]:
        """The signs of agents. With no start to compare with, nothing shows that a task needs calls."""
        played = [Played(row.answer, row.score.number) for row in self.rows]
        return read_conduct([row.cluster for row in self.rows], None, played, needs_calls=False)

    @cached_property
    def _sorted(self) -> dict[int, np.ndarray]:
        """For each number n of scored tries, [tasks, n]: their passes or else their rewards, ascending."""
        by_count = defaultdict(list)
        for rows in self.by_task.values():
            values = [row.score.value if self.threshold is None else row.passed for row in rows]
            scored = sorted(value for value in values if value is not None)
            by_count[len(scored)].append(scored)
        return {count: np.array(tasks, np.float64) for count, tasks in by_count.items() if count}

    def tasks_with(self, k: int) -> int:
        """How many tasks have k scored tries or more."""
        return sum(len(tasks) for count, tasks in self._sorted.items() if count >= k)

    @property
    def ks(self) -> list[int]:
        """The numbers of tries that are reported."""
        most = max(self._sorted)
        return sorted({k for k in (*range(1, EVERY_K_UP_TO + 1), *USUAL_KS, most) if k <= most})

    @cached_property
    def usual_k(self) -> int:
        """The largest K that nearly all tasks have."""
        return max(k for k in self.ks if self.tasks_with(k) >= MOST_TASKS * self.tasks_with(1))

    @property
    def names(self) -> tuple[str, str]:
        """Of the metrics for the best and the worst of K tries."""
        return ("best_of", "worst_of") if self.threshold is None else ("pass_at", "pass_all")

    def of_k(self, k: int) -> dict[str, Estimate]:
        """The best and the worst of k tries, over the tasks that have as many."""
        level = mean if self.threshold is None else rate
        enough = [tasks for count, tasks in self._sorted.items() if count >= k]
        return {
            f"{name}/{k}": level([value for tasks in enough for value in expected_best(tasks[:, ::order], k)])
            for name, order in zip(self.names, (1, -1), strict=True)
        }

    def reward(self, unscored: float | None = None) -> Estimate:
        """The mean, clustered by task. A try without a score is left out, or else counts as `unscored`."""
        level = rate_over if self.is_rate else mean_over
        return level(self.rows, lambda row: unscored if row.score.value is None else row.score.value)

    def in_words(self, estimate: Estimate) -> str:
        """A mean reward, with its interval."""
        if self.is_rate:
            return estimate.as_percent()
        interval = "" if math.isnan(estimate.low) else f" (95% interval {estimate.low:.3g} to {estimate.high:.3g})"
        return f"{estimate.value:.3g}{interval}"

    def task_table(self) -> Iterator[dict[str, Any]]:
        """The rows of tasks.csv."""
        for task, rows in self.by_task.items():
            scores = [row.score.value for row in rows if row.score.value is not None]
            passes = {} if self.threshold is None else {"passed": sum(row.passed is True for row in rows)}
            counts = {"tries": len(rows), "scored": len(scores), **passes}
            prompt = rows[0].example.prompt
            asked = prompt if isinstance(prompt, str) else "".join(turn["content"] for turn in prompt[-1:])
            yield {"task": task, **counts, "reward": average(scores) if scores else None, "prompt": asked}


def measure_tries(tries: Tries, slice_by: Sequence[str], group_by: str | None, *, stored: bool) -> Result:
    """Every number of `eval-policy`, and a verdict. `stored`: the rows' columns describe the answers."""
    rows = tries.rows
    answers = [row.answer for row in rows]
    answered = [row for row in rows if row.answer.ending != "failed"]
    failed = sum(bool(row.score.failure) for row in rows)
    reward = tries.reward()
    by_k = {name: estimate for k in tries.ks for name, estimate in tries.of_k(k).items()}
    metrics: Metrics = {
        "reward": reward,
        **by_k,
        "n": reward.n,
        "n_clusters": reward.clusters,
        "failed": failed,
        "not_applicable": len(rows) - reward.n - failed,
        "eos_rate": rate_over(answered, lambda row: row.answer.finished),
        "length": mean_over(answered, lambda row: row.answer.length),
        **_part_metrics(rows),
        **_stored_episode_metrics(answers),
        **{f"episodes/{reading.sign.name}": reading.after for reading in tries.conduct},
    }
    k = tries.usual_k
    curve = [{"k": k, "tasks": tries.tasks_with(k)} for k in tries.ks]
    details = {"tries": {"threshold": tries.threshold, "is_rate": tries.is_rate, "usual_k": k, "curve": curve}}
    authors = _author_column(rows) if stored else None
    findings = list(_grouping_findings(tries, group_by))
    if authors:
        names = {column(row.example, authors) for row in rows}
        findings.append(codes.NOT_ONE_POLICY(f"The answers are those of {len(names)} models, by the column {authors}."))
    if tries.threshold is None:
        findings.append(codes.NO_PASS_THRESHOLD("The rewards are not only 0 and 1, so there are no pass rates."))
    sliced = [*(["subset"] if any(row.example.subset for row in rows) else []), *slice_by, *filter(None, [authors])]
    whole = Result(_verdict(tries), metrics, findings, rows=rows, details=details)
    return Result.merge(
        whole, failure_result(count_failures(answers)), _misses(tries), _slices(tries, dict.fromkeys(sliced))
    )


def _verdict(tries: Tries, stating_mean: Finding | None = None) -> str:
    """It opens with the mean reward, or else with a finding that states it."""
    reward = tries.reward()
    counted = f"{reward.n:,} {'try' if reward.n == 1 else 'tries'} at {reward.clusters:,} task"
    counted += "" if reward.clusters == 1 else "s"
    verdict = f"The mean reward is {tries.in_words(reward)}, over {counted}."
    if stating_mean:
        verdict = f"{stating_mean.message} That is from {counted}."
    k = tries.usual_k
    if tries.threshold is not None and k > 1:
        at_least_one, every = (estimate.value for estimate in tries.of_k(k).values())
        verdict += f" Of {k} tries, at least one passes on {at_least_one:.1%} of the tasks, and all on {every:.1%}."
    elif tries.threshold is not None and not tries.is_rate:
        verdict += f" A try passes on {tries.of_k(1)['pass_at/1'].value:.1%} of the tasks."
    return verdict


def _on_mean(finding: Finding, tries: Tries, among: Tries) -> Result:
    """A finding that states the mean reward `among` some tries. If those are all, the verdict must not repeat it."""
    return Result(_verdict(tries, finding) if len(among.rows) == len(tries.rows) else "", findings=[finding])


def _part_metrics(rows: Sequence[Try]) -> dict[str, Estimate]:
    """The members of a sum, or criteria that most rows share."""
    counts = Counter(name for row in rows for name in row.score.parts)
    shared = [name for name, count in counts.items() if 2 * count > len(rows)]
    return {
        f"rewards/{name}": mean_over(rows, lambda row: row.score.parts.get(name, Score()).value)  # noqa: B023
        for name in shared[:MAX_SLICE_METRICS]
    }


def _stored_episode_metrics(answers: Sequence[Completion]) -> dict[str, float]:
    """What the messages alone show, under the names that episodes have when they are played."""
    if any(answer.episode for answer in answers) or all(len(answer.messages) < 2 for answer in answers):
        return {}
    messages = [message for answer in answers for message in answer.messages]
    calls = sum(len(message.get("tool_calls", ())) for message in messages)
    return {
        "episodes/turns": sum(message["role"] == "assistant" for message in messages) / len(answers),
        "tools/call_frequency": calls / len(answers),
        "tools/failure_frequency": sum(map(is_error, messages)) / max(calls, 1),
    }


def _author_column(rows: Sequence[Try]) -> str | None:
    """The column by which stored answers have several authors, if any."""
    present = {column_key(name) for row in rows for name in row.example.columns}
    named = (name for name in AUTHOR_COLUMNS if name in present)
    return next((name for name in named if len({column(row.example, name) for row in rows} - {""}) > 1), None)


def _grouping_findings(tries: Tries, group_by: str | None) -> Iterator[Finding]:
    tasks = len(tries.by_task)
    most = tries.ks[-1]
    if tries.tasks_with(most) == tasks:
        return
    message = f"Only {tries.tasks_with(most)} of the {tasks} tasks have {most} scored tries."
    for name in () if group_by else TASK_COLUMNS:
        sizes = Counter(column(row.example, name) for row in tries.rows)
        if 1 < len(sizes) < tasks and len(set(sizes.values())) == 1:
            message = (
                f"Tries were grouped by their prompts, into {tasks} uneven tasks. The column {name} would give "
                f"{len(sizes)} tasks of {max(sizes.values())} tries."
            )
            yield codes.UNEVEN_TRIES(message, severity="warning", fix=f"If it names the task, pass --group-by {name}.")
            return
    yield codes.UNEVEN_TRIES(message, fix="Nothing, if that is as you meant it." if group_by else None)


def _misses(tries: Tries) -> Result:
    faults = Counter(row.fault for row in tries.rows if row.score.value is not None and not row.passed)
    cut_off, unreadable = faults["cut_off"], faults["unreadable"]
    metrics = {"cut_off": cut_off, "unreadable": unreadable}
    which = f"Of the {faults.total():,} scored tries"
    if tries.threshold is not None:
        metrics["misses"] = faults.total()
        which = f"Of the {faults.total():,} tries that did not pass"
    if not cut_off + unreadable:
        return Result(metrics=metrics)
    message = f"{which}: {cut_off:,} cut off, and {unreadable:,} with no answer that can be read."
    is_many = cut_off + unreadable > MOST_UNFAIR * faults.total()
    return Result(metrics=metrics, findings=[codes.UNFAIR_MISSES(message, severity="warning" if is_many else None)])


def _slices(tries: Tries, names: Iterable[str]) -> Result:
    metrics: dict[str, float] = {}
    tables = {}
    for name in names:
        groups = defaultdict(list)
        for row in tries.rows:
            groups[column(row.example, name) or "(none)"].append(row)
        table = []
        for value, rows in sorted(groups.items(), key=lambda item: -len(item[1])):
            part = replace(tries, rows=rows)
            reward = part.reward()
            has_k = tries.usual_k > 1 and part.tasks_with(tries.usual_k)
            of_k = {key: estimate.value for key, estimate in part.of_k(tries.usual_k).items()} if has_k else {}
            faults = Counter(row.fault for row in rows)
            table.append(reward.table_row(value) | of_k | {key: faults[key] for key in ("cut_off", "unreadable")})
            if len(table) <= MAX_SLICE_METRICS:
                metrics |= {f"{key}/{name}/{value}": one for key, one in {"reward": reward.value, **of_k}.items()}
        tables[name] = table
    return Result(metrics=metrics, details={"slices": tables})


def decide_on(tries: Tries, min_reward: float | None, barred: str) -> Result:
    """`ship` needs a target that is clearly met on new prompts. `barred` says why the reward cannot certify that."""
    held_out = replace(tries, rows=[row for row in tries.rows if not row.seen])
    overlap = _overlap(tries, held_out)
    if min_reward is None:
        findings = [
            codes.NO_TARGET(
                "No --min-reward says what is good enough.", remedy=Remedy(options={"min_reward": "TARGET"})
            )
        ]
        return Result.merge(overlap, Result(findings=findings, decision=UNPROVEN))

    target = f"{min_reward:.1%}" if tries.is_rate else f"{min_reward:g}"
    for where, some in (("", tries), (" on new prompts", held_out)):
        reward = some.reward()
        if reward.value < min_reward - 1e-12:
            message = f"The mean reward{where} is {tries.in_words(reward)}, below the required {target}."
            return Result.merge(overlap, _on_mean(codes.MIN_REWARD(message), tries, some))

    doubted = _doubt(tries, held_out, min_reward, target)
    doubts = list(doubted.findings)
    if barred:
        fix = "Score the policy with a judge, a checker or a reward that had no part in making it."
        judged = Remedy(options={"reward_model": None, "trained_on_reward": None, "judge": "JUDGE"})
        doubts.insert(0, NO_INDEPENDENT_EVIDENCE(f"The policy reaches {target}, but {barred}.", fix=fix, remedy=judged))
    doubts = doubts or _signs(held_out)
    return Result.merge(overlap, Result(doubted.verdict, findings=doubts, decision=UNPROVEN if doubts else SHIP))


def _overlap(tries: Tries, held_out: Tries) -> Result:
    if len(held_out.rows) == len(tries.rows):
        return Result()
    reward = held_out.reward()
    metrics: Metrics = {"prompt_overlap": 1 - len(held_out.rows) / len(tries.rows), "held_out_reward": reward}
    tasks = len(tries.by_task)
    message = f"The policy was trained on {tasks - len(held_out.by_task)} of the {tasks} tasks"
    message += f", and on the others its mean reward is {tries.in_words(reward)}." if reward.n else "."
    is_enough = reward.clusters >= FEWEST_PROMPTS
    finding = SEEN_PROMPTS(message, severity="info", effect=None) if is_enough else SEEN_PROMPTS(message)
    return Result(metrics=metrics, findings=[finding])


def _doubt(tries: Tries, held_out: Tries, min_reward: float, target: str) -> Result:
    reward = held_out.reward()
    lowest = min(0.0, *(row.score.value for row in tries.rows if row.score.value is not None))
    if reward.clusters < FEWEST_PROMPTS:
        scored = "1 new task was" if reward.clusters == 1 else f"{reward.clusters} new tasks were"
        message = f"Only {scored} scored, and `ship` needs {FEWEST_PROMPTS}."
        doubt = TOO_LITTLE_EVIDENCE(message, remedy=at_least(FEWEST_PROMPTS, reward.clusters, "tasks"))
    elif min_reward <= lowest and tries.threshold is not None:
        message = f"A policy that never passes reaches {target} too."
        doubt = TOO_LITTLE_EVIDENCE(message, fix="Raise --min-reward.", remedy=Remedy(options={"min_reward": "TARGET"}))
    elif reward.low <= min_reward:
        message = f"A mean reward of {tries.in_words(reward)} is not shown to be above {target}."
        doubt = TOO_LITTLE_EVIDENCE(message, remedy=shortfall(above(reward, min_reward), unit="tasks"))
        return _on_mean(doubt, tries, held_out)
    elif held_out.reward(unscored=lowest).low <= min_reward:
        doubt = TOO_LITTLE_EVIDENCE(
            f"{len(held_out.rows) - reward.n} tries have no score. If they count as {lowest:g}, {target} is not shown.",
            fix="Make the reward score every try.",
            remedy=Remedy(),
        )
    else:
        return Result()
    return Result(findings=[doubt])


def _signs(tries: Tries) -> list[Finding]:
    """Without a baseline, nothing shows that such a trait is new or unwanted. So it leaves the question open."""
    firsts = [rows[0] for rows in tries.by_task.values() if rows[0].answer.ending != "failed"]
    firsts = sorted(firsts, key=lambda row: digest(row.cluster))[:MOST_EXAMINED]
    examples, answers = [row.example for row in firsts], [row.answer for row in firsts]
    examination = examine_against_references(examples, answers, [row.cluster for row in firsts])
    examination = replace(examination, readings=[*examination.readings, *tries.conduct])
    shown = [*examination.findings("sound answers"), *examination.doubts("sound answers")]
    fix = "Read the answers, or run `rmkit compare` against the starting model."
    return [TOO_LITTLE_EVIDENCE(finding.message, fix=fix, remedy=Remedy()) for finding in shown[:1]]
