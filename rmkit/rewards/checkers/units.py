"""The unit after a number, in whichever spelling. Any other word there only says what was counted."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

# The spellings of each unit, and what it is made of. The first spelling of one that is made of nothing is a base.
_EVERYDAY = (
    "m meter metre;g gram;s sec second;min minute;h hr hour;day;week;month;yr year;cent;dollar;inch inche;ft foot feet;"
    "yd yard;mi mile;lb;oz ounce;mm millimeter millimetre=m 10^-3;cm centimeter centimetre=m 10^-2;"
    "km kilometer kilometre=m 10^3;mg milligram=g 10^-3;kg kilogram=g 10^3;l liter litre=m^3 10^-3;"
    "ml milliliter=l 10^-3"
)
# C and F are also degrees, which nothing in an answer tells from coulombs and farads.
_OTHERS = (
    "K kelvin;C coulomb celsius centigrade;F farad fahrenheit;mol mole;rad radian;deg degree;percent;euro;am;pm;"
    "eV electronvolt;cal calorie;atm;psi;gal gallon;L=l;cc=ml;mph=mi h^-1;kph kmph=km h^-1;Hz hertz=s^-1;"
    "N newton=kg m s^-2;J joule=N m;Nm=J;W watt=J s^-1;Wh=W h;Pa pascal=N m^-2;A amp ampere=C s^-1;V volt=J C^-1;"
    "Ω ohm=V A^-1"
)
PREFIXES = {("G", "giga"): 9, ("M", "mega"): 6, ("k", "kilo"): 3, ("m", "milli"): -3, ("μ", "micro"): -6}
PREFIXES |= {("n", "nano"): -9}
PREFIXED = ("m", "g", "s", "L", "mol", "eV", "cal", "Hz", "N", "J", "W", "Wh", "Pa", "C", "F", "A", "V", "Ω")
EVERYDAY_UNITS = [name for entry in _EVERYDAY.split(";") for name in entry.partition("=")[0].split()]

Powers = frozenset[tuple[str, int]]  # of base units and of 10, so that N m is J


def _product(factors: list[tuple[Powers, int]]) -> Powers:
    total: Counter[str] = Counter()
    for powers, exponent in factors:
        total.update({base: power * exponent for base, power in powers})
    return frozenset((base, power) for base, power in total.items() if power)


def _table() -> dict[str, Powers]:
    table: dict[str, Powers] = {"10": frozenset({("10", 1)})}
    for entry in f"{_EVERYDAY};{_OTHERS}".split(";"):
        spellings, _, definition = entry.partition("=")
        symbol, *names = spellings.split()
        parts = [part.partition("^") for part in definition.split()]
        powers = _product([(table[name], int(power or 1)) for name, _, power in parts]) or frozenset({(symbol, 1)})
        table |= dict.fromkeys([symbol, *names], powers)
        for (letter, word), exponent in PREFIXES.items() if symbol in PREFIXED else ():
            multiple = _product([(powers, 1), (table["10"], exponent)])
            table |= {word + name: multiple for name in names}
            if letter.islower() or symbol not in ("m", "g", "s", "L"):  # ML and Mg are more often ml and mg
                table[letter + symbol] = multiple
    del table["10"]
    return table


UNITS = _table()
TEMPERATURES = frozenset(UNITS[name] for name in "KCF")
MONEY = frozenset(UNITS[name] for name in ("dollar", "cent", "euro"))
NO_FACTOR = re.compile(r"[CFKNW]|(?:day|week|month|year)s?")  # perhaps, as in 12 g C, 45° N and 8 hour days
SIGNS = str.maketrans({"°": " degree ", "%": " percent ", "€": " euro "})
EXPONENTS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cubed": 3}
_NAME = "|".join(name if len(name) < 3 else f"(?i:{name}s?)" for name in sorted(UNITS, key=len, reverse=True))
_POWER = r"(?:\$?\^\{?-?\d\}?\$?|⁻?[¹²³]|(?<=[a-z])[23]\b| (?:squared?|cubed)\b(?! (?:[ckm]?m|f[eo]*t|inch)))"
_FACTOR = rf"(?:(?:square|sq\.?|cubic) )?(?:{_NAME}|hrs|yrs|lbs|hourly)(?![A-Za-z'’])(?:{_POWER}|(?!\d))"
_PER = r"(?:per|(?:in )?an?|each|every)"
_JOINT = rf"(?: ?(?:/|·|\\cdot) ?| {_PER} |[ -])"
UNIT = rf"{_FACTOR}(?:{_JOINT}{_FACTOR}){{0,4}}"
REST_OF_UNIT = re.compile(rf"{_POWER}?(?:(?:{_JOINT}| ?°|(?<=°)){_FACTOR}){{0,5}}")
PIECE = re.compile(rf"(?P<exponent>(?<=[a-z^{{])-?\d)|(?P<per>/|\b{_PER}\b)|[^\W\d_]+")
# Other spellings of the same unit, rewritten in this order.
SPELLINGS = (
    (r"\\cdot", " "),
    (r"^ ?in\.?(?= ?(?:[/^]|$))", "inch"),
    (r"(?i)\bdeg(?:rees?)? +(?=(?:[CFK]|celsius|centigrade|fahrenheit|kelvin)\b)", ""),
    (r"\bhourly", "per hour"),
    (r"\bsquare$", "squared"),
)


class Unit(NamedTuple):
    """`loosely` holds what it may also stand for: miles a day for miles, and degrees for a temperature."""

    powers: Powers
    loosely: frozenset[Powers] = frozenset()


def read_unit(text: str) -> Unit | None:
    """The unit that the text begins with, if it is a known one."""
    text = text.translate(SIGNS)
    for pattern, replacement in SPELLINGS:
        text = re.sub(pattern, replacement, text)
    loosely: set[Powers] = set()
    factors: list[tuple[Powers, int]] = []
    sign = exponent = 1
    is_how_often = False
    for piece in PIECE.finditer(text):
        word = piece[0].lower()
        if piece["per"]:
            sign = -1
        elif word in ("square", "sq", "cubic"):
            exponent = EXPONENTS[word]
        elif factors and (piece["exponent"] or word in EXPONENTS):
            factors[-1] = (factors[-1][0], factors[-1][1] * int(piece["exponent"] or EXPONENTS[word]))
        elif powers := UNITS.get(piece[0]) or UNITS.get(word) or (len(word) > 2 and UNITS.get(word.removesuffix("s"))):
            if factors and sign > 0 and NO_FACTOR.fullmatch(piece[0]):
                loosely.add(_product(factors))
            factors.append((powers, sign * exponent))
            exponent = 1
            is_how_often |= sign < 0 and (len(word) > 2 or word == "hr")
        else:
            break
    amount = _product([factor for factor in factors if factor[1] > 0])
    if not amount:
        return None
    if is_how_often or amount in MONEY:
        loosely.add(amount)
    return Unit(_product(factors), TEMPERATURES if amount == UNITS["deg"] else frozenset(loosely))


def units_differ(first: Unit | None, second: Unit | None) -> bool:
    """Whether both are known, and neither can stand for the other."""
    if not (first and second):
        return False
    return first.powers not in (second.powers, *second.loosely) and second.powers not in first.loosely
