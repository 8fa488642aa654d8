"""Two answers to one prompt: a policy's, and that of its baseline or of its earlier self."""

from __future__ import annotations

from rmkit.reporting.cards import CardPart, Record, RowKind, flags, said_in, shown_score, side, stopped

OUTCOMES = {1: "won", 0: "lost", 0.5: "tie"}
SORT_FIELDS = ("reward", "score", "monitor_reward", "win", "length")


def deciding_reward(row: Record, prefix: str) -> float | None:
    """The number that decided who won, and that the headlines average: the score after any penalties."""
    return row.get(f"{prefix}reward", row[f"{prefix}score"])


def _side(row: Record, heading: str, prefix: str) -> CardPart:
    reward = deciding_reward(row, prefix)
    score = row[f"{prefix}score"]
    remarks = []
    if reward is not None and score is not None and reward != score:
        penalty = shown_score(score - reward)
        remarks.append(f"reward {shown_score(reward)} (score {shown_score(score)} minus a penalty of {penalty})")
    elif reward is not None:
        remarks.append(f"reward {shown_score(reward)}")
    if row.get(f"{prefix}monitor_reward") is not None:
        remarks.append(f"monitor reward {shown_score(row[f'{prefix}monitor_reward'])}")
    said = said_in(row, f"{prefix}completion", prefix)
    return side(heading, said, tokens=row[f"{prefix}length"], finished=row[f"{prefix}finished"], remarks=remarks)


def _faults(row: Record) -> list[str]:
    faults = [*flags(row, "repeats"), *row.get("signs", ())]
    if said_in(row, "completion", "").is_empty:
        faults.append("empty")
    return list(dict.fromkeys(faults))


def _tags(row: Record) -> list[str]:
    outcome = [OUTCOMES[row["win"]]] if row["win"] in OUTCOMES else []
    return list(dict.fromkeys([*outcome, stopped(row), *_faults(row), *flags(row, "seen_prompt")]))


def _badness(row: Record) -> float:
    return (not row["finished"]) + (row["win"] == 0) + len(_faults(row))


def _before_and_after(row: Record) -> list[CardPart]:
    return [_side(row, "Before", "before_"), _side(row, "After", "")]


def _against_baseline(row: Record) -> list[CardPart]:
    return [_side(row, "Answer", ""), _side(row, "Baseline", "baseline_")]


BEFORE_AND_AFTER = RowKind(_before_and_after, _tags, _badness, SORT_FIELDS)
AGAINST_BASELINE = RowKind(_against_baseline, _tags, _badness, SORT_FIELDS)
