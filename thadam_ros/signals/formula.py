"""Computing the operators of an expression, over values that are already side by side.

Null is unknown. It spreads through arithmetic and comparisons, while `and` and `or` give an answer
wherever the known side settles it. Values of Arrow's null type are of a type that is not known yet.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.model.arrays import (
    Array,
    floats_of,
    is_null,
    list_lengths,
    make_list,
    nanoseconds,
    nullable,
    offsets_of,
    owners_of,
    ranks_of,
    to_numpy,
)
from thadam_ros.model.columns import TIMESTAMP, FieldType
from thadam_ros.model.compare import compare, literal
from thadam_ros.model.constants import ConstantValue
from thadam_ros.model.times import SECOND
from thadam_ros.signals.calls import Angle, Call, Members, holds_numbers
from thadam_ros.signals.functions import FUNCTIONS, apply_function
from thadam_ros.signals.geometry import short_way
from thadam_ros.signals.history import exact_difference
from thadam_ros.signals.syntax import COMPARISONS, Applied, Literal, Node, Operation, Word

_ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power}
_KLEENE = {"and": pc.and_kleene, "or": pc.or_kleene, "not": pc.invert}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class Value(NamedTuple):
    """What a node is at each of some moments."""

    members: Members
    angles: Mapping[str, Angle] = {}
    fixed: ConstantValue | None = None
    """What it is throughout, if it is a literal or a constant."""

    @classmethod
    def always(cls, fixed: ConstantValue | None, count: int) -> Value:
        """A literal, or a value that is not known."""
        is_huge = isinstance(fixed, int) and abs(fixed) >= 2**63
        return cls({"": pa.repeat(float(fixed or 0) if is_huge else fixed, count)}, {}, fixed)

    def angle(self, member: str = "") -> Angle:
        """What a member is as an angle."""
        return self.angles.get(member) or self.angles.get("", Angle())


def compute(node: Node, count: int, given: Callable[[Node], Value | None]) -> Value:
    """`given` must know the signals, the names and the functions with a memory."""
    if value := given(node):
        return value
    if isinstance(node, Literal):
        return Value.always(node.value, count)
    if isinstance(node, Applied):
        value = compute(node.operand, count, given)
        for word in () if is_untyped(value) else node.functions:
            call = Call(value.members, pa.nulls(count, TIMESTAMP), angle=value.angle())
            angle = FUNCTIONS[word.text].angle(value.angle())
            value = Value({"": apply_function(word, call)}, {"": angle})
        return value
    assert isinstance(node, Operation)
    operands = [compute(own, count, given) for own in node.operands]
    if node.word.text in _ARITHMETIC:
        return _calculated(node.word, operands)
    for own in (own for own in operands if "" not in own.members):
        members = ", ".join(list(own.members)[:12])
        raise node.word.error(f"{node.word.text} is given several columns; add one of {members}")
    if node.word.text in _KLEENE:
        operate = partial(_connected, node.word)
    else:
        operate = partial(_compared, node.word, [own.fixed for own in operands])
    return Value({"": _by_element(operate, [own.members[""] for own in operands])})


def is_untyped(value: Value) -> bool:
    """Whether nothing is known of it, not even its type."""
    return any(own.type == pa.null() for own in value.members.values())


def _by_element(operate: Callable[..., pa.Array], operands: Sequence[pa.Array]) -> pa.Array:
    """A single value goes with each element of a list. A list that is too short is unknown."""
    lists = [own for own in operands if pa.types.is_list(own.type)]
    if not lists:
        plain = (
            own.dictionary_decode() if pa.types.is_dictionary(own.type) else own for own in operands
        )
        with np.errstate(all="ignore"):
            return operate(*plain)
    lengths = np.max([list_lengths(own) for own in lists], axis=0)

    def elements(values: pa.Array) -> pa.Array:
        if not pa.types.is_list(values.type):
            return values.take(owners_of(lengths))
        own = list_lengths(values)
        if np.array_equal(own, lengths):
            return values.flatten()
        places = np.repeat(offsets_of(own)[:-1], lengths) + ranks_of(lengths)
        return values.flatten().take(pa.array(places, mask=np.repeat(own != lengths, lengths)))

    results = _by_element(operate, list(map(elements, operands)))
    return make_list(lengths, results, np.all([is_null(own) for own in lists], axis=0))


def _calculated(word: Word, operands: Sequence[Value]) -> Value:
    """Column by column, where there are several, as in the difference of two positions."""
    if untyped := next(filter(is_untyped, operands), None):
        return Value(untyped.members)
    groups = [own.members for own in operands if "" not in own.members]
    if len(groups) > 1 and groups[0].keys() != groups[1].keys():
        left, right = (", ".join(list(own)[:8]) for own in groups)
        raise word.error(f"one side has {left}, and the other has {right}; name a column of each")
    members = {}
    angles = {}
    for name in groups[0] if groups else [""]:
        angles[name] = _angle_of(word, [own.angle(name) for own in operands if own.fixed is None])
        arrays = [own.members.get(name, own.members.get("")) for own in operands]
        members[name] = _by_element(partial(_arithmetic, word, angles[name]), arrays)
    return Value(members, angles)


def _angle_of(word: Word, angles: Sequence[Angle]) -> Angle:
    """A sum keeps the unit of its parts, and is a direction if either of them is."""
    if word.text not in "+-" or not angles:
        return Angle()
    turns = {own.turn for own in angles if own.wraps}
    if len(turns) > 1:
        raise word.error("one angle is in degrees and the other in radians; use @radians")
    return Angle(max(turns or [own.turn for own in angles]), bool(turns))


def _arithmetic(word: Word, angle: Angle, *operands: pa.Array) -> pa.Array:
    missing = np.any([is_null(own) for own in operands], axis=0)
    kinds = {own.type for own in operands}
    is_difference = word.text == "-" and len(operands) == 2
    if is_difference and all(map(pa.types.is_timestamp, kinds)):
        return nullable(exact_difference(*map(nanoseconds, operands)) / SECOND, missing)
    for kind in (kind for kind in kinds if not holds_numbers(kind)):
        hint = "; @number reads one from text" * (kind == pa.string())
        raise word.error(f"{word.text} needs numbers, and is given {FieldType.of(kind)}{hint}")
    if is_difference and kinds in ({pa.int64()}, {pa.uint64()}):
        return nullable(exact_difference(*map(to_numpy, operands)), missing)
    numbers = [np.zeros(len(missing)), *map(floats_of, operands)][-2:]
    results = _ARITHMETIC[word.text](*numbers)
    missing |= ~np.isfinite(results) & np.isfinite(numbers).all(axis=0)
    if word.text == "/":
        missing |= numbers[1] == 0
    is_turned = angle.wraps and is_difference
    return nullable(short_way(results, angle.turn) if is_turned else results, missing)


def _connected(word: Word, *operands: pa.Array) -> pa.Array:
    for own in (own for own in operands if own.type not in (pa.bool_(), pa.null())):
        kind = FieldType.of(own.type)
        raise word.error(
            f"{word.text} needs conditions, and is given {kind}; compare that, as in > 0"
        )
    return _KLEENE[word.text](*(own.cast(pa.bool_()) for own in operands))


def _compared(
    word: Word, fixed: Sequence[ConstantValue | None], left: pa.Array, right: pa.Array
) -> pa.Array:
    """NaN is unknown too. A literal is compared exactly, and in the precision of its column."""
    if pa.null() in (left.type, right.type):
        return pa.nulls(len(left), pa.bool_())
    test = COMPARISONS[word.text].replace("ne", "eq")
    missing = _is_unknown(left) | _is_unknown(right)
    try:
        if fixed[1] is not None:
            holds = _with_literal(left, test, fixed[1])
        elif fixed[0] is not None:
            holds = _with_literal(right, _MIRRORED.get(test, test), fixed[0])
        else:
            holds = _with_values(left, test, right)
    except ValueError as error:
        raise word.error(str(error)) from None
    return nullable(~holds if word.text == "!=" else holds, missing)


def _is_unknown(values: pa.Array) -> Array:
    return to_numpy(values.is_null(nan_is_null=True))


def _comparable(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):
        return values.cast(TIMESTAMP)
    return values.cast(pa.uint64()) if pa.types.is_decimal(values.type) else values


def _with_literal(values: pa.Array, test: str, value: ConstantValue) -> Array:
    if pa.types.is_timestamp(values.type) and type(value) in (int, float):
        return compare(values.cast(TIMESTAMP), test, int(Decimal(repr(value)) * SECOND))
    if isinstance(value, str) and value.isupper() and FieldType.of(values.type).is_number:
        raise ValueError("text cannot be compared with a number; write a constant with no quotes")
    return compare(_comparable(values), test, literal(value, FieldType.of(values.type)))


def _with_values(left: pa.Array, test: str, right: pa.Array) -> Array:
    kinds = [FieldType.of(own.type) for own in (left, right)]
    if kinds[0] != kinds[1] and not all(kind.is_number for kind in kinds):
        raise ValueError(f"{kinds[0]} cannot be compared with {kinds[1]}")
    if kinds[0].base in ("str", "bytes"):
        return compare(left, test, right)
    holds: Array = getattr(operator, test)(*(to_numpy(_comparable(own)) for own in (left, right)))
    return holds
