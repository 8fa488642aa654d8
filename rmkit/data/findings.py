"""What the reader counted, as findings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rmkit.data.remarks import Kind, brief_list
from rmkit.data.tally import HARMLESS_DROPS, Occurrence, Tally
from rmkit.results.findings import Finding, FindingCode, Severity
from rmkit.results.findings import data as codes

SMALL_SHARE = 0.02
MANY_ECHOES = 10
DROP_FIXES = {
    "tie": "Nothing; `train-rm --keep-ties` learns from them too.",
    "identical": "Remove pairs whose two sides are the same text.",
    "single-response": "Nothing; `train-rm --loss-type regression` learns from lone ratings too.",
    "unrated": "Nothing, if those rows have no rating on any of --attributes.",
    "ignored-annotator": "Nothing: all their votes are of --ignore-annotators.",
    "too-long": "Raise --max-length, or use --overlong truncate.",
    "answer-too-long": "Raise --max-length: answers are never cut for training.",
    "undesirable": "Nothing: their label marks them as answers not to imitate. If it means something else, pass "
    "`--columns label=`.",
}


class RemarkWording(NamedTuple):
    """The texts may hold {subjects}, {subject} (the first of them) and {ranked_by}."""

    code: FindingCode
    message: str
    severity: Severity | None = None
    fix: str | None = None


WORDINGS = {
    Kind.ENCODING: RemarkWording(codes.FILE_ENCODING, "The text is read as {subjects}, not as UTF-8"),
    Kind.GUESSED_ENCODING: RemarkWording(
        codes.FILE_ENCODING, "The text is not UTF-8. Its encoding is guessed to be {subjects}", "warning"
    ),
    Kind.MERGED_CELLS: RemarkWording(
        codes.MERGED_CELLS, "The sheet has merged cells; a value applies to each row it covers"
    ),
    Kind.UNUSED_PART: RemarkWording(
        codes.UNUSED_FIELD, "Not read: {subjects}", fix="If it is needed, move it into the rows or into its own file."
    ),
    Kind.UNUSED_COLUMN: RemarkWording(
        codes.UNUSED_FIELD, "These columns could change the meaning, and are not used: {subjects}"
    ),
    Kind.SPARE_COLUMN: RemarkWording(codes.UNUSED_FIELD, "These columns are not used: {subjects}", "info"),
    Kind.UNUSED_MARGIN: RemarkWording(
        codes.UNUSED_FIELD,
        "The column {subject} is not used",
        "info",
        "To train a reward model with it, pass `train-rm --margin {subject}`.",
    ),
    Kind.UNUSED_SHARE: RemarkWording(
        codes.UNUSED_FIELD,
        "The column {subject} is not used",
        "info",
        "If it is the share of the chosen or first response, `train-rm --columns share={subject}` trains on it.",
    ),
    Kind.UNREAD_VOTES: RemarkWording(
        codes.UNUSED_FIELD,
        "The column {subject} is not used, because it cannot be read as votes on the two responses",
        "info",
        "If it holds votes, pass `--columns votes={subject}`, and say what they mean with --labels.",
    ),
    Kind.IGNORED_VOTES: RemarkWording(
        codes.UNUSED_FIELD,
        "The votes of {subjects} are left out, and the other votes rank those pairs",
        "info",
        "Nothing: --ignore-annotators asks for it.",
    ),
    Kind.SOFT_LABELS: RemarkWording(
        codes.SOFT_LABELS, "Pairs have votes or soft labels: train-rm learns their share, and dpo only the winner"
    ),
    Kind.SINGLE_VOTES: RemarkWording(
        codes.SOFT_LABELS, "A row is one annotator's vote, and rows on the same pair are pooled to measure agreement"
    ),
    Kind.UNKNOWN_ROLE: RemarkWording(codes.UNKNOWN_ROLE, "Messages have roles that rmkit does not know: {subjects}"),
    Kind.UNCLEAR_LABEL: RemarkWording(
        codes.UNUSED_FIELD,
        "The column {subject} holds 0 and 1 and is not used, so SFT imitates every answer",
        fix="If 0 marks a bad answer, as in KTO, pass `--columns label={subject}`. Otherwise pass `--columns label=`.",
    ),
    Kind.UNUSED_KEY: RemarkWording(
        codes.UNUSED_FIELD,
        "These keys of messages could change the meaning, and are not used: {subjects}",
        fix="Move what the model should see into `content`, or remove the key. A turn's weight can only be 0 or 1.",
    ),
    Kind.SPARE_KEY: RemarkWording(
        codes.UNUSED_FIELD,
        "These keys of messages are not used, except by a chat template that knows them: {subjects}",
        "info",
        "Nothing, if they are only metadata.",
    ),
    Kind.DIFFERENT_TOOLS: RemarkWording(
        codes.UNUSED_FIELD,
        "A row lists different tools in different places; every response is shown all of them",
        fix="Give each row one list of tools.",
    ),
    Kind.OTHER_ATTRIBUTES: RemarkWording(
        codes.RANKED_BY,
        "Responses are ranked by {ranked_by}, and not by {subjects}",
        fix="To rank by another, pass `--columns score={subject}`.",
    ),
    Kind.OTHER_LIST_ATTRIBUTES: RemarkWording(
        codes.RANKED_BY,
        "Responses are ranked by {ranked_by}, and not by {subjects}",
        fix="To rank by another, pass `--columns scores={subject}`.",
    ),
    Kind.SCORES_DISAGREE: RemarkWording(
        codes.RANKED_BY,
        "The chosen response has the lower score, and is still taken as the better one",
        fix="Check those rows. Swap their sides if the scores are right.",
    ),
    Kind.NO_RANKING: RemarkWording(
        codes.ASSUMED_ORDER, "Nothing ranks the list {subject}, so it is taken as best first"
    ),
    Kind.UNUSED_RANKING: RemarkWording(
        codes.ASSUMED_ORDER,
        "The responses are taken as best first, and the numbers in {subjects} are not used",
        fix="Pass `--columns scores={subject}` if higher is better, or `--columns ranks={subject}` if lower is. If the "
        "list is sorted best first, say so with `--columns order=`.",
    ),
    Kind.CONVENTIONAL_ORDER: RemarkWording(
        codes.ASSUMED_ORDER, "The list {subject} is taken as best first, as in LLaMA-Factory", "info"
    ),
    Kind.SPLIT_AT_SENTENCE: RemarkWording(
        codes.GUESSED_PROMPT, "There is no prompt column, so the sentences that both sides share are the prompt", "info"
    ),
    Kind.SPLIT_INSIDE_SENTENCE: RemarkWording(
        codes.GUESSED_PROMPT, "There is no prompt column, so the first words that both sides share are the prompt"
    ),
    Kind.SPEAKER_MARKERS: RemarkWording(codes.SPEAKER_MARKERS, "Prompts with speaker markers are read as turns"),
    Kind.OPTIONS_ADDED: RemarkWording(codes.OPTIONS_ADDED, "The options in {subject} are listed after the question"),
    Kind.LATER_QUESTIONS: RemarkWording(
        codes.UNUSED_FIELD,
        "The column {subject} lists several questions, and only the first is asked",
        fix="To ask a later one, give the conversation up to it as messages.",
    ),
    Kind.ECHOED_PROMPT: RemarkWording(
        codes.ECHOED_PROMPT, "Every response begins with the prompt, and is kept as written"
    ),
    Kind.BLANK_RESPONSE: RemarkWording(codes.BLANK_RESPONSE, "A response is blank"),
}


def tally_findings(tally: Tally) -> Iterator[Finding]:
    """Rows that were dropped, guesses that were made, and fields that were left unused."""
    for reason, count in tally.dropped.items():
        is_harmless = reason in HARMLESS_DROPS or count < SMALL_SHARE * tally.read
        yield codes.ROWS_DROPPED(
            f"{count} of {tally.read} rows were dropped as {reason}; the first is {tally.first[reason]}.",
            severity="info" if is_harmless else "warning",
            fix=DROP_FIXES.get(reason),
        )
    without_prompt = tally.notes["no-prompt"]
    if without_prompt:
        yield codes.NO_PROMPT(
            f"{without_prompt} of {tally.read} rows have no prompt; the first is {tally.first['no-prompt']}."
        )
    for kind, subjects in tally.remarks.items():
        yield _remark_finding(Kind(kind), subjects, tally)


def _remark_finding(kind: Kind, subjects: dict[str, Occurrence], tally: Tally) -> Finding:
    wording = WORDINGS[kind]
    subject = next(iter(subjects))
    values = {"subjects": brief_list(subjects), "subject": subject, "ranked_by": brief_list(tally.ranked_by)}
    rows = max(occurrence["rows"] for occurrence in subjects.values())
    extent = f"{rows} of {tally.read} rows; the first is {subjects[subject]['first']}"
    severity = wording.severity
    if kind is Kind.BLANK_RESPONSE and rows < SMALL_SHARE * tally.read:
        severity = "info"
    if kind is Kind.ECHOED_PROMPT and rows >= max(MANY_ECHOES, tally.read / 2):
        severity = "warning"
    fix = wording.fix.format(**values) if wording.fix else None
    return wording.code(f"{wording.message.format(**values)} ({extent}).", severity=severity, fix=fix)
