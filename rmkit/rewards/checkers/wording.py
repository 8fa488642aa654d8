"""Where a line gives a reference, in whichever spelling of its words, its name or its date."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from rmkit.rewards.checkers.numbers import in_digits

_FILLERS = (
    "a an the of in on at to for from by with as and or is are was were be been it its s their his her your that this "
    "about approximately around roughly during between"
)
FILLERS = frozenset(_FILLERS.split())
_MONTHS = "january february march april may june july august september october november december"
MONTHS = _MONTHS.split()
ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
SYNONYMS = {month[:3]: month for month in MONTHS} | {word: str(number) for number, word in enumerate(ORDINALS, 1)}
SYNONYMS |= {"once": "1", "twice": "2", "sept": "september", "ave": "avenue", "mt": "mount", "ft": "feet"}
# Chinese, Japanese and Thai have no spaces, so each character counts as a word.
TOKEN = re.compile(
    r"[\u0e00-\u0e7f\u3040-\u9fff]|(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?(?:st|nd|rd|th)?"
    r"|(?:[^\W\d_\u3040-\u9fff]|[\u0900-\u0dff])+(?:\+\+|#)?"
)
ENDING = re.compile(r"(?<=[a-z]{4})(?:ings?|ions?|ism|ed|ies|ys?|es?|(?<=a)n(?:s|ism)?)$|(?<=[a-z]{2}[^s\d])s$")
ITEM_END = re.compile(r",(?!\d{3})|[;|/\n•、，]|\b(?:and|or)\b")
JOINED_NUMBERS = re.compile(r"\d[\d.]*(?: ?[-–/⁄:^x×] ?\d[\d.]*)+|(?<=\()-?[\d.]+(?:, ?-?[\d.]+)+(?=\))")
LIST_JOINT = re.compile(r",(?!\d{3})|[;&]|\b(?:and|or)\b")
YEAR = re.compile(r"(?:1\d|20)\d\d")
LETTERS_TO_RESPACE = 8
TITLES = r"(?:President|(?:Prime )?Minister|Sir|Dr\.?|General|Captain|Father|Professor|Senator)"
PERSON = re.compile(
    rf"(?:(?:[\w-]+ )*?(?:(?!(?:of|and|in|on)\b)[a-z]+|{TITLES}) )?(?P<name>[A-Z][\w.'-]*(?: [A-Z][\w.'-]*){{1,3}}?)"
    r"(?:,? (?:[JS]r\.?|[OCMK]BE))?"
)
_MONTH = rf"(?:{'|'.join(month[:3] for month in MONTHS)})[a-z]*\.?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
DATE = re.compile(
    rf"(?<![\d/.-])(?:(?:{_DAY} (?:of )?)?{_MONTH},? +(?:{_DAY},? +|of )?)?(?:1\d|20)\d\d(?![\w-]|\.\d)", re.IGNORECASE
)
FOOTNOTE = re.compile(rf"((?:{'|'.join(MONTHS)}) (?:{_DAY}, )?(?:1\d|20)\d\d)\d\b", re.IGNORECASE)


class Word(NamedTuple):
    key: str  # without case and accents
    start: int
    end: int
    is_name: bool


def plain_text(text: str) -> str:
    text = re.sub("[\u0300-\u036f*]", "", unicodedata.normalize("NFKD", text)).replace("’", "'")
    text = FOOTNOTE.sub(r"\1", text)
    return unicodedata.normalize("NFC", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", in_digits(text)))


def key_words(text: str, keep_fillers: bool = False) -> list[Word]:
    words = []
    for found in TOKEN.finditer(text):
        key = found[0].casefold()
        if key in FILLERS and not keep_fillers and not (key == "a" and found[0] == "A" and found.start()):
            continue
        if key[0].isalpha():
            key = SYNONYMS.get(key, key)
        else:
            key = re.sub(r"[,a-z]|\.0+$", "", key)
        words.append(Word(key, *found.span(), found[0][0].isupper()))
    return words


def same_word(first: Word, second: Word) -> bool:
    """An ending makes no difference, except to a short name: William is not Williams."""
    if first.key == second.key or first.key[:3] != second.key[:3]:
        return first.key == second.key
    if first.is_name and second.is_name and min(len(first.key), len(second.key)) < 8:
        return False
    return ENDING.sub("", first.key) == ENDING.sub("", second.key)


def find_matches(reference: str, line: str, asked: set[str]) -> Iterator[tuple[int, int]]:
    """Where the line gives the reference: its words in a row, a name without its middle, or most of a phrase."""
    reference = re.sub(r" \([^()]*\)", "", reference)
    keep_fillers = not key_words(reference)
    expected, words = key_words(reference, keep_fillers), key_words(line, keep_fillers)
    if not expected:
        return
    for index in range(len(words) - len(expected) + 1):
        run = words[index : index + len(expected)]
        if all(map(same_word, expected, run)):
            yield run[0].start, run[-1].end
    letters = "".join(word.key for word in expected)
    if letters.isalpha() and len(letters) >= LETTERS_TO_RESPACE:
        # Spaced otherwise: "back-flow", or "bySonu Nigamfor" in text that has lost its links.
        glued = f"(?:{'|'.join(sorted(FILLERS - {'a', 's', 'an'}))})?"
        for found in re.finditer(rf"(?<![a-z]){glued}({'[ .-]*'.join(letters)}){glued}(?![a-z])", line, re.IGNORECASE):
            yield found.span(1)
    yield from _names(reference, line, words)
    yield from _dates(reference, line)
    if len(expected) < 2 or any(_has_swapped(part, words) for part in _ordered_parts(reference)):
        return

    is_name = all(word.is_name for word in expected)
    new = [word for word in expected if word.key not in asked]
    if is_name or not new:
        new = expected
    width = len(expected) + 2 if is_name or any(word.key in MONTHS for word in expected) else 3 * len(expected) + 4
    for index, first in enumerate(words):
        if not any(same_word(first, word) for word in new):
            continue
        near = [word for word in words[index : index + width] if any(same_word(word, other) for other in new)]
        missing = [word for word in new if not any(same_word(word, other) for other in near)]
        is_essential = any(word.is_name or not word.key.isalpha() or word.key in ("no", "not") for word in missing)
        spare = len(new) // (4 if new[-1] in missing else 3)  # the last word tends to be the one that matters
        if not is_essential and len(missing) <= (0 if ITEM_END.search(reference) else spare):
            yield first.start, near[-1].end


def _ordered_parts(reference: str) -> list[list[Word]]:
    """The parts in which a number's place gives its meaning. "3 and 5" and "3 km and 5 km" are lists, and are none."""
    whole = key_words(reference)
    items = [item for item in map(key_words, LIST_JOINT.split(reference)) if item]
    labels = [word.key for word in whole if not _is_number(word)]
    has_bare_item = any(_is_number(one[-1]) and _is_number(other[0]) for one, other in pairwise(items))
    is_list = has_bare_item or len(set(labels)) < len(labels)
    return [*map(key_words, JOINED_NUMBERS.findall(reference)), *items, *([] if is_list else [whole])]


def _has_swapped(part: list[Word], words: list[Word]) -> bool:
    """Whether numbers have changed places while the words kept theirs, as in 2/1 for 1/2."""
    expected = [word.key for word in part if _is_number(word)]
    if len(expected) < 2:
        return False
    words = [word for word in words if word.key not in ("over", "out")]  # a slash, in words
    part = [word for word in part if any(same_word(word, other) for other in words)]
    orders = []
    for index in range(len(words) - len(part) + 1):
        run = words[index : index + len(part)]
        if all(_is_number(one) or same_word(one, other) for one, other in zip(part, run, strict=True)):
            orders.append([word.key for word in run if _is_number(word)])
    orders = [order for order in orders if sorted(order) == sorted(expected)]
    return bool(orders) and not any(order == expected or _is_one_date(order, expected) for order in orders)


def _is_one_date(first: list[str], second: list[str]) -> bool:
    """A year may stand anywhere, and so may a day that cannot be a month."""
    years = list(filter(YEAR.fullmatch, first))
    if len(years) != 1:
        return False
    has_clear_day = len(first) == 3 and sum(0 < float(number) <= 12 for number in first) == 1
    return has_clear_day or first.index(years[0]) != second.index(years[0])


def _is_number(word: Word) -> bool:
    return word.key.lstrip("-")[0].isdecimal()


def _dates(reference: str, line: str) -> Iterator[tuple[int, int]]:
    """Where the line gives the reference's date, perhaps without its day or month, and contradicts none of it."""
    expected = DATE.fullmatch(re.sub(r"(?i)^(?:in|on) ", "", reference))
    for found in DATE.finditer(line) if expected else ():
        parts = [{word.key for word in key_words(date[0])} for date in (found, expected) if date]
        has_day_elsewhere = len(parts[0]) == 1 and re.search(rf"\b(?=[A-Z])(?i:{_MONTH}) \d", line)
        if parts[0] <= parts[1] and not has_day_elsewhere:
            yield found.span()


def _names(reference: str, line: str, words: list[Word]) -> Iterator[tuple[int, int]]:
    """Where the line gives the name that the reference ends in, without its title or with other middle names."""
    found = PERSON.fullmatch(reference)
    if not found:
        return
    first, *middle, last = key_words(found["name"], keep_fillers=True)
    for index, word in enumerate(words):
        if word.key != last.key:
            continue
        for start in range(max(index - 3, 0), index):
            between = words[start + 1 : index]
            is_one_name = re.fullmatch(r"[\w .'\"“”-]+", line[words[start].start : word.end])
            initials = [[name.key[0] for name in names] for names in (middle, between)]
            is_compatible = not middle or not between or initials[0] == initials[1]
            if (
                is_one_name
                and _same_first_name(words[start], first)
                and is_compatible
                and all(w.is_name for w in between)
            ):
                yield words[start].start, word.end


def _same_first_name(first: Word, second: Word) -> bool:
    """Before the same surname, Will is William and J. is John."""
    short, long = sorted((first.key, second.key), key=len)
    return short == long or (
        first.is_name and long.startswith(short) and (len(short) == 1 or len(long) - len(short) > 1)
    )


def has_any(text: str, words: list[Word]) -> bool:
    return any(same_word(word, other) for word in key_words(text) for other in words)
