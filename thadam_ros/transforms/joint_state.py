"""`joint_state`: flag joint arrays that disagree with their names or are not finite."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from pydantic import Field

from thadam_ros.model.arrays import Ints, Mask, any_leaf, list_lengths, owners_of, to_numpy
from thadam_ros.model.columns import FieldType
from thadam_ros.model.quality import Flag, Status, add_finding
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup


class JointStateOptions(StepOptions):
    """Flag joint states with mismatched arrays, repeated names or values that are not finite.

    A row that fails is `bad`, with the flag `INVALID` and the first of these reasons that applies:
    `joint_state_length_mismatch`, `duplicate_joint_name` or `joint_state_not_finite`. An array may
    be empty, null, or left out of the dataset. A message needs no names, but its arrays must then
    agree with each other.
    """

    name_field: str = Field("name", description="The column of joint names.")
    position_field: str = Field("position", description="The column of positions.")
    velocity_field: str = Field("velocity", description="The column of velocities.")
    effort_field: str = Field("effort", description="The column of efforts.")
    allow_nan: list[str] = Field(
        [],
        description="Columns that may hold NaN, which many drivers send for what they do not "
        "measure.",
    )


class JointState(Step):
    """Marks bad joint states, and passes every row on."""

    options_type = JointStateOptions
    reasons = {
        "joint_state_length_mismatch": "have the driver send empty arrays or full ones",
        "duplicate_joint_name": "give each joint a name of its own",
        "joint_state_not_finite": "have the driver send finite numbers",
    }

    def __init__(self, options: JointStateOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        arrays = {
            "position": options.position_field,
            "velocity": options.velocity_field,
            "effort": options.effort_field,
        }
        roles = {"name": options.name_field, **arrays}
        declared = {column.name for column in setup.columns}
        # A column that was left at its default name may be absent.
        present = {role: name for role, name in roles.items() if name != role or name in declared}
        for role, name in present.items():
            _check_type(role, name, setup.at(f"{role}_field"))
        if not present and not setup.checks.excused:
            setup.error("no joint array is declared; declare name and position, or set name_field")
        _check_allow_nan(options.allow_nan, arrays, setup)

        self._name_column = present.pop("name", None)
        self._allow_nan = {
            name: role in options.allow_nan or name in options.allow_nan
            for role, name in present.items()
        }

        self._columns_with_nan: set[str] = set()

    def remedy(self, reason: str) -> str | None:
        if reason == "joint_state_not_finite" and self._columns_with_nan:
            names = ", ".join(sorted(self._columns_with_nan))
            return f"if NaN means not measured, add {names} to allow_nan"
        return super().remedy(reason)

    def _joint_counts(self, rows: pa.RecordBatch) -> Ints:
        """How many joints each row has: one for each name or, with none, its longest array's."""
        longest = np.zeros(len(rows), np.int64)
        for name in self._allow_nan:
            longest = np.maximum(longest, list_lengths(rows[name]))
        if self._name_column is None:
            return longest
        named = list_lengths(rows[self._name_column])
        return np.where(named > 0, named, longest)

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        joint_counts = self._joint_counts(rows)
        mismatched = np.zeros(len(rows), bool)
        not_finite = np.zeros(len(rows), bool)
        for name, allow_nan in self._allow_nan.items():
            lists = rows[name]
            lengths = list_lengths(lists)
            mismatched |= (lengths > 0) & (lengths != joint_counts)
            numbers = to_numpy(lists.flatten().cast(pa.float64(), safe=False), np.nan)
            invalid = np.isinf(numbers) if allow_nan else ~np.isfinite(numbers)
            not_finite |= any_leaf(lists, invalid)
            if np.isnan(numbers[invalid]).any():
                self._columns_with_nan.add(name)
        rows = add_finding(
            rows, mismatched, Status.bad, Flag.INVALID, "joint_state_length_mismatch"
        )
        if self._name_column:
            repeated = _has_repeats(rows[self._name_column])
            rows = add_finding(rows, repeated, Status.bad, Flag.INVALID, "duplicate_joint_name")
        return add_finding(rows, not_finite, Status.bad, Flag.INVALID, "joint_state_not_finite")


def _check_type(role: str, name: str, setup: StepSetup) -> None:
    column = setup.column(name)
    if column is None:
        return
    if role == "name":
        wanted = FieldType("str", 1)
        fits = column.type == wanted
    else:
        wanted = FieldType("f64", 1)
        fits = column.type.is_number and column.type.depth == 1
    if not fits:
        setup.error(f"{name} is not a {wanted}; declare it as one")


def _check_allow_nan(words: list[str], arrays: dict[str, str], setup: StepSetup) -> None:
    """Report the words that are neither an array's role nor its column."""
    known = dict.fromkeys(word for role, name in arrays.items() for word in (role, name))
    for i, word in enumerate(words):
        if word not in known:
            setup.checks.at("allow_nan", i).unknown("joint array", word, known)


def _has_repeats(names: pa.Array) -> Mask:
    """For each row, whether its list holds some name twice."""
    rows_are_alike = len(names) > 2 and names[1:].equals(names[:-1])
    if rows_are_alike:
        return np.full(len(names), _has_repeats(names[:1])[0])
    encoded = names.flatten().dictionary_encode()
    null_code = len(encoded.dictionary)
    code_count = null_code + 1
    codes = to_numpy(encoded.indices, null_code)
    # Each (row, name) becomes one number, so that repeats sort next to each other.
    pairs = np.sort(owners_of(list_lengths(names)) * code_count + codes)
    repeated_pairs = pairs[1:][pairs[1:] == pairs[:-1]]
    repeated = np.zeros(len(names), bool)
    repeated[repeated_pairs // code_count] = True
    return repeated
