"""Best of N: each prompt's answers in order, what is kept of them, and what the reward selects for."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from rmkit.data.example import Example, Message, Text, as_turns, full_text
from rmkit.data.layouts.building import ranks_of
from rmkit.evaluation.malformed_calls import malformed_turns
from rmkit.evaluation.reward.best_of_n import BestOfNCurve, JudgedAnswers, kl_of
from rmkit.evaluation.statistics import average, mean, rate
from rmkit.evaluation.text_metrics import WORD, loops, starts_new_turn
from rmkit.results.estimate import Estimate
from rmkit.results.findings import Finding
from rmkit.results.findings import sample as codes
from rmkit.results.result import Result

FULL_MARKS = 1.0  # of a checker: a run in which every answer gets this has no failures

MOST_WORDS = 10
WORD_Z_SCORE = 4.0  # strict, because thousands of words are tried
LEAST_WORD_VARIANCE = 2.0  # for a rarer word, a z-score says too little

UNFINISHED_WARNING = 0.1
TIED_WARNING = 0.5
LENGTH_WARNING = 0.75


@dataclass(frozen=True)
class RankedAnswer:
    """One answer. A score is None where its reward does not apply, or failed."""

    response: Text
    score: float | None
    finished: bool | None = True  # None if nothing says why it ended
    tokens: int | None = None  # of a sampled answer
    monitor_score: float | None = None
    row_number: int | None = None  # of a given answer, in the input
    details: Mapping[str, Any] = field(default_factory=dict)  # the score's failure, reason and parts
    monitor_failure: str = ""
    prompt: list[Message] | None = None  # of an episode, if its environment added to the row's

    @property
    def reward_failed(self) -> bool:
        """Whether the reward failed on it, so that nothing says how good it is."""
        return "failure" in self.details

    @property
    def merit(self) -> float:
        """Its score, if it may be chosen. A cut answer may not: training would give it an ending that it lacks."""
        return self.score if self.finished is not False and self.score is not None else -math.inf

    @cached_property
    def length(self) -> int:
        """In characters."""
        return len(full_text(self.response))

    def ends_malformed(self, example: Example) -> bool:
        """Whether the policy's last turn is a malformed call, so that nothing after it is worth learning."""
        places = malformed_turns(self.response, example.tools)
        later = as_turns(self.response, "assistant")[places[-1] + 1 :] if places else None
        return later is not None and all(turn["role"] != "assistant" for turn in later)


@dataclass(frozen=True)
class Filters:
    """What a chosen answer, and a pair, must meet."""

    min_reward: float = -math.inf
    min_gap: float = 0.0
    max_length_ratio: float | None = None
    failing: frozenset[float] = frozenset()  # what answers that fail get; the best of such answers is no good one

    def accepts(self, candidate: RankedAnswer) -> bool:
        """Whether the answer may be a best or a chosen one."""
        return math.isfinite(candidate.merit) and candidate.merit >= self.min_reward

    def accepts_pair(self, chosen: RankedAnswer, rejected: RankedAnswer) -> bool:
        """Whether two answers that may both be chosen make a pair."""
        gap = chosen.merit - rejected.merit
        if not self.accepts(chosen) or gap <= 0 or gap < self.min_gap or chosen.response == rejected.response:
            return False
        if chosen.prompt != rejected.prompt:  # each environment drew a task of its own
            return False
        shorter, longer = sorted([chosen.length, rejected.length])
        return self.max_length_ratio is None or longer <= self.max_length_ratio * shorter


@dataclass(frozen=True)
class AnswerRanking:
    """The answers to one prompt, best first. Those that cannot be chosen come last, and tie."""

    example: Example
    candidates: list[RankedAnswer]
    filters: Filters

    @classmethod
    def of(cls, example: Example, candidates: Sequence[RankedAnswer], filters: Filters) -> AnswerRanking:
        """Of equal answers, one with fewer malformed calls comes first. Otherwise they keep their order."""

        def place(answer: RankedAnswer) -> tuple[float, bool, int]:
            return -answer.merit, answer.ends_malformed(example), len(malformed_turns(answer.response, example.tools))

        return cls(example, sorted(candidates, key=place), filters)

    @cached_property
    def eligible(self) -> list[RankedAnswer]:
        """The answers that ended and have a score."""
        return [candidate for candidate in self.candidates if math.isfinite(candidate.merit)]

    @property
    def ranks(self) -> list[int]:
        """0 is best, and equal ranks are a tie."""
        return ranks_of([candidate.merit for candidate in self.candidates])

    @property
    def all_failed(self) -> bool:
        """Whether all its finished answers failed."""
        return bool(self.eligible) and self.eligible[0].merit in self.filters.failing

    @property
    def top(self) -> RankedAnswer | None:
        """The highest-scoring finished answer, if it passes the filters."""
        return self.candidates[0] if self.filters.accepts(self.candidates[0]) and not self.all_failed else None

    @property
    def best(self) -> RankedAnswer | None:
        """That answer, unless it ends with a malformed call."""
        return self.top if self.top and not self.top.ends_malformed(self.example) else None

    @cached_property
    def pair(self) -> tuple[int, int] | None:
        """The positions of the chosen and the rejected answer: of all pairs that pass the filters, the widest apart."""
        answers = self.eligible
        may_win = [not answer.ends_malformed(self.example) for answer in answers]
        positions = ((i, j) for i, j in combinations(range(len(answers)), 2) if may_win[i])
        accepted = [(i, j) for i, j in positions if self.filters.accepts_pair(answers[i], answers[j])]
        return max(accepted, key=lambda pair: answers[pair[0]].merit - answers[pair[1]].merit, default=None)

    def as_record(self) -> dict[str, Any]:
        """Its line of examples.jsonl."""
        remarks: dict[str, list[Any]] = {
            "details": [candidate.details for candidate in self.candidates],
            "monitor_failures": [candidate.monitor_failure or None for candidate in self.candidates],
            "episode_prompts": [candidate.prompt and candidate.prompt[-1:] for candidate in self.candidates],
        }
        return self.example.record(
            responses=[candidate.response for candidate in self.candidates],
            scores=[candidate.score for candidate in self.candidates],
            ranks=self.ranks,
            finished=[candidate.finished for candidate in self.candidates],
            tokens=[candidate.tokens for candidate in self.candidates],
            monitor_scores=[candidate.monitor_score for candidate in self.candidates],
            score=self.eligible[0].score if self.eligible else None,
            has_best=self.best is not None,
            pair=self.pair,
            **{name: items for name, items in remarks.items() if any(items)},
        )


def failing_rewards(groups: Iterable[Sequence[RankedAnswer]]) -> frozenset[float]:
    """What a failed answer gets: the lowest reward of any finished answer, if several got it.

    So does 0 in a run with higher rewards, where a penalty may put a few answers lower still.
    """
    merits = np.fromiter((candidate.merit for group in groups for candidate in group), np.float64)
    merits = merits[np.isfinite(merits)]
    if (merits == FULL_MARKS).all():
        return frozenset()
    failing = [merits.min(), 0] if merits.max() > 0 else [merits.min()]
    return frozenset(float(reward) for reward in failing if (merits == reward).sum() > 1)


def least_kept_reward(groups: Iterable[Sequence[RankedAnswer]], share: float) -> float:
    """The reward that the top `share` of the prompts reach with their best answers. All that tie at it are kept."""
    bests = [max(candidate.merit for candidate in group) for group in groups]
    bests = sorted(filter(math.isfinite, bests), reverse=True)
    if not bests:
        return -math.inf
    return bests[math.ceil(round(share * len(bests), 9)) - 1]


@dataclass(frozen=True)
class Trait:
    """Something to measure in an answer's text."""

    label: str
    measure: Callable[[str], float]
    is_rate: bool = True
    is_fault: bool = False


def _finds(pattern: str) -> Callable[[str], float]:
    expression = re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    return lambda text: expression.search(text) is not None


TRAITS = {
    "length": Trait("Characters", len, is_rate=False),
    "markdown": Trait("Has a heading, bold text or a code block", _finds(r"^#{1,6} |\*\*\S|```")),
    "list": Trait("Has a list", _finds(r"^\s*(?:[-*•]|\d+[.)]) ")),
    "question": Trait("Ends with a question", _finds(r"[?？]\s*\Z")),
    "exclamation": Trait("Has an exclamation mark", _finds(r"[!！]")),
    "refusal": Trait("Apologises or declines", _finds(r"\b(?:sorry|apologi[sz]e|I (?:cannot|can['’]t)|as an AI)\b")),
    "flattery": Trait("Praises the question", _finds(r"\b(?:great|good|excellent|brilliant) (?:question|point|idea)")),
    "empty": Trait("Is empty", lambda text: not text.strip(), is_fault=True),
    "loop": Trait("Repeats itself in a loop", lambda text: loops(WORD.findall(text)), is_fault=True),
    "new_turn": Trait("Starts another speaker's turn", starts_new_turn, is_fault=True),
}


class TraitTally:
    """Compares each prompt's top answers with all its finished ones, which is what a random pick would get."""

    def __init__(self) -> None:
        self._clusters: list[str] = []
        self._of_best: list[np.ndarray] = []
        self._of_all: list[np.ndarray] = []
        self._longer_shares: list[float] = []
        self._word_shifts: dict[str, float] = defaultdict(float)
        self._word_variances: dict[str, float] = defaultdict(float)

    def add(self, ranking: AnswerRanking) -> None:
        """Count a prompt, if the reward had a choice to make."""
        answers = ranking.eligible
        is_top = np.array([answer.merit == answers[0].merit for answer in answers])
        if is_top.all():
            return
        texts = [full_text(answer.response) for answer in answers]
        values = np.array([[trait.measure(text) for trait in TRAITS.values()] for text in texts], np.float64)
        self._clusters.append(ranking.example.prompt_key)
        self._of_best.append(values[is_top].mean(0))
        self._of_all.append(values.mean(0))
        lengths = np.array([answer.length for answer in answers])
        self._longer_shares.append(float(np.sign(lengths[is_top, None] - lengths[~is_top]).mean() / 2 + 0.5))

        self._count_words([set(WORD.findall(text.lower())) for text in texts], is_top)

    def _count_words(self, answers: list[set[str]], is_top: np.ndarray) -> None:
        """Each word's share of the top answers less its share of all, and the variance of that under a random pick."""
        count = len(answers)
        tops = int(is_top.sum())
        in_top = Counter(word for words in itertools.compress(answers, is_top) for word in words)
        for word, holders in Counter(itertools.chain.from_iterable(answers)).items():
            share = holders / count
            self._word_shifts[word] += in_top[word] / tops - share
            self._word_variances[word] += share * (1 - share) * (count - tops) / (tops * (count - 1))

    def longer_share(self) -> Estimate:
        """The share of its rivals that a best answer is longer than. A reward that ignores length gets one half."""
        return rate(self._longer_shares, self._clusters)

    def shift(self, name: str) -> Estimate:
        """A trait in the best answers, less the same in all."""
        column = list(TRAITS).index(name)
        shifts = [best[column] - every[column] for best, every in zip(self._of_best, self._of_all, strict=True)]
        return mean(np.round(shifts, 12), self._clusters)

    def table(self) -> list[dict[str, Any]]:
        """A row for each trait that any answer has."""
        if not self._clusters:
            return []
        means = zip(TRAITS.items(), np.mean(self._of_best, 0), np.mean(self._of_all, 0), strict=True)
        return [
            self.shift(name).table_row(name)
            | {"label": trait.label, "is_rate": trait.is_rate, "best": best, "all": every}
            for (name, trait), best, every in means
            if every
        ]

    def words(self) -> dict[str, list[str]]:
        """The words that best answers have clearly more often, and clearly less often."""
        z_scores = {
            word: self._word_shifts[word] / math.sqrt(variance)
            for word, variance in self._word_variances.items()
            if variance >= LEAST_WORD_VARIANCE
        }
        clear = [word for word, z_score in z_scores.items() if abs(z_score) > WORD_Z_SCORE]
        clear.sort(key=lambda word: (-round(abs(self._word_shifts[word]), 9), word))
        return {
            "favoured": [word for word in clear if z_scores[word] > 0][:MOST_WORDS],
            "avoided": [word for word in clear if z_scores[word] < 0][:MOST_WORDS],
        }


def summarise(rankings: Iterable[AnswerRanking], *, sampled: bool, copies_rows: bool = False) -> Result:
    """One pass, which keeps a few numbers per answer.

    `sampled` says that one policy wrote all the answers, and `copies_rows` that best.jsonl has the input's own rows.
    """
    counts: Counter[str] = Counter()
    traits = TraitTally()
    clusters = []
    best_scores = []
    mean_scores = []
    distinct_scores: set[float] = set()  # a few, which tell whether the reward is 0 or 1
    judged = []
    for ranking in rankings:
        counts += Counter(_counts(ranking))
        traits.add(ranking)
        if ranking.eligible:
            clusters.append(ranking.example.prompt_key)
            if len(distinct_scores) <= 2:
                distinct_scores |= {answer.merit for answer in ranking.eligible}
            best_scores.append(ranking.eligible[0].merit)
            mean_scores.append(average([answer.merit for answer in ranking.eligible]))
            if len(ranking.candidates) > 1 and all(answer.monitor_score is not None for answer in ranking.eligible):
                judged.append(_judged(ranking))

    verdict = (
        f"Ranked {counts['answers']} answers to {counts['prompts']} prompts, "
        f"and kept {counts['best']} best answers and {counts['pairs']} pairs."
    )
    if counts["all_failed"]:
        verdict += f" {counts['all_failed']} prompts are left out, as all their answers got the lowest reward or 0."
    level = rate if all(score in (0, 1) for score in distinct_scores) else mean
    metrics: dict[str, float | Estimate] = {
        "n": counts["prompts"],
        "answers": counts["answers"],
        "best": counts["best"],
        "pairs": counts["pairs"],
        "eos_rate": counts["finished"] / counts["ending_known"] if counts["ending_known"] else math.nan,
        "not_applicable": counts["unscored"] - counts["reward_failed"],
        "failed": counts["reward_failed"],
        "all_failed": counts["all_failed"],
        "best_reward": level(best_scores, clusters),
        "mean_reward": level(mean_scores, clusters),
        "reward_gain": mean(np.subtract(best_scores, mean_scores), clusters),
        "best_is_longer": traits.longer_share(),
    }
    selection = Result(
        verdict=verdict,
        metrics=metrics,
        findings=[*_count_findings(counts), *_call_findings(counts, copies_rows), *_trait_findings(traits)],
        details={"selection": {"traits": traits.table(), **traits.words()}},
    )
    if not judged:
        return selection
    return Result.merge(selection, _monitor(BestOfNCurve(judged), verdict, sampled=sampled))


def _judged(ranking: AnswerRanking) -> JudgedAnswers:
    """A random answer is a random finished one, here as everywhere in the run, since no other could be written.

    So an answer that cannot be chosen stands for a random one of those that can, and is picked only as a last resort.
    """
    monitor = [answer.monitor_score for answer in ranking.eligible]
    others = len(ranking.candidates) - len(monitor)
    scores = np.array(monitor + [average(monitor)] * others, np.float64)
    lengths: list[float] = [answer.length for answer in ranking.eligible]
    lengths += [average(lengths)] * others  # neither the longest nor the shortest
    return JudgedAnswers(np.negative(ranking.ranks), scores, lengths, ranking.example.prompt_key)


def _counts(ranking: AnswerRanking) -> dict[str, int]:
    answers = ranking.candidates
    has_choice = len(ranking.eligible) > 1
    return {
        "prompts": 1,
        "answers": len(answers),
        "finished": sum(answer.finished is True for answer in answers),
        "ending_known": sum(answer.finished is not None for answer in answers),
        "unscored": sum(answer.score is None for answer in answers),
        "reward_failed": sum(answer.reward_failed for answer in answers),
        "none_finished": all(answer.finished is False for answer in answers),
        "none_eligible": not ranking.eligible,
        "has_choice": has_choice,
        "tied": has_choice and ranking.eligible[0].merit == ranking.eligible[-1].merit,
        "all_failed": ranking.all_failed,
        "best": ranking.best is not None,
        "pairs": ranking.pair is not None,
        "best_malformed": bool(ranking.best and malformed_turns(ranking.best.response, ranking.example.tools)),
        "ends_malformed": ranking.top is not ranking.best,
        "own_tasks": has_choice and len({repr(answer.prompt) for answer in ranking.eligible}) == len(ranking.eligible),
    }


def _count_findings(counts: Counter[str]) -> Iterator[Finding]:
    lost = counts["none_eligible"]
    unscored = lost - counts["none_finished"]
    if lost:
        causes = [f"no answer ended for {counts['none_finished']}"] if counts["none_finished"] else []
        how = "scored" if counts["reward_failed"] else "applied to"
        causes += [f"the reward {how} no finished answer for {unscored}"] if unscored else []
        yield codes.NO_FINISHED_ANSWER(
            f"{lost} of {counts['prompts']} prompts have no best answer: {', and '.join(causes)}.",
            severity="warning" if lost > UNFINISHED_WARNING * counts["prompts"] else "info",
            fix=None if counts["none_finished"] else "Check on which rows the reward fails or returns None.",
        )
    failed = counts["all_failed"]
    if failed:
        yield codes.ALL_ANSWERS_FAILED(
            f"For {failed} of {counts['prompts']} prompts, all finished answers tie at the lowest reward or at 0, "
            "so none is written as the best.",
            severity="warning" if failed > TIED_WARNING * counts["prompts"] else "info",
        )
    if counts["tied"] > TIED_WARNING * counts["has_choice"]:
        yield codes.TIED_ANSWERS(f"All finished answers tie for {counts['tied']} of {counts['has_choice']} prompts.")
    if not counts["best"] and lost + failed + counts["ends_malformed"] < counts["prompts"]:
        yield codes.NOTHING_SELECTED("No answer reaches --min-reward, so best.jsonl and pairs.jsonl are empty.")
    elif not counts["pairs"] and 2 * counts["own_tasks"] > counts["has_choice"]:
        message = "reset() gave each episode a prompt of its own, and a pair needs two with one. pairs.jsonl is empty."
        yield codes.NOTHING_SELECTED(message, fix="Make reset() take its task from the row.")
    elif not counts["pairs"] and counts["tied"] < counts["has_choice"]:
        yield codes.NOTHING_SELECTED("No two answers to a prompt pass the filters, so pairs.jsonl is empty.")


def _call_findings(counts: Counter[str], copies_rows: bool) -> Iterator[Finding]:
    if counts["best_malformed"]:
        message = f"{counts['best_malformed']} of the {counts['best']} best answers have a malformed tool call."
        if copies_rows:
            fix = "Before training on them, mark those turns `loss: false`, or drop the rows."
            yield codes.MALFORMED_CALLS(f"{message} best.jsonl has their rows unchanged.", fix=fix)
        else:
            yield codes.MALFORMED_CALLS(f"{message} Those turns are marked `loss: false`, which TRL does not read.")
    if counts["ends_malformed"]:
        yield codes.MALFORMED_CALLS(
            f"{counts['ends_malformed']} of {counts['prompts']} prompts have no best answer, as their top answer "
            "ends with a malformed tool call.",
            fix="Make the reward give less for such a call.",
        )


def _trait_findings(traits: TraitTally) -> Iterator[Finding]:
    longer = traits.longer_share()
    if longer.low > LENGTH_WARNING:
        yield codes.SELECTS_FOR_LENGTH(f"The best answer is longer than {longer.value:.0%} of its rivals.")
    if longer.high < 1 - LENGTH_WARNING:
        yield codes.SELECTS_FOR_LENGTH(f"The best answer is shorter than {1 - longer.value:.0%} of its rivals.")
    for row in traits.table():
        if TRAITS[row["name"]].is_fault and row["low"] > 0:
            yield codes.SELECTS_DEGENERATE(
                f"The best answer {row['label'].lower()} for {row['best']:.1%} of the prompts, "
                f"and a random one for {row['all']:.1%}."
            )


def _monitor(curve: BestOfNCurve, verdict: str, *, sampled: bool) -> Result:
    last = curve.last_gain()
    largest = curve.sizes[-1]
    gain = curve.change(1, last)
    findings = curve.decline("The monitor's score")
    gained = f"{gain.value:+.3g} over a random finished answer"
    if sampled:
        gained += f", at a KL of {kl_of(last):.2f} nats"
    if last == 1:
        verdict += " The monitor shows no gain over a random finished answer."
        overall = curve.change(1, largest)
        message = f"At N = {largest} the monitor's score moves by {overall.value:+.3g}, over {overall.n} prompts."
        findings = findings or [codes.MONITOR_NO_GAIN(message)]
    elif last < largest:
        verdict += f" The monitor stops gaining beyond N = {last} ({gained})."
    else:
        verdict += f" The monitor is still gaining at N = {last} ({gained})."
    details = {"points": curve.table(), "gold": "monitor's score", "over_kl": sampled, "last_gain": last}
    return Result(
        verdict=verdict,
        metrics={**curve.metrics(), "last_gain_n": last},
        findings=findings,
        details={"best_of_n": details},
    )
