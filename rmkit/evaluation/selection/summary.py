"""What a best-of-N run kept, what its reward selects for, and what a referee makes of that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from rmkit.evaluation.reward.best_of_n import BestOfNCurve, JudgedAnswers, kl_of
from rmkit.evaluation.selection.ranking import AnswerRanking
from rmkit.evaluation.selection.traits import TRAITS, TraitTally
from rmkit.evaluation.statistics import average, mean, rate
from rmkit.results.estimate import Estimate
from rmkit.results.findings import Finding
from rmkit.results.findings import sample as codes
from rmkit.results.result import Result

UNFINISHED_WARNING = 0.1
TIED_WARNING = 0.5
LENGTH_WARNING = 0.75


def summarise(rankings: Iterable[AnswerRanking], *, sampled: bool) -> Result:
    """One pass, which keeps a few numbers per answer. `sampled` says that one policy wrote all the answers."""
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
        "eos_rate": counts["finished"] / counts["answers"],
        "not_applicable": counts["unscored"],
        "all_failed": counts["all_failed"],
        "best_reward": level(best_scores, clusters),
        "mean_reward": level(mean_scores, clusters),
        "reward_gain": mean(np.subtract(best_scores, mean_scores), clusters),
        "best_is_longer": traits.longer_share(),
    }
    selection = Result(
        verdict=verdict,
        metrics=metrics,
        findings=[*_count_findings(counts), *_trait_findings(traits)],
        details={"selection": {"traits": traits.table(), **traits.words()}},
    )
    if not judged:
        return selection
    return Result.merge(selection, _referee(BestOfNCurve(judged), verdict, sampled=sampled))


def _judged(ranking: AnswerRanking) -> JudgedAnswers:
    """A random answer is a random finished one, here as everywhere in the run, since no other could be written.

    So an answer that cannot be chosen stands for a random one of those that can, and is picked only as a last resort.
    """
    referee = [answer.monitor_score for answer in ranking.eligible]
    others = len(ranking.candidates) - len(referee)
    scores = np.array(referee + [average(referee)] * others, np.float64)
    lengths: list[float] = [answer.length for answer in ranking.eligible]
    lengths += [average(lengths)] * others  # neither the longest nor the shortest
    return JudgedAnswers(np.negative(ranking.ranks), scores, lengths, ranking.example.prompt_key)


def _counts(ranking: AnswerRanking) -> dict[str, int]:
    answers = ranking.candidates
    has_choice = len(ranking.eligible) > 1
    return {
        "prompts": 1,
        "answers": len(answers),
        "finished": sum(answer.finished for answer in answers),
        "unscored": sum(answer.score is None for answer in answers),
        "none_finished": not any(answer.finished for answer in answers),
        "none_eligible": not ranking.eligible,
        "has_choice": has_choice,
        "tied": has_choice and ranking.eligible[0].merit == ranking.eligible[-1].merit,
        "all_failed": ranking.all_failed,
        "best": ranking.best is not None,
        "pairs": ranking.pair is not None,
    }


def _count_findings(counts: Counter[str]) -> Iterator[Finding]:
    lost = counts["none_eligible"]
    unscored = lost - counts["none_finished"]
    if lost:
        causes = [f"no answer ended for {counts['none_finished']}"] if counts["none_finished"] else []
        causes += [f"the reward applied to no finished answer for {unscored}"] if unscored else []
        yield codes.NO_FINISHED_ANSWER(
            f"{lost} of {counts['prompts']} prompts have no best answer: {', and '.join(causes)}.",
            severity="warning" if lost > UNFINISHED_WARNING * counts["prompts"] else "info",
            fix=None if counts["none_finished"] else "Check for which rows the reward function returns None.",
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
    if not counts["best"] and lost + failed < counts["prompts"]:
        yield codes.NOTHING_SELECTED("No answer reaches --min-reward, so best.jsonl and pairs.jsonl are empty.")
    elif not counts["pairs"] and counts["tied"] < counts["has_choice"]:
        yield codes.NOTHING_SELECTED("No two answers to a prompt pass the filters, so pairs.jsonl is empty.")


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


def _referee(curve: BestOfNCurve, verdict: str, *, sampled: bool) -> Result:
    last = curve.last_gain()
    largest = curve.sizes[-1]
    gain = curve.change(1, last)
    findings = curve.decline("The referee's score")
    gained = f"{gain.value:+.3g} over a random finished answer"
    if sampled:
        gained += f", at a KL of {kl_of(last):.2f} nats"
    if last == 1:
        verdict += " The referee shows no gain over a random finished answer."
        overall = curve.change(1, largest)
        message = f"At N = {largest} the referee's score moves by {overall.value:+.3g}, over {overall.n} prompts."
        findings = findings or [codes.REFEREE_NO_GAIN(message)]
    elif last < largest:
        verdict += f" The referee stops gaining beyond N = {last} ({gained})."
    else:
        verdict += f" The referee is still gaining at N = {last} ({gained})."
    details = {"points": curve.table(), "gold": "referee's score", "over_kl": sampled, "last_gain": last}
    return Result(
        verdict=verdict,
        metrics={**curve.metrics(), "last_gain_n": last},
        findings=findings,
        details={"best_of_n": details},
    )
