"""Witness calls: answers that a reward scored in a run, by which a resumed run knows that it is still that reward.

They are calls that the run makes anyway, so only a resumed run asks anything more.
"""

from __future__ import annotations

import inspect
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rmkit.data.example import Example, digest
from rmkit.data.tokenize.encoder import Encoder
from rmkit.options.paths import without_addresses
from rmkit.policy.base import ENVIRONMENTS
from rmkit.rewards.base import Reward, SampledIds, TrainingProgress
from rmkit.rewards.function import FunctionReward
from rmkit.rewards.judges.base import Judge
from rmkit.rewards.judges.cache import afresh
from rmkit.rewards.score import Scores, Values
from rmkit.rewards.state import Variable, marks, state_kept, variables

ANSWERS = 64  # of one call, where a score depends on its own answer alone
PAIRS = 24  # of one call to a judge
# Values that differ from the stored ones are asked for again, to learn how much the reward differs from itself.
FEWEST_ASKS = 8
MOST_ASKS = 64
SECONDS_FOR_FURTHER_ASKS = 5
# Differences that other batches or hardware explain: shares of the scores' spread, and of their size.
FP32_ROUNDING = (1e-4, 1e-4)
FUNCTION_ROUNDING = (0.01, 1e-4)  # it may run a model, or ask a server
MODEL_ROUNDING = (0.1, 0.01)
JUDGE_ROUNDING = (0.4, 0.1)  # a few close pairs

Json = dict[str, Any]
Outcome = Literal["same", "changed", "unknown"]

# What a table's cell can hold and JSON cannot: how each is written as text, and read back.
CELL_TYPES: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "datetime": (datetime.isoformat, datetime.fromisoformat),
    "date": (date.isoformat, date.fromisoformat),
    "Decimal": (str, Decimal),
    "bytes": (bytes.hex, bytes.fromhex),
}
TAG = "rmkit_type"


def _tagged(value: Any) -> Json:
    kind = type(value).__name__
    if kind not in CELL_TYPES:
        raise TypeError(kind)
    return {TAG: kind, "text": CELL_TYPES[kind][0](value)}


def _untagged(fields: Json) -> Any:
    return CELL_TYPES[fields[TAG]][1](fields["text"]) if TAG in fields else fields


@dataclass(frozen=True)
class _Call:
    examples: Sequence[Example]
    ids: SampledIds
    training: TrainingProgress | None
    scores: Sequence[Values]

    @property
    def distinct_scores(self) -> int:
        scores = np.concatenate(self.scores)
        return len(np.unique(scores[~np.isnan(scores)]))

    def shortened_for(self, reward: Reward) -> _Call:
        """A function may compare the answers of a call with each other, so it is given all of them again."""
        if reward.uses_columns:
            return self
        sizes = np.array([len(example.responses) for example in self.examples])
        work, enough = (sizes * (sizes - 1) // 2, PAIRS) if reward.pairwise else (sizes, ANSWERS)
        count = int(np.searchsorted(work.cumsum(), enough)) + 1
        return _Call(self.examples[:count], self.ids and self.ids[:count], self.training, self.scores[:count])

    def record(self) -> _StoredCall | None:
        """None if a column holds something that would not come back as it is."""
        if any(ENVIRONMENTS in own for example in self.examples for own in example.response_columns or ()):
            return None
        fields = [asdict(example) for example in self.examples]
        try:
            examples = json.dumps(fields, default=_tagged)
            restored = json.loads(examples, object_hook=_untagged)
            if restored != fields and repr(restored) != repr(fields):  # NaN is equal only by its repr
                return None
        except (TypeError, ValueError):
            return None
        ids = [[list(map(int, answer)) for answer in group] for group in self.ids] if self.ids else None
        return _StoredCall(
            examples=examples, ids=ids, training=self.training, scores=[row.tolist() for row in self.scores]
        )


class _StoredCall(BaseModel):
    examples: str  # as JSON text, with a tag on each value that JSON lacks
    ids: list[list[list[int]]] | None
    training: TrainingProgress | None
    scores: list[list[float]]

    def restored(self) -> _Call:
        examples = [Example(**fields) for fields in json.loads(self.examples, object_hook=_untagged)]
        return _Call(examples, self.ids, self.training, [np.array(scores, float) for scores in self.scores])


class MemberWitnesses(BaseModel):
    """What is stored of one member of a reward."""

    calls: list[_StoredCall | None]
    at_start: Mapping[str, str]  # a mark of each of its variables
    repr: str
    state: list[str]  # the variables that have moved since


@dataclass(frozen=True)
class Testimony:
    """What its witnesses say of one reward."""

    outcome: Outcome
    evidence: str


def _own_repr(function: Callable[..., Any]) -> str:
    """A hash of the repr that an object's class defines, which shows the settings that define it. Or nothing."""
    owner = getattr(function, "__self__", function)
    is_own = inspect.isfunction(type(owner).__repr__)
    return digest(without_addresses(repr(owner))) if is_own else ""


class _Member:
    """One reward of a sum, with its first call and a recent one."""

    def __init__(self, reward: Reward) -> None:
        self.reward = reward
        self._at_start = marks(self._variables())
        self._repr = _own_repr(reward.function) if isinstance(reward, FunctionReward) else ""
        self._calls: list[_Call] = []

    def _variables(self) -> list[Variable]:
        return variables(self.reward.function) if isinstance(self.reward, FunctionReward) else []

    def note(self, call: _Call) -> None:
        """Equal scores say little: a sparse reward gives them, and so does one whose service is down."""
        call = call.shortened_for(self.reward)
        if not call.distinct_scores:
            return
        if len(self._calls) < 2 or call.distinct_scores > 1 or self._calls[1].distinct_scores == 1:
            self._calls = [*self._calls[:1], call]

    def record(self) -> MemberWitnesses:
        now = {variable.name: variable for variable in self._variables()}
        return MemberWitnesses(
            calls=[call.record() for call in self._calls],
            at_start=self._at_start,
            repr=self._repr,
            state=[name for name, mark in self._at_start.items() if name not in now or now[name].has_moved(mark)],
        )

    def testify(self, stored: MemberWitnesses) -> Testimony:
        name = repr(self.reward.name)
        found = self._variables()
        differing = {key for key, mark in self._at_start.items() if stored.at_start.get(key, mark) != mark}
        state = set(stored.state)
        settings = sorted({variable.name for variable in found if variable.is_setting} & differing - state)
        other_settings = f"has other settings ({', '.join(settings[:5])})"
        if settings and (not self._repr or stored.repr != self._repr):
            return Testimony("changed", f"{name} {other_settings}")

        calls = {place: call.restored() for place, call in enumerate(stored.calls) if call}
        with afresh(), state_kept(found, differing & state):
            outcomes = {place: self._ask_again(call, bool(differing - state)) for place, call in calls.items()}
            afterwards = marks(self._variables())
        is_vouched_for = any(outcomes[place] == "same" and call.distinct_scores > 1 for place, call in calls.items())
        if settings and not is_vouched_for:
            return Testimony("changed", f"{name} {other_settings}")
        if not calls:
            return Testimony("unknown", f"{name} has no stored answers to score again")
        if set(outcomes.values()) == {"same"}:
            count = sum(len(scores) for call in calls.values() for scores in call.scores)
            subject = f"{name} {other_settings}, but" if settings else name
            return Testimony("same", f"{subject} scores {count} stored answers as it did")

        if not state:
            has_changed = "changed" in outcomes.values()
        elif not differing & state:  # it is as it was before its first call, so that call alone can be repeated
            has_changed = outcomes.get(0) == "changed"
        else:  # it has kept its state, and what these answers no longer move may be its memory of them
            remembers = any(afterwards.get(key) == self._at_start.get(key) for key in state)
            has_changed = set(outcomes.values()) == {"changed"} and not remembers
        if has_changed:
            return Testimony("changed", f"{name} gives other scores to stored answers")
        return Testimony("unknown", f"{name} does not quite repeat its stored scores, so they cannot vouch for it")

    def _ask_again(self, call: _Call, has_other_variables: bool) -> Outcome:
        def ask() -> Values:
            return np.concatenate(self.reward(call.examples, call.ids, call.training))

        stored = np.concatenate(call.scores)
        if self.reward.pairwise or any(isinstance(leaf, Judge) for leaf in self.reward.leaves):
            return compare(stored, ask, JUDGE_ROUNDING, FEWEST_ASKS)
        if not self.reward.uses_columns:
            return compare(stored, ask, MODEL_ROUNDING, FEWEST_ASKS)
        # A tiny term still decides between answers that would tie without it.
        outcome = compare(stored, ask, FP32_ROUNDING, MOST_ASKS)
        if outcome != "changed" or has_other_variables:
            return outcome
        return "unknown" if compare(stored, ask, FUNCTION_ROUNDING, most_asks=1) == "same" else "changed"


def compare(stored: Values, ask: Callable[[], Values], rounding: tuple[float, float], most_asks: int) -> Outcome:
    """Whether `stored` could have come from `ask`, which may be random. A change within its noise goes unseen."""
    was_scored = ~np.isnan(stored)  # a function often returns None for a passing failure
    stored = stored[was_scored]
    allowed = rounding[0] * stored.std() + rounding[1] * np.abs(stored).mean()
    missing = stored.min() - np.ptp(stored) - 1

    asked: list[Values] = []
    for scores in _asks(ask, most_asks):
        asked.append(np.nan_to_num(scores[was_scored], nan=missing))
        if np.sqrt(np.mean((stored - asked[-1]) ** 2)) <= allowed:
            return "same"
        usual = np.median(asked, axis=0)
        noise = np.array([_distance(other, usual) for other in asked])
        if _distance(stored, usual) <= 1.5 * noise.max() + 2 * noise.std():
            return "same"
    from_first = [_distance(scores, asked[0]) for scores in asked]
    drifts = all(nearer < further for nearer, further in itertools.pairwise(from_first[:FEWEST_ASKS]))
    return "unknown" if drifts else "changed"


def _asks(ask: Callable[[], Values], most: int) -> Iterator[Values]:
    """A quick function is asked more often, because its randomness may be rare."""
    deadline = time.monotonic() + SECONDS_FOR_FURTHER_ASKS
    for count in range(most):
        if count >= FEWEST_ASKS and time.monotonic() > deadline:
            return
        yield ask()


def _distance(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    return float(np.abs(first - second).mean())


def _by_leaf(reward: Reward, scores: list[Scores]) -> Iterator[list[Scores]]:
    if not reward.members:
        yield scores
    for member, name in zip(reward.members, reward.part_names, strict=True):
        yield from _by_leaf(member, [row.parts[name] if len(row) else row for row in scores])


def _detached(example: Example) -> Example:
    """A copy that keeps no environment alive."""
    columns = example.response_columns
    freed = columns and [own | {ENVIRONMENTS: None} if ENVIRONMENTS in own else own for own in columns]
    return replace(example, response_columns=freed)


class WitnessedReward(Reward):
    """Values as `reward` does, and keeps witnesses of each of its members."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._members = list(map(_Member, reward.leaves))
        self._inherited: list[MemberWitnesses] = []
        self._was_called = False
        self._notes_of_witnesses: Counter[str] = Counter()
        self.name = reward.name
        self.pairwise = reward.pairwise
        self.uses_columns = reward.uses_columns
        self.members = reward.members
        self.is_sum = reward.is_sum

    def score(
        self, examples: Sequence[Example], ids: SampledIds = None, training: TrainingProgress | None = None
    ) -> list[Scores]:
        scores = self._reward.score(examples, ids, training)
        if any(example.responses for example in examples):
            self._was_called = True
            for member, own in zip(self._members, _by_leaf(self._reward, scores), strict=True):
                member.note(_Call(list(map(_detached, examples)), ids, training, [row.values.copy() for row in own]))
        return scores

    @property
    def leaves(self) -> list[Reward]:
        return self._reward.leaves

    def unwatched(self) -> Reward:
        return self._reward.unwatched()

    @property
    def encoders(self) -> list[Encoder]:
        return self._reward.encoders

    @property
    def notes(self) -> Counter[str]:
        return self._reward.notes - self._notes_of_witnesses

    def training_hashes(self) -> NDArray[np.uint64]:
        return self._reward.training_hashes()

    def record(self) -> list[MemberWitnesses]:
        """Its witnesses, for `testify` in a later run. They may hold NaN."""
        return [member.record() for member in self._members] if self._was_called else self._inherited

    def testify(self, stored: Sequence[MemberWitnesses]) -> list[Testimony]:
        """For each member, whether it is the one that `stored` came from. Call this before anything is scored."""
        if len(stored) != len(self._members):
            return [Testimony("changed", f"{self.name!r} has another number of members")]
        earlier_notes = self._reward.notes.copy()
        testimonies = [member.testify(witnesses) for member, witnesses in zip(self._members, stored, strict=True)]
        self._notes_of_witnesses = self._reward.notes - earlier_notes
        if all(testimony.outcome != "changed" for testimony in testimonies):
            self._inherited = list(stored)
        return testimonies
