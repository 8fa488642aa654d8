"""A file of stored answers, as a policy. Its answers are matched to prompts by what the prompts say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from rmkit.console import Advance, log
from rmkit.data.example import WORD, Example, Text, as_turns, digest, full_text, words
from rmkit.data.inputs import source
from rmkit.data.layouts.fields import PROMPT_ROLES, Fields
from rmkit.data.part_reader import object_records
from rmkit.data.reader import Data, Source
from rmkit.data.rendered_chats import as_conversation
from rmkit.data.tree import Ids
from rmkit.errors import InputError, brief, listed
from rmkit.options.base import Options
from rmkit.policy.answers import ends_in_reasoning, without_inline_reasoning
from rmkit.policy.base import STOPPED, Completion, Ending, Policy, as_written
from rmkit.policy.sampling import Sampling
from rmkit.results.decision import UNPROVEN
from rmkit.results.findings import Finding
from rmkit.results.findings import stored as codes
from rmkit.results.findings.registry import Effect
from rmkit.results.lineage import Lineage

ID_COLUMN = "question_id"  # Arena-Hard's first format holds this in place of the prompt
AUTHOR_COLUMNS = ("generator", "model", "model_id")
# Beside one of these, a column such as `output` or `answer` is the reference, and not what the model wrote.
PREDICTION_COLUMNS = (
    *("prediction", "predict", "pred", "generation", "generated", "generated_text"),
    *("model_output", "model_answer", "model_response"),
)
ENDING_COLUMNS = ("finish_reason", "stop_reason", "done_reason", "ending")
ENDINGS: dict[str, Ending] = {
    **dict.fromkeys((*STOPPED, "end_turn", "tool_use"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("error", "failed"), "failed"),
}
NO_ANSWER = "$ERROR$"  # what Arena-Hard stores when a request fails
HARMLESS_MISSING_SHARE = 0.05


def answers_source(data: Data, options: Options, *, beside_data: bool = False) -> Source:
    """Rows that hold answers. `beside_data`: there is other `--data`, and `--columns` is about that."""
    found = source(options, data, "responses", default_split="test")
    whole = replace(found, config=None, split=None) if beside_data else found
    records = (record.value for part in whole.parts() for record in object_records(part))
    first = next((record for record in records if isinstance(record, dict)), {})
    columns = dict(found.columns)
    if beside_data:
        row = Fields(first, columns)
        columns = {role: name for role, name in columns.items() if role in PROMPT_ROLES and row.has(role)}
    predicted = [name for name in PREDICTION_COLUMNS if isinstance(Fields(first, {}).column(name), str)]
    if predicted and "completion" not in columns:
        log.info(f"{found.name}: the answers are those in the column {predicted[0]}.")
        columns["completion"] = predicted[0]
    return replace(found, columns=columns)


class StoredPolicy(Policy):
    """It has no tokens or log-probs, and knows why an answer ended only where a row says so."""

    samples = False

    def __init__(
        self, path: str, rows: Sequence[Example], lineage: Lineage, on_finding: Callable[[Finding], None]
    ) -> None:
        """`rows` are the file as the reader gives it."""
        self.path = path
        self.author = _sole_author(path, rows)
        self._rows = rows
        self._lineage = lineage
        self._on_finding = on_finding
        self._answers: dict[str, dict[str, list[Completion]]] = {}  # by question, and then by its setting
        for row in rows:
            question, setting = _keys(row)
            answers = [answer for answer in stored_completions(row) if answer.ending != "failed"]
            self._answers.setdefault(question, {}).setdefault(setting, []).extend(answers)
        self._dealt: dict[str, list[Completion]] = {}  # by example id

    @property
    def prompts(self) -> list[Example]:
        """The file's own prompts, each once, without their answers. Their ids stay, so that two nights pair up."""
        first: dict[tuple[str, str], Example] = {}
        for row in self._rows:
            if not words(row.prompt).strip():
                raise InputError(f"{row.where} has no prompt. Name the file of questions as --data.")
            first.setdefault(_keys(row), row)
        return [
            replace(row, example_id=f"{digest(keys)}-0", responses=[], ranks=[], ratings=None, all_turns=False)
            for keys, row in first.items()
        ]

    @property
    def most_answers(self) -> int:
        """To any one prompt."""
        return max(len(answers) for settings in self._answers.values() for answers in settings.values())

    def holds(self, examples: Sequence[Example]) -> bool:
        """Whether these are its own rows, with the same answers."""
        return {example.example_id for example in examples} <= {row.example_id for row in self._rows}

    def with_own_prompts(self, examples: Sequence[Example]) -> list[Example]:
        """`examples`, and then its prompts that are not among them, so that what another file lacks is counted."""
        asked = set(map(self._place, examples))
        return [*examples, *(prompt for prompt in self.prompts if _keys(prompt) not in asked)]

    @property
    def lineage(self) -> Lineage:
        return self._lineage

    def fingerprints(self) -> dict[str, str]:
        return {"policy": digest([[_keys(row), row.responses, endings_of(row)] for row in self._rows])}

    def accepted(self, examples: Sequence[Example], count: int = 1) -> list[Example]:
        """Examples with the same prompt share its answers out, so that none is counted twice."""
        sharing: dict[tuple[str, str], list[Example]] = {}
        for example in examples:
            sharing.setdefault(self._place(example), []).append(example)
        self._dealt = {}
        for (question, setting), alike in sharing.items():
            answers = self._answers.get(question, {}).get(setting, [])
            for index, example in enumerate(alike):
                self._dealt[example.example_id] = answers[index :: len(alike)]
        kept = [example for example in examples if self._dealt[example.example_id]]
        if not kept:
            raise InputError(
                f"{self.path} answers none of the {len(examples)} prompts. They begin with {_named(examples[:1])}, "
                f"and its own with {_named(self._rows[:1])}. Name the data that it was made from, or leave --data out."
            )
        self._report(examples, kept, count)
        return kept

    def complete(
        self,
        prompts: Sequence[Example],
        sampling: Sampling,
        seed: object = 0,
        count: int = 1,
        *,
        advance: Advance | None = None,
        encoded: Sequence[Ids] | None = None,
    ) -> list[list[Completion]]:
        """The prompts are among those that it has `accepted`."""
        if advance:
            advance(len(prompts))
        return [self._dealt[example.example_id][:count] for example in prompts]

    def _place(self, example: Example) -> tuple[str, str]:
        """A system message or tools that only one side has are no mismatch: they may be part of the policy."""
        question, setting = _keys(example)
        if question not in self._answers and ID_COLUMN in example.columns:
            question = _id_key(example)
        settings = self._answers.get(question, {})
        if len(settings) == 1 and (not setting or "" in settings):
            return question, next(iter(settings))
        return question, setting

    def _report(self, examples: Sequence[Example], kept: Sequence[Example], count: int) -> None:
        held = {example_id: len(answers) for example_id, answers in self._dealt.items()}
        missing = [example for example in examples if not held[example.example_id]]
        if missing:
            message = f"{self.path} has no answer to {len(missing)} of {len(examples)} prompts, which are left out"
            effect: Effect | None = UNPROVEN if len(missing) > HARMLESS_MISSING_SHARE * len(examples) else None
            self._on_finding(codes.ANSWERS_MISSING(f"{message}: {_named(missing)}.", effect=effect))
        few = [example for example in kept if held[example.example_id] < count]
        if few:
            message = f"{self.path} has fewer than {count} answers to {len(few)} of {len(kept)} prompts"
            self._on_finding(codes.FEW_ANSWERS(f"{message}: {_named(few)}."))
        many = [example for example in kept if held[example.example_id] > count]
        if many:
            message = f"{self.path} has up to {max(held.values())} answers to {len(many)} of {len(kept)} prompts"
            self._on_finding(
                codes.SPARE_ANSWERS(f"{message}, and only the first {count} of each count: {_named(many)}.")
            )

        used = [answer for example in kept for answer in self._dealt[example.example_id][:count]]
        unknown = sum(answer.ending == "unknown" for answer in used)
        message = f"{self.path} holds no tokens, so its lengths are in words."
        if unknown:
            message += f" It does not say why {unknown} of {len(used)} answers ended, so those have no stop rate."
        self._on_finding(codes.STORED_ANSWERS(message, fix=None if unknown else "Nothing."))


def _keys(example: Example) -> tuple[str, str]:
    """Of what is asked, and of its setting: the system messages and tools, if there are any."""
    if not words(example.prompt).strip() and ID_COLUMN in example.columns:
        return _id_key(example), ""
    turns = as_turns(as_conversation(example).begun_prompt, "user")
    said = [(turn["role"], full_text([turn]).replace("\r\n", "\n").strip()) for turn in turns]
    system = [text for role, text in said if role in ("system", "developer") and text]
    question = [(role, text) for role, text in said if role not in ("system", "developer")]
    return digest(question), digest([system, example.tools or None]) if system or example.tools else ""


def _id_key(example: Example) -> str:
    return f"id {example.columns[ID_COLUMN]}"


def _sole_author(path: str, rows: Sequence[Example]) -> str:
    """The model that the rows name, if they name one."""
    for column in AUTHOR_COLUMNS:
        names = sorted({row.columns[column] for row in rows if isinstance(row.columns.get(column), str)} - {""})
        if len(names) > 1:
            raise InputError(
                f"{path} holds the answers of {len(names)} models: its column {column} has {brief(names[0])} and "
                f"{brief(names[1])}. A policy is one model, so save each one's rows in a file of its own."
            )
        if names:
            return names[0]
    return ""


def endings_of(row: Example) -> list[Ending]:
    """As the row says: in `sample`'s files, which are read in the order written, or in an API's `finish_reason`."""
    count = len(row.responses)
    finished = row.columns.get("finished")
    is_ranking = "reward_scores" in row.columns or "has_best" in row.columns
    if is_ranking and isinstance(finished, list) and len(finished) == count:
        return ["unknown" if said is None else "stop" if said else "length" for said in finished]
    reasons = [str(row.columns.get(column)).lower() for column in ENDING_COLUMNS]
    reasons.append({"true": "stop", "false": "length"}.get(str(finished).lower(), ""))
    if row.columns.get("error") and not any(full_text(response).strip() for response in row.responses):
        return ["failed"] * count  # as rmkit stores a request that failed
    known = [ENDINGS[reason] for reason in reasons if reason in ENDINGS]
    return known[:1] if known and count == 1 else ["unknown"] * count


def stored_completions(row: Example) -> list[Completion]:
    """One for each of its responses."""
    return [_completion(response, ending) for response, ending in zip(row.responses, endings_of(row), strict=True)]


def _completion(response: Text, ending: Ending) -> Completion:
    if ending == "failed" or words(response) == NO_ANSWER:
        return Completion([], "failed", 0, error="the file holds an error in place of the answer.", in_words=True)
    turns = as_turns(response, "assistant")
    messages = [without_inline_reasoning(turn) if turn["role"] == "assistant" else turn for turn in turns]
    length = len(WORD.findall(full_text([turn for turn in messages if turn["role"] == "assistant"])))
    written = words(as_written(response)) if len(turns) == 1 else None
    is_unclosed = bool(messages) and ends_in_reasoning(messages[-1])
    return Completion(messages, ending, length, written=written, reasoning_unclosed=is_unclosed, in_words=True)


def _named(examples: Sequence[Example]) -> str:
    return listed([f"{brief(words(as_turns(one.prompt, 'user')[-1:]))} ({one.where})" for one in examples])
