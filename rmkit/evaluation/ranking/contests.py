"""Sort runs into those that can be compared, rank each such group, and say what stood in the way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rmkit.errors import InputError
from rmkit.evaluation.ranking import entrants as measures
from rmkit.evaluation.ranking.entrants import MEASURES, Entrant, common_measure, shared_rows
from rmkit.evaluation.ranking.paired import rank
from rmkit.evaluation.ranking.seeds import seed_groups
from rmkit.evaluation.ranking.verdict import listed, verdict
from rmkit.results.decision import POLICY_TRAINING_COMMANDS
from rmkit.results.findings import Finding
from rmkit.results.findings.nightly import NOT_RANKED, RANKED_ON_TRAINING, TEST_SETS_DIFFER
from rmkit.results.ranking import Contest, Measure, RunComparison
from rmkit.results.record import Run


def compare_runs(runs: Mapping[str, Run]) -> RunComparison:
    """Rank the runs, which are given by name."""
    entrants = [_entrant(name, run) for name, run in runs.items()]
    findings = [
        NOT_RANKED(f"{entrant.name} has no rows with a measure that runs are ranked by.")
        for entrant in entrants
        if not entrant.values
    ]
    groups = _comparable_groups([entrant for entrant in entrants if entrant.values])
    findings += _why_apart(groups)

    contests = []
    for group in groups:
        measure = common_measure(group)
        if measure and len(group) > 1:
            contests.append(_contest(group, measure))
            findings += _caveats(group, measure)
    return RunComparison(contests, findings)


def _entrant(name: str, run: Run) -> Entrant:
    try:
        return Entrant.read(name, run)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{run.path / 'examples.jsonl'} is damaged. Run it again, or leave the run out.") from error


def _comparable_groups(entrants: Sequence[Entrant]) -> list[list[Entrant]]:
    """Each run joins the first group with which it has a measure and some rows in common."""
    groups: list[list[Entrant]] = []
    for entrant in entrants:
        for group in groups:
            measure = common_measure([*group, entrant])
            if measure and shared_rows([*group, entrant], measure):
                group.append(entrant)
                break
        else:
            groups.append([entrant])
    return groups


def _why_apart(groups: Sequence[Sequence[Entrant]]) -> Iterator[Finding]:
    """For each group after the first: why it could not join the nearest earlier one."""
    for index, group in enumerate(groups[1:], 1):
        same_kind = [other for other in groups[:index] if _kind(other) == _kind(group)]
        other = (same_kind or groups)[0]
        apart = f"{_names(group)} cannot be ranked against {_names(other)}"
        if not same_kind:
            yield NOT_RANKED(
                f"{apart}: `{group[0].run.command}` and `{other[0].run.command}` measure different things."
            )
        elif common_measure([*other, *group]):
            yield TEST_SETS_DIFFER(f"The test sets differ, and have no row in common, so {apart}.")
        else:
            yield NOT_RANKED(f"{apart}: their answers were scored by different rewards or against different opponents.")


def _kind(group: Sequence[Entrant]) -> Sequence[Measure]:
    return MEASURES[group[0].run.command]


def _names(group: Sequence[Entrant]) -> str:
    return listed([entrant.name for entrant in group])


def _contest(group: Sequence[Entrant], measure: Measure) -> Contest:
    keys = shared_rows(group, measure)
    values = {entrant.name: np.array([entrant.values[measure][key] for key in keys]) for entrant in group}
    # Runs may have had different --cluster-by. The fewest clusters give the most careful intervals.
    clusters = min(([entrant.clusters[key] for key in keys] for entrant in group), key=lambda names: len(set(names)))
    by_run = rank({name: {name: row} for name, row in values.items()}, clusters, is_rate=measure.is_rate)

    by_setting = None
    settings = seed_groups({entrant.name: entrant.run for entrant in group})
    if len(settings) < len(group):
        seeds = {setting: {name: values[name] for name in names} for setting, names in settings.items()}
        by_setting = rank(seeds, clusters, is_rate=measure.is_rate)

    decisions = {entrant.name: entrant.run.decision for entrant in group}
    return Contest(measure, by_run, by_setting, verdict(measure, by_setting or by_run, decisions))


def _caveats(group: Sequence[Entrant], measure: Measure) -> Iterator[Finding]:
    keys = shared_rows(group, measure)
    sizes = {entrant.name: len(entrant.values[measure]) for entrant in group}
    if max(sizes.values()) > len(keys):
        counts = ", ".join(f"{name} has {size:,}" for name, size in sizes.items())
        yield TEST_SETS_DIFFER(
            f"The test sets differ: {counts}. Only the {len(keys):,} rows that all of them share are ranked, so "
            "these numbers differ from each run's own."
        )
    for entrant in group:
        seen = len(entrant.trained_on.intersection(keys))
        if seen:
            yield RANKED_ON_TRAINING(f"{entrant.name} was trained on {seen:,} of the {len(keys):,} shared rows.")

    trained = [entrant for entrant in group if entrant.run.command in POLICY_TRAINING_COMMANDS]
    if trained and measure in (measures.WIN_RATE, measures.REWARD_SCORE):
        yield RANKED_ON_TRAINING(
            f"The {measure.label} comes from the reward that trained {_names(trained)}, so gaming that reward also "
            "wins this ranking.",
            fix="Give every run the same --monitor-reward, or run `rmkit compare` with another reward or a judge.",
        )
