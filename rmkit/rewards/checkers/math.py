"""check:math: finds the values that an answer gives, and compares them with the reference's."""

from __future__ import annotations

import itertools
import re
import unicodedata
from typing import Any

from rmkit.errors import brief
from rmkit.rewards.checkers import answers
from rmkit.rewards.checkers.answers import DOUBT, NO_ANSWER, BadReference, Marking, compared, hedged
from rmkit.rewards.checkers.numbers import DECIMAL, FUNCTIONS, SCALES, in_digits, read_number, same_number
from rmkit.rewards.checkers.units import EVERYDAY_UNITS, REST_OF_UNIT, UNIT, Unit, read_unit, units_differ

SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"≤": r"\le ", "≥": r"\ge ", "⩽": r"\le ", "⩾": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "∪": r"\cup "}
    | {"∈": r"\in ", "≈": r"\approx ", "、": ",", "。": "."}
)
# Other spellings of the same mathematics, rewritten in this order.
SPELLINGS: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # Outside \text, these letters are factors. Later they could not be told from a unit.
        (r"(\\[dt]?frac\{\w+\}\{\w+\}) (?=(?![ckm]m|kg|ft|hr|lb|oz|ml|sq|in|or|of|to|is)[a-z]{2}\b)", r"\1"),
        (r"(?<=\d) (?=(?:abc?|[ab]c|xyz?|[xy]z)\b)", ""),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,)\s?(?=\d{3}(?!\d))", ","),
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-z])|\\!|\\?\$|(?<!\\)\\[()\[\]]|`", ""),
        (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
        (r"\*\*|^\*|\*$|\\(?:boxed|mathbf|boldsymbol)(?![a-z])", ""),
        (r"(?<!\\)\\[ ,;:]|\\q?quad|~|\s+", " "),
        (r"\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?", ""),
        (r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degree", "°"),
        (r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox) ?\{([^{}]*)\}", r" \1 "),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"(\\frac\{[^{}]*\}) ?(\w)", r"\1{\2}"),
        (r"_\{? ?\\(max|min) ?\}?", r"_{\1}"),
        (r"\\([lg]e)qslant", r"\\\1"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\%", "%"),
        (r"\\varnothing", r"\\emptyset"),
        (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"(?:√|\\?sqrt) ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"√", r"\\sqrt"),
        (rf"(?<![\\a-zA-Z{{])(?!sec\b(?! ?[(\\]))({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
        (r"\^\(([^()]*)\)", r"^{\1}"),
        (r"\^(-?\d+(?:\.\d+)?)", r"^{\1}"),
        (r" +", " "),
        (r" (?=\^)", ""),
        (r"^[ :]+|[ .,;]+$", ""),
        (r"^\{([^{}]*)\}$", r"\1"),
        (r"^\([A-E]\) (?=[-\d\\])", ""),  # the option's letter, as in AMC's solutions
        (r"(?i)^(?:about|approximately|exactly|\\approx) ", ""),
        (r"^(?:negative|minus) ", "-"),
        (r"^-?[1-9]\d{0,2}(?: \d{3})+(?![\d/])", lambda found: found[0].replace(" ", "")),
    )
]
WORD = re.compile(
    rf"(?<![\\a-zA-Z])(?!{FUNCTIONS}\b|and\b|or\b)(?:[A-Za-z][a-z]{{2,}}|is|of|to|so|So|it|It|be|At|at|we|We)\b"
    r"|[\u0400-\u1dff\u3040-\ud7af]"  # other scripts than Latin and Greek are never variables
)
LATEX_NAME = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}|_\{[^{}]*\}|\{[a-z]+\}|[a-z]+(?=[-+^])|(?<=[-+\d])[a-z]+")
FORMULA = r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\\)\$(?!\d[\d,.]* +[A-Za-z]{2})[^$\n]+\$(?!\d)"
TERM = rf"(?:\\?[$€£])?(?:{DECIMAL})|\\[a-z]+(?:\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})+|\\pi\b|π|√\d+"
MENTION = re.compile(
    rf"{FORMULA}|(?<![A-Za-z\d])(?:[b-z] ?[-+*/^] ?)?(?:[-−]|negative |minus )?(?:{TERM})"
    rf"(?:(?: ?[-+*/^×÷] ?| x |:|e-?| (?=\d+/\d)|(?=[\\π√]))(?:{TERM}))*"
    rf"(?:\\?%| percent\b|°|[a-z]\b| (?:{'|'.join([*SCALES, *EVERYDAY_UNITS])})s?\b)?"
)
ASIDE = re.compile(
    r"<<[^<>]*>>|(?<= )\((?!or\b)(?=[^()]*(?:[a-z]{3}|=))[^()\\]*\)|,? (?:and |but )?not (?:\$?\d[\d.]*)"
)
EXPLANATION = re.compile(r",? (?:because|since|which|as|given|where|when|for all|for any|for every)\b.*")
LISTING = re.compile(rf"(?:[\s,;/|*.?•()…-]|\b(?:and|or|it|is|either|{DOUBT})\b)*", re.IGNORECASE)
HEDGING = re.compile(rf"(?: \w+)?[,. (]+(?:or|to|(?:but )?(?:it )?{DOUBT})(?: \w+){{0,3}}[ *]*", re.IGNORECASE)
BOUND = re.compile(r"(?:\bnot|n't|\b(?:more|less|greater|fewer) than)(?: be| equal to)?[ *]*\Z")
SEPARATOR = re.compile(r"\\[{}]|\\begin|\\end|\\.|[(\[{}\])]|(?P<cut>[,;]|\b(?:and|or)\b)")
LABEL = re.compile(r"^[A-Za-z][a-z]{2,}(?: [a-z]+)* ?(?:[:=]| is )\s*")
ASSIGNED = re.compile(r"(?:[A-Za-z](?:_\w|_\{\w+\})? ?= ?)?(.*)")
TRAILING_UNIT = re.compile(r"(?<=[\d})a-z]) (?:(?:[a-z]{3,}|[ckm]m|kg|ft|(?<=[\d}] )m)(?:\^\{[23]\})? ?){1,3}$")
UNIT_OUTSIDE = re.compile(rf"((?:\\boxed\{{|\$|\\\(|\*\*)-?(?:{DECIMAL}))((?:\}}|\$|\\\)|\*\*){{1,3}})( °?{UNIT})")
UNIT_ATTACHED = re.compile(rf"(?<=\d)(?=[A-Za-z])(?={UNIT})")
VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
BARE_NUMBERS = re.compile(r"[\d.]+(?: [\d.]+)+$")
EXCLAMATION = re.compile(r"([a-z:] \$?[\d,.]*\d)!+(?=\s|\Z)")
CLOCK = re.compile(r"\d\d?:[0-5]\d")
IN_BASE = re.compile(r"([\dA-F.]+)_\{?(\d+)\}?")
# "Answer:" may open a worked solution, as it does for a base model, and "to find the answer:" always does.
WORKING_OPENER = re.compile(
    r"\A\W*answer\W*:\**(?=\s*(?:1[.)] |(?:\S+ ){4})(?s:.*?)\d ?= ?\W?\d)(?!(?s:.*?)\n\W*(?:explanation|reason|check))"
    r"|(?<=\bto )(?:find|get|calculate|compute|determine) the (?:final )?answer:",
    re.IGNORECASE,
)
LONGEST_LINE = 1000  # characters; only the end of a longer one is read
MOST_VALUES = 64
MOST_WORDS = 4  # of a reference that is a name, such as "no solution"


def check_math(references: list[str], text: str, prompt: str) -> Marking:
    """Whether the text ends on the value, or on all the values, of one of the references."""
    parts = answers.untagged(answers.without_echo(text, prompt))
    checks = []
    for reference in references:
        try:
            checks.append(_check(reference, parts, prompt))
        except BadReference as error:
            checks.append(answers.unreadable(error))
    return max(checks, key=lambda check: (check.correct is True, check.correct is None))


def _check(reference: str, parts: list[str], prompt: str) -> Marking:
    if (
        len(parts) == 1
        and len(parts[0]) < 2 * len(reference) + 20
        and _squeezed(parts[0]) == _squeezed(reference) != ""
    ):
        return compared(True, parts[0], reference)
    expected = _values(reference)
    if len(expected) == 1 and _is_prose(expected[0]) and len(mentions := MENTION.findall(reference)) == 1:
        expected = _values(mentions[0])
    if any(map(_is_prose, expected)):
        return _check_words(reference, expected, parts)
    if not expected or not all(map(_is_readable, expected)):
        if [_squeezed(said) for part in parts for said in answers.stated_answers(part)] == [_squeezed(reference)]:
            return compared(True, reference, reference)
        raise BadReference(f"{brief(reference)} cannot be read as mathematics")

    if "!" not in reference:
        parts = [EXCLAMATION.sub(r"\1.", part) for part in parts]
    unit = _unit(reference)
    if unit:  # then 2K and \boxed{2} K state one too
        parts = [UNIT_OUTSIDE.sub(r"\1\3\2", UNIT_ATTACHED.sub(" ", part)) for part in parts]
    is_number = len(expected) == 1 and _number(expected[0]) is not None
    said = [span for part in parts for span in _final_spans(part, prompt, is_number)]
    readings = [_values(span) for span in said]
    given = list(itertools.chain(*readings))
    if not given:
        return NO_ANSWER
    if len(given) > max(MOST_VALUES, len(expected)) or any(map(BARE_NUMBERS.match, given)):
        return hedged(said)
    if len(expected) == 1 and all(_same(expected[0], value) for value in dict.fromkeys(given)):
        # A value that is no plain number has lost its unit by now.
        return compared(not any(units_differ(unit, _unit(span)) for span in said), ", ".join(said), reference)
    if len(expected) > 1 or len(given) > 1:
        # The same list may be given twice, or one list be spread over several boxes.
        if all(_same_lists(expected, values, said) for values in readings) or _same_lists(expected, given, said):
            return compared(True, ", ".join(said), reference)
        if len(set(given)) > len(expected):
            return hedged(said)
    return compared(False, ", ".join(said), reference)


def _check_words(reference: str, expected: list[str], parts: list[str]) -> Marking:
    """A reference in words, such as a name, has to be given in the same words."""
    said = [span for part in parts for span in answers.stated_answers(part) or answers.sentences(part)[-1:]]
    correct = {_squeezed(value).lower() for span in said for value in _values(span)} == {
        _squeezed(value).lower() for value in expected
    }
    if not correct and any(len(value.split()) > MOST_WORDS for value in expected):
        raise BadReference(f"{brief(reference)} is prose with no final answer in \\boxed{{}} or after ####")
    return compared(correct, ", ".join(said), reference) if said else NO_ANSWER


def _tidy(text: str) -> str:
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", text)
    text = re.sub("(?<=[0-9])(?=[¼-¾⅐-⅞])", " ", text)
    text = in_digits(unicodedata.normalize("NFKC", text).translate(SYMBOLS))
    for pattern, replacement in SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _squeezed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", _tidy(text))


def _number(value: str) -> object:
    return read_number(ASSIGNED.sub(r"\1", value, count=1))


def _unit(span: str) -> Unit | None:
    text = _tidy(span)
    if number := read_number(ASSIGNED.sub(r"\1", text, count=1)):
        return number.unit
    trailing = TRAILING_UNIT.search(text)
    return read_unit(trailing[0]) if trailing and "rad" not in trailing[0] else None  # π radians is 180°


def _is_prose(value: str) -> bool:
    return not _number(value) and bool(WORD.search(LATEX_NAME.sub("", value)))


def _is_readable(value: str) -> bool:
    if _number(value):
        return True
    from rmkit.rewards.checkers import symbolic  # sympy takes a second to import, and plain numbers do without

    return symbolic.parse(value) is not None


def _values(span: str) -> list[str]:
    """The values that a span lists, without their labels and units."""
    text = _tidy(span)
    if read_number(text):
        return [text]
    text = EXPLANATION.sub("", re.sub(r" for all [a-z, ]+(?:\\in ?\\mathbb\{\w\})?", "", text)) or text
    if re.fullmatch(r"(?:[a-z] ?(?:=|\\in) ?)?\\\{(?:(?!\\[{}]|\\mid)[^|:])+\\\}", text):
        text = text.partition(r"\{")[2][:-2]
    values = []
    for piece in _split(text):
        value = LABEL.sub("", piece)
        if not _number(value):
            exact, _, rounded = value.partition(r"\approx")
            value = rounded if rounded and re.fullmatch(r"[A-Za-z ]*", exact) else exact
            value = value.strip() if WORD.match(value) else TRAILING_UNIT.sub("", value.strip())
        if r"\pm" in value.replace(r"\pmod", ""):
            signs = (("+", "-"), ("-", "+"))
            values += [value.replace(r"\pm", plus).replace(r"\mp", minus) for plus, minus in signs]
        else:
            values.append(value)
    return values


def _split(text: str) -> list[str]:
    """Cut at each comma, "and" and "or" outside brackets, but not at a thousands separator."""
    thousands = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
    if "(" not in text and "[" not in text:
        text = thousands.sub(lambda found: found[0].replace(",", ""), text)
    pieces = []
    depth = start = 0
    for token in SEPARATOR.finditer(text):
        depth += token[0] in ("(", "[", "{", r"\{", r"\begin")
        depth -= token[0] in (")", "]", "}", r"\}", r"\end")
        if token["cut"] and not depth:
            pieces.append(text[start : token.start()].strip())
            start = token.end()
    return list(filter(None, [*pieces, text[start:].strip()]))


def _final_spans(text: str, prompt: str, is_number: bool) -> list[str]:
    """The pieces of mathematics that the text ends on."""
    is_answer = _has_number if is_number else _has_mathematics
    text = WORKING_OPENER.sub("", text)
    if stated := answers.stated_answers(text, is_answer):
        return [span for said in stated for span in _spans(said, is_stated=True)]
    lines = [line[-LONGEST_LINE:] for line in answers.sentences(text)[-MOST_VALUES:]]
    lines = [line for line in lines if is_answer(line) and not line.endswith("?")]
    lines = [line for line in lines if len(line.split()) < 4 or line not in prompt]
    if not lines:
        return []
    # A list of candidates may run over several lines.
    bare = list(itertools.takewhile(_is_candidate, reversed(lines)))[::-1]
    if len(bare) > 1 and (len(bare) == len(lines) or len(bare) > 2):
        return [span for line in bare for span in MENTION.findall(line)]
    is_alternative = answers.ALTERNATIVE.match(lines[-1])
    last = " ".join(lines[-2:]) if is_alternative else lines[-1]
    return _spans(last, is_stated=False, known=set(re.findall(DECIMAL, prompt)))


def _has_number(text: str) -> bool:
    return bool(MENTION.search(text) or read_number(_tidy(text)))


def _has_mathematics(text: str) -> bool:
    return bool(MENTION.search(text)) or (bool(re.search(r"\w", text)) and not any(map(_is_prose, _values(text))))


def _is_candidate(line: str) -> bool:
    return "=" not in line and bool(MENTION.search(line)) and bool(LISTING.fullmatch(MENTION.sub("", line)))


def _spans(text: str, is_stated: bool, known: set[str] | None = None) -> list[str]:
    """The text itself if it is mathematics. Of a sentence, its result and whatever is listed along with that."""
    values = _values(text)
    if len(values) > MOST_VALUES or not any(map(_is_prose, values)):
        return [text]
    text = ASIDE.sub("", text)
    if is_stated:
        text = EXPLANATION.sub("", in_digits(text))
    mentions = list(MENTION.finditer(text))
    groups: list[list[str]] = []
    end = unit_end = 0
    for mention in mentions:
        if mention.end() <= unit_end:  # the exponent of m/s^2
            continue
        value = _with_unit(mention)
        unit_end = mention.start() + len(value)
        gap = text[end : mention.start()]
        end = mention.end()
        if BOUND.search(gap):
            continue
        if groups and re.fullmatch(r"[\w ]{0,20}(?:=|≈|\\approx)[ *]*", gap) and not re.search(r"\bor\b", gap):
            groups[-1][-1] = value
        elif groups and (LISTING.fullmatch(gap) or HEDGING.fullmatch(gap)):
            groups[-1].append(value)
        else:
            groups.append([value])
    if not groups:
        return []
    if len(groups) > 6 or re.search(r"\bor (?:more|less|fewer)\b", text[end : end + 20]):
        return [*itertools.chain(*groups), text[end:]]
    if is_stated:
        return groups[0]
    # "She earns $18 in 7 days" repeats the question's 7.
    bold = [group for group in groups if f"**{group[0]}" in text]
    new = [group for group in groups if not set(re.findall(DECIMAL, " ".join(group))) <= (known or set())]
    return (bold or new or groups)[-1]


def _with_unit(mention: re.Match[str]) -> str:
    """A plain number with the whole of its unit. After a formula, the same letters would be read as factors."""
    rest = REST_OF_UNIT.match(mention.string, mention.end())
    whole = mention[0] + (rest[0] if rest else "")
    return whole if whole == mention[0] or read_number(_tidy(whole)) else mention[0]


def _same(expected: str, given: str) -> bool:
    if expected == given:
        return True
    names = {value.partition("=")[0].strip() for value in (expected, given) if "=" in value}
    reference, answer = (read_number(ASSIGNED.sub(r"\1", value, count=1)) for value in (expected, given))
    if reference and answer:
        return len(names) < 2 and same_number(reference, answer)
    if answer and answer.unit and not VARIABLE.search(expected):  # beside a constant, N is no factor
        given = re.sub(rf" (?!deg|percent){UNIT}$", "", given)
    if CLOCK.fullmatch(expected) and CLOCK.fullmatch(given):  # as ratios, 4:30 would be 2:15
        return expected.lstrip("0") == given.lstrip("0")
    if (first := IN_BASE.fullmatch(expected)) and (second := IN_BASE.fullmatch(given)):
        return first.groups() == second.groups()
    if len(given) > 4 * len(expected) + 200:  # a model that repeats itself would keep the parser until the deadline
        return False
    if _is_prose(given) or re.search(r"[\d.] [\d.]", given):  # math-verify would multiply "3 4" out
        return False
    from rmkit.rewards.checkers import symbolic

    return symbolic.same(expected, given)


def _same_lists(expected: list[str], given: list[str], said: list[str]) -> bool:
    if len(expected) == len(given):
        left = list(given)
        for value in expected:
            match = next((other for other in left if _same(value, other)), None)
            if match is None:
                break
            left.remove(match)
        if not left:
            return True
    if len(expected) == 1 and all(map(_number, given)):
        point = re.fullmatch(r"(?:\([a-z, ]+\) ?= ?)?\((.*)\)", expected[0])
        coordinates = _split(point[1]) if point and not re.search(r"\bor\b", " ".join(said)) else []
        return len(coordinates) == len(given) and all(map(_same, coordinates, given))
    if not re.search(r"[<>]|\\[lg]e|\\cup", "".join(expected + given)) or any(map(_is_prose, given)):
        return False
    from rmkit.rewards.checkers import symbolic

    return symbolic.same_region(expected, given, is_union=not re.search(r"\band\b", " ".join(said)))
