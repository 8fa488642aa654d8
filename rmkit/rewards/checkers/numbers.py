"""Plain numbers as people write them, compared exactly and without sympy."""

from __future__ import annotations

import re
from fractions import Fraction
from typing import NamedTuple

from rmkit.rewards.checkers.units import UNIT, Unit, read_unit, units_differ

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}
NUMBER_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
SPELLED = re.compile(rf"\b(?:({_TENS.replace(' ', '|')})[- ](?=\w))?({'|'.join(NUMBER_WORDS)})\b", re.IGNORECASE)
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}
FUNCTIONS = r"(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi|mod|gcd|lcm)"
NOT_UNITS = r"(?:or|and|not|to|plus|minus|times|over|squared|cubed|factorial|half|halves|thirds?|pi|sqrt)"
DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
UNIT_WORD = rf"(?!{NOT_UNITS}\b)(?:[^\W\d_]{{2,}}|[mghsLNJWVKCFAΩ])\b(?:\^\{{?[23]\}}?)?\.?"
NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?P<currency>[€£¥₹]?)\ ?
    (?: (?:(?P<whole>\d+)(?:\ |(?=\\)))?
        (?:\\frac\{{(?P<top>-?\d+)\}}\{{(?P<bottom>\d+)\}} | (?P<over>\d+)\ ?/\ ?(?P<under>\d+))
      | (?P<decimal>{DECIMAL})(?:(?:[eE]|\ ?\\(?:times|cdot)\ ?10\^\{{?)(?P<exponent>[-+]?\d{{1,3}})\}}?)? )
    (?:st|nd|rd|th)? \ ?(?P<sign_after>%|percent\b|°[CFK]?|degrees?\b)?
    (?P<unit>(?:(?<=\ )(?={UNIT_WORD})(?-x:{UNIT}))?
    (?:(?:(?<=\ )|[ /]|(?=[a-z]{{2}})(?:(?=[ckm][mgl]\b)|(?=ft\b))){UNIT_WORD}){{0,5}})""",
    re.VERBOSE,
)
LONGEST_NUMBER = 4000  # Python converts no more digits than 4300
# A rounded answer needs more digits than a rounded reference, whose author chose how many matter.
ANSWER_DIGITS = 6
REFERENCE_DIGITS = 3


class Number(NamedTuple):
    """`value` is the number as written, and `factor` what a percent sign or "million" multiplies it by."""

    value: Fraction
    factor: Fraction = Fraction(1)
    last_place: Fraction | None = None  # of a decimal, which may be rounded
    unit: Unit | None = None


def in_digits(text: str) -> str:
    """The text with numbers below a hundred written in digits."""
    return SPELLED.sub(lambda found: str(sum(NUMBER_WORDS[word.lower()] for word in found.groups() if word)), text)


def read_number(text: str) -> Number | None:
    """The number that the whole text is, with any currency and unit."""
    found = NUMBER.fullmatch(text) if len(text) <= LONGEST_NUMBER else None
    if not found:
        return None
    last_place = None
    if found["decimal"]:
        power = Fraction(10) ** int(found["exponent"] or 0)
        value = Fraction(found["decimal"].replace(",", "")) * power
        if places := len(found["decimal"].partition(".")[2]):
            last_place = power / 10**places
    elif bottom := int(found["bottom"] or found["under"]):
        value = int(found["whole"] or 0) + Fraction(int(found["top"] or found["over"]), bottom)
    else:
        return None
    words = found["unit"].replace(".", "").split()
    factor = Fraction(1, 100) if found["sign_after"] in ("%", "percent") else Fraction(1)
    while words and words[0].lower() in SCALES:
        factor *= SCALES[words.pop(0).lower()]
    unit = read_unit(" ".join([found["currency"], found["sign_after"] or "", *words]).strip())
    return Number(-value if found["sign"] == "-" else value, factor, last_place, unit)


def same_number(reference: Number, answer: Number) -> bool:
    """50% is both 50 and 0.5, but it is not 0.5%. A decimal may be the rounding of a number whose digits never end."""
    if units_differ(reference.unit, answer.unit):
        return False
    if _same_scaled(reference, answer):
        return True
    if answer.factor > 1:  # "5 million" is not 5
        return False
    plain = Fraction(1)
    has_one_factor = plain in (reference.factor, answer.factor)
    return has_one_factor and _same_scaled(reference._replace(factor=plain), answer._replace(factor=plain))


def _same_scaled(reference: Number, answer: Number) -> bool:
    gap = abs(reference.value * reference.factor - answer.value * answer.factor)
    for rounded, other, digits in ((reference, answer, REFERENCE_DIGITS), (answer, reference, ANSWER_DIGITS)):
        if rounded.last_place is None:
            continue
        size = abs(rounded.value) / rounded.last_place
        never_ends = pow(10, other.value.denominator.bit_length(), other.value.denominator) != 0
        if never_ends and size >= 10 ** (digits - 1) and gap <= rounded.last_place * rounded.factor / 2:
            return True
        if size >= 10**15 and gap <= 8 * rounded.last_place * rounded.factor and rounded.last_place < 1e-8:
            return True  # a printed float, such as 0.30000000000000004
    return gap == 0
