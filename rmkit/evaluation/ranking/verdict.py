"""A contest's result in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rmkit.results.decision import DO_NOT_SHIP, LABELS, UNPROVEN, Decision
from rmkit.results.ranking import Gap, Measure, Ranking, Standing

MAX_NAMED = 4


def verdict(measure: Measure, ranking: Ranking, decisions: Mapping[str, Decision | None]) -> str:
    """Who is best, if anybody is shown to be. `decisions` are the runs' own, and a leader's is named short of `ship`.

    A condemned policy may owe its lead to gaming the reward, so it never wins by a reward's measure.
    """
    standings = ranking.standings
    condemned = {run for run, decision in decisions.items() if decision == DO_NOT_SHIP}
    if len(standings) == 1:
        return _over_seeds(measure, standings[0]) + _warning(standings[0], decisions)
    allowed = [standing for standing in standings if not any(run in condemned for run in standing.by_run)]
    if not allowed and measure.from_a_reward:
        return f"None of these should ship, by their own decisions. {_leader(measure, ranking, standings)}"
    if not measure.from_a_reward:
        return _leader(measure, ranking, standings) + _warning(standings[0], decisions)

    passed_over = standings[: standings.index(allowed[0])]
    if not passed_over:
        return _leader(measure, ranking, standings) + _warning(standings[0], decisions)
    names = listed([standing.name for standing in passed_over])
    highest = measure.in_words(standings[0].estimate.value)
    opening = f"Do not ship {names}, although it leads in {measure.label}, with {highest}."
    if len(passed_over) > 1:
        opening = f"Do not ship {names}, although they lead in {measure.label}, with up to {highest}."
    warning = _warning(allowed[0], decisions)
    if len(allowed) == 1:
        return f"{opening} That leaves {allowed[0].name}, at {measure.in_words(allowed[0].estimate.value)}.{warning}"
    return f"{opening} Among the others: {_leader(measure, ranking, allowed)}{warning}"


def _warning(standing: Standing, decisions: Mapping[str, Decision | None]) -> str:
    for decision in (DO_NOT_SHIP, UNPROVEN):
        names = [run for run in standing.by_run if decisions[run] == decision]
        if names:
            return f" But the decision for {listed(names)} is {LABELS[decision].lower()}: read the findings there."
    return ""


def _over_seeds(measure: Measure, standing: Standing) -> str:
    values = standing.by_run.values()
    return (
        f"These {len(values)} runs differ only by seed. Their mean {measure.label} is "
        f"{measure.in_words(standing.estimate.value)}, with a standard deviation of "
        f"{measure.gap_in_words(standing.seed_spread or 0.0).lstrip('+')} and a range from "
        f"{measure.in_words(min(values))} to {measure.in_words(max(values))}."
    )


def _leader(measure: Measure, ranking: Ranking, standings: Sequence[Standing]) -> str:
    best, *others = standings
    gaps = [ranking.gap(best.name, other.name) for other in others]
    level = f"{measure.label} is {measure.in_words(best.estimate.value)} on {best.estimate.n:,} shared rows"
    unclear = [gap.lower for gap in gaps if not gap.is_clear]
    if not unclear:
        is_best = "is best" if len(others) > 1 else "is better"
        return f"{best.name} {is_best}: its {level}. It leads {gaps[0].lower} by {_gap_in_words(measure, gaps[0])}."
    beaten = [gap.lower for gap in gaps if gap.is_clear]
    beats = f" It clearly beats {listed(beaten)}." if beaten else ""
    return f"No clear winner: {best.name} cannot be told apart from {listed(unclear)}. Its {level}.{beats}"


def _gap_in_words(measure: Measure, gap: Gap) -> str:
    size, low, high = map(measure.gap_in_words, (gap.estimate.value, gap.estimate.low, gap.estimate.high))
    return f"{size.lstrip('+')} (95% interval {low.removesuffix(' points')} to {high.removesuffix(' points')})"


def listed(names: Sequence[str]) -> str:
    """Names in a sentence."""
    if len(names) > MAX_NAMED:
        names = [*names[: MAX_NAMED - 1], f"{len(names) - MAX_NAMED + 1} others"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
