"""UCUM units: as much of the grammar and as many of the atoms as robots report in."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from thadam_ros.model.arrays import Array
from thadam_ros.model.errors import nearest

_BASES = ("m", "s", "g", "rad", "K", "C", "cd", "mol", "bit", "B", "Np")
"""Bels and nepers are logarithms, so they convert only to their own multiples."""
_PREFIXES = {
    **{prefix: 3 * power for power, prefix in enumerate("kMGTPEZY", 1)},
    **{prefix: -3 * power for power, prefix in enumerate("munpfazy", 1)},
    "h": 2,
    "da": 1,
    "d": -1,
    "c": -2,
}
_METRIC = {
    "Hz": "/s", "N": "kg.m/s2", "Pa": "N/m2", "J": "N.m", "W": "J/s", "A": "C/s", "V": "J/C",
    "F": "C/V", "Ohm": "V/A", "S": "/Ohm", "Wb": "V.s", "T": "Wb/m2", "H": "Wb/A", "G": "dT/1000",
    "sr": "rad2", "lm": "cd.sr", "lx": "lm/m2", "l": "dm3", "L": "dm3", "t": "1000.kg",
    "bar": "100.kPa", "By": "8.bit", "Bd": "/s", "Bq": "/s", "Gy": "J/kg", "Sv": "J/kg",
    "cal": "4184.mJ", "m[Hg]": "133322.Pa",
}  # fmt: skip
_NON_METRIC = {
    "min": "60.s", "h": "60.min", "d": "24.h", "%": "/100", "[ppm]": "/1000000",
    "wk": "7.d", "[ppb]": "/1000000000", "gon": "9.deg/10", "[nmi_i]": "1852.m",
    "deg": "[pi].rad/180", "circ": "360.deg", "[g]": "980665.m/s2/100000", "atm": "101325.Pa",
    "[in_i]": "254.dm/1000", "[ft_i]": "12.[in_i]", "[mi_i]": "5280.[ft_i]", "[kn_i]": "1852.m/h",
    "[lb_av]": "45359237.g/100000", "[lbf_av]": "[lb_av].[g]", "[psi]": "[lbf_av]/[in_i]2",
}  # fmt: skip
_TEMPERATURES = {"Cel": (Fraction(1), "273.15"), "[degF]": (Fraction(5, 9), "459.67")}
_COMMON_SPELLINGS = {
    "degC": "Cel", "°C": "Cel", "degF": "[degF]", "°": "deg", "psi": "[psi]", "in": "[in_i]",
    "Nm": "N.m", "mAh": "mA.h", "Ah": "A.h", "Wh": "W.h", "rpm": "circ/min", "sec": "s",
}  # fmt: skip
_TOKEN = re.compile(r"[./()]|[^./()]+")
_ANNOTATION_SUFFIX = re.compile(r"(?<=[^./(])\{[^{}]*\}")
_MAX_LENGTH = 64
_MAX_RATIO = 10**100
_MAX_EXACT_FACTOR = 2**32


@dataclass(frozen=True)
class Unit:
    """A unit in terms of the base units, of which it has these `powers`.

    A value in this unit is `value * scale + zero` in base units.
    """

    scale: Fraction = Fraction(1)
    powers: tuple[int, ...] = (0,) * len(_BASES)
    zero: Fraction = Fraction(0)

    def times(self, other: Unit, power: int) -> Unit:
        """This unit multiplied by `other` to the given power."""
        if other.zero:
            raise ValueError("Cel and [degF] cannot be part of a compound unit; use K")
        pairs = zip(self.powers, other.powers, strict=True)
        powers = tuple(mine + theirs * power for mine, theirs in pairs)
        return Unit(self.scale * other.scale**power, powers)


@dataclass(frozen=True)
class UnitConversion:
    """Turns values in one unit into another, as `value * multiplier / divisor + offset`."""

    multiplier: float
    divisor: float
    offset: float

    @classmethod
    def between(cls, source: str, target: str) -> UnitConversion:
        """The conversion between two UCUM codes. Raises ValueError if there is none."""
        old = parse_unit(source)
        new = parse_unit(target)
        if old.powers != new.powers:
            raise ValueError(
                f"{source} cannot be converted to {target}; choose a unit of the same quantity"
            )
        ratio = old.scale / new.scale
        offset = (old.zero - new.zero) / new.scale
        if not Fraction(1, _MAX_RATIO) < ratio < _MAX_RATIO:
            raise ValueError(f"{source} and {target} are too far apart; check their prefixes")
        # Dividing by 1000 is exact where multiplying by 0.001 is not.
        if max(ratio.numerator, ratio.denominator) < _MAX_EXACT_FACTOR:
            return cls(ratio.numerator, ratio.denominator, float(offset))
        return cls(float(ratio), 1, float(offset))

    def __call__(self, values: Array) -> Array:
        scaled: Array = values * self.multiplier / self.divisor
        return scaled + self.offset if self.offset else scaled


def parse_unit(code: str) -> Unit:
    """The unit that a UCUM code names. Raises ValueError for what is not a known code."""
    if len(code) > _MAX_LENGTH:
        raise ValueError(f"a unit has at most {_MAX_LENGTH} characters; shorten it")
    tokens = _TOKEN.findall(_ANNOTATION_SUFFIX.sub("", code))
    tokens.reverse()  # The parser pops them from the end.
    if len(tokens) == 1:
        temperature = _temperature(tokens[0])
        if temperature:
            return temperature
    unit = _product(tokens)
    if tokens:
        raise ValueError(f"{code!r} is not a UCUM unit; check its brackets")
    return unit


def _product(tokens: list[str]) -> Unit:
    """Consume factors joined by `.` and `/`. The first may have a `/` before it."""
    unit = Unit()
    operator = "."
    if tokens and tokens[-1] == "/":
        operator = tokens.pop()
    while True:
        unit = unit.times(_factor(tokens), 1 if operator == "." else -1)
        if not tokens or tokens[-1] not in "./":
            return unit
        operator = tokens.pop()


def _factor(tokens: list[str]) -> Unit:
    """Consume a product in brackets, an annotation, a number, or a symbol and its exponent."""
    token = tokens.pop() if tokens else ""
    if token == "(":
        inner = _product(tokens)
        if not tokens or tokens.pop() != ")":
            raise ValueError("a bracket in the unit is not closed; close it")
        return inner
    if re.fullmatch(r"\{[^{}]*\}", token):
        return Unit()
    if re.fullmatch(r"[1-9][0-9]*", token):
        return Unit(Fraction(int(token)))
    match = re.fullmatch(r"(.*?)([+-]?[0-9]{1,2})?", token, re.DOTALL)
    assert match is not None
    symbol, exponent = match.groups()
    unit = _temperature(symbol)
    if unit is None:
        unit = _atom(symbol)
    return Unit().times(unit, int(exponent or 1))


def _prefixed(symbol: str, atoms: list[str]) -> tuple[Fraction, str] | None:
    """The scale of a symbol's prefix, if any, and its atom; None if that is not in `atoms`."""
    if symbol in atoms:
        return Fraction(1), symbol
    for prefix, power in _PREFIXES.items():
        if symbol.startswith(prefix) and symbol[len(prefix) :] in atoms:
            return Fraction(10) ** power, symbol[len(prefix) :]
    return None


def _temperature(symbol: str) -> Unit | None:
    found = (Fraction(1), symbol) if symbol in _TEMPERATURES else _prefixed(symbol, ["Cel"])
    if found is None:
        return None
    scale, name = found
    degree, zero = _TEMPERATURES[name]
    return Unit(scale * degree, _atom("K").powers, Fraction(zero) * degree)


def _atom(symbol: str) -> Unit:
    if symbol == "[pi]":
        return Unit(Fraction(math.pi))
    if symbol in _NON_METRIC:
        return parse_unit(_NON_METRIC[symbol])
    found = _prefixed(symbol, [*_BASES, *_METRIC])
    if found is None:
        raise ValueError(
            f"{symbol!r} is not among the UCUM units that are known here; {_remedy(symbol)} "
            f"To keep it as a label, write '{{{symbol}}}'"
        )
    scale, name = found
    if name in _BASES:
        return Unit(scale, tuple(int(base == name) for base in _BASES))
    return Unit(scale).times(parse_unit(_METRIC[name]), 1)


def _remedy(symbol: str) -> str:
    """What to write in place of an unknown symbol."""
    hint = _COMMON_SPELLINGS.get(symbol)
    if hint is None:
        hint = nearest(symbol, [*_BASES, *_METRIC, *_NON_METRIC, *_TEMPERATURES])
    return f"did you mean {hint!r}?" if hint else "write a code like m/s2, N.m, deg or Cel."
