"""UCUM units: as much of the grammar and as many of the atoms as robots report in."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from thadam_ros.model.arrays import Array
from thadam_ros.model.errors import nearest

_BASES = ("m", "s", "g", "rad", "K", "C", "cd", "mol", "bit")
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
    "bar": "100.kPa", "By": "8.bit",
}  # fmt: skip
_PLAIN = {
    "min": "60.s", "h": "60.min", "d": "24.h", "%": "/100", "[ppm]": "/1000000",
    "deg": "[pi].rad/180", "circ": "360.deg", "[g]": "980665.m/s2/100000", "atm": "101325.Pa",
    "[in_i]": "254.dm/1000", "[ft_i]": "12.[in_i]", "[mi_i]": "5280.[ft_i]", "[kn_i]": "1852.m/h",
    "[lb_av]": "45359237.g/100000", "[lbf_av]": "[lb_av].[g]", "[psi]": "[lbf_av]/[in_i]2",
}  # fmt: skip
_TEMPERATURES = {"Cel": (Fraction(1), "273.15"), "[degF]": (Fraction(5, 9), "459.67")}
_SPOKEN = {
    "degC": "Cel", "°C": "Cel", "degF": "[degF]", "°": "deg", "psi": "[psi]", "in": "[in_i]",
    "Nm": "N.m", "mAh": "mA.h", "Ah": "A.h", "Wh": "W.h", "rpm": "circ/min", "sec": "s",
}  # fmt: skip
_TOKEN = re.compile(r"[./()]|[^./()]+")
_MAX_LENGTH = 64


@dataclass(frozen=True)
class Unit:
    """A value in this unit is `value * scale + zero` in base units."""

    scale: Fraction = Fraction(1)
    powers: tuple[int, ...] = (0,) * len(_BASES)
    zero: Fraction = Fraction(0)

    def times(self, other: Unit, power: int) -> Unit:
        if other.zero:
            raise ValueError("Cel and [degF] cannot be part of a compound unit; use K")
        powers = tuple(a + b * power for a, b in zip(self.powers, other.powers, strict=True))
        return Unit(self.scale * other.scale**power, powers)


@dataclass(frozen=True)
class UnitConversion:
    multiplier: float
    divisor: float
    offset: float

    @classmethod
    def between(cls, source: str, target: str) -> UnitConversion:
        old, new = parse_unit(source), parse_unit(target)
        if old.powers != new.powers:
            raise ValueError(
                f"{source} cannot be converted to {target}; choose a unit of the same quantity"
            )
        ratio, offset = old.scale / new.scale, (old.zero - new.zero) / new.scale
        if not Fraction(1, 10**100) < ratio < 10**100:
            raise ValueError(f"{source} and {target} are too far apart; check their prefixes")
        # Dividing by 1000 is exact where multiplying by 0.001 is not.
        if max(ratio.numerator, ratio.denominator) < 2**32:
            return cls(ratio.numerator, ratio.denominator, float(offset))
        return cls(float(ratio), 1, float(offset))

    def __call__(self, values: Array) -> Array:
        scaled: Array = values * self.multiplier / self.divisor
        return scaled + self.offset if self.offset else scaled


def parse_unit(code: str) -> Unit:
    """Raises ValueError for what is not a known UCUM code."""
    if len(code) > _MAX_LENGTH:
        raise ValueError(f"a unit has at most {_MAX_LENGTH} characters; shorten it")
    tokens = _TOKEN.findall(re.sub(r"(?<=[^./(])\{[^{}]*\}", "", code))[::-1]
    if len(tokens) == 1 and (temperature := _temperature(tokens[0])):
        return temperature
    unit = _product(tokens)
    if tokens:
        raise ValueError(f"{code!r} is not a UCUM unit; check its brackets")
    return unit


def _product(tokens: list[str]) -> Unit:
    unit, operator = Unit(), tokens.pop() if tokens[-1:] == ["/"] else "."
    while True:
        unit = unit.times(_factor(tokens), 1 if operator == "." else -1)
        if not tokens or tokens[-1] not in "./":
            return unit
        operator = tokens.pop()


def _factor(tokens: list[str]) -> Unit:
    token = tokens.pop() if tokens else ""
    if token == "(":
        inner = _product(tokens)
        if not tokens or tokens.pop() != ")":
            raise ValueError("a bracket in the unit is not closed; close it")
        return inner
    if re.fullmatch(r"\{[^{}]*\}|[1-9][0-9]*", token):
        return Unit(Fraction(1 if token[0] == "{" else int(token)))
    match = re.fullmatch(r"(.*?)([+-]?[0-9]{1,2})?", token, re.DOTALL)
    assert match is not None
    return Unit().times(_temperature(match[1]) or _atom(match[1]), int(match[2] or 1))


def _prefixed(symbol: str, atoms: list[str]) -> tuple[Fraction, str] | None:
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
    degree, zero = _TEMPERATURES[found[1]]
    return Unit(found[0] * degree, _atom("K").powers, Fraction(zero) * degree)


def _atom(symbol: str) -> Unit:
    if symbol == "[pi]":
        return Unit(Fraction(math.pi))
    if symbol in _PLAIN:
        return parse_unit(_PLAIN[symbol])
    if (found := _prefixed(symbol, [*_BASES, *_METRIC])) is None:
        hint = _SPOKEN.get(symbol) or nearest(symbol, [*_BASES, *_METRIC, *_PLAIN, *_TEMPERATURES])
        remedy = f"did you mean {hint!r}?" if hint else "write a code like m/s2, N.m, deg or Cel"
        raise ValueError(f"{symbol!r} is not a UCUM unit; {remedy}")
    scale, name = found
    if name in _BASES:
        return Unit(scale, tuple(int(base == name) for base in _BASES))
    return Unit(scale).times(parse_unit(_METRIC[name]), 1)
