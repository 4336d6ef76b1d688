"""`joint_state`: flag joint arrays that disagree with their names or are not finite."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Mask, any_leaf, list_lengths, owners_of, to_numpy
from thadam_ros.model.columns import FieldType
from thadam_ros.model.quality import Flag, Status, mark
from thadam_ros.transforms.base import Step, StepContext, StepOptions, StepSetup


class JointStateOptions(StepOptions):
    kind: Literal["joint_state"]
    name_field: str = "name"
    position_field: str = "position"
    velocity_field: str = "velocity"
    effort_field: str = "effort"
    allow_nan: list[str] = []


class JointState(Step):
    options_type = JointStateOptions
    reasons = {
        "joint_state_length_mismatch": "have the driver send empty arrays or full ones",
        "duplicate_joint_name": "give each joint a name of its own",
        "joint_state_not_finite": "if NaN means not measured, add allow_nan: [effort]",
    }

    def __init__(self, options: JointStateOptions, setup: StepSetup) -> None:
        super().__init__(options, setup)
        declared = {column.name for column in setup.columns}
        roles = {
            r: getattr(options, f"{r}_field") for r in ("name", "position", "velocity", "effort")
        }
        present = {role: name for role, name in roles.items() if name != role or name in declared}
        for role, name in present.items():
            column = setup.at(f"{role}_field").column(name)
            wanted = FieldType("str" if role == "name" else "f64", 1)
            fits = (
                column is None
                or column.type == wanted
                or (role != "name" and column.type.is_number and column.type.depth == 1)
            )
            if not fits:
                setup.at(f"{role}_field").error(f"{name} is not a {wanted}; declare it as one")
        if not present and not setup.checks.excused:
            setup.error("no joint array is declared; declare name and position, or set name_field")
        self._names = present.pop("name", None)
        self._allow_nan = {
            name: role in options.allow_nan or name in options.allow_nan
            for role, name in present.items()
        }
        arrays = dict.fromkeys(word for pair in list(roles.items())[1:] for word in pair)
        for i, word in enumerate(options.allow_nan):
            if word not in arrays:
                setup.checks.at("allow_nan", i).unknown("joint array", word, arrays)

    def apply(self, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch:
        joints = list_lengths(rows[self._names]) if self._names else 0
        mismatched, not_finite = np.zeros((2, len(rows)), bool)
        for name, allow_nan in self._allow_nan.items():
            lengths, values = list_lengths(rows[name]), rows[name].flatten()
            mismatched |= (lengths > 0) & (lengths != joints)
            numbers = to_numpy(values.cast(pa.float64(), safe=False), np.nan)
            not_finite |= any_leaf(
                rows[name], np.isinf(numbers) if allow_nan else ~np.isfinite(numbers)
            )
        rows = mark(rows, mismatched, Status.bad, Flag.INVALID, "joint_state_length_mismatch")
        if self._names:
            repeated = _has_repeats(rows[self._names])
            rows = mark(rows, repeated, Status.bad, Flag.INVALID, "duplicate_joint_name")
        return mark(rows, not_finite, Status.bad, Flag.INVALID, "joint_state_not_finite")


def _has_repeats(names: pa.Array) -> Mask:
    if len(names) > 2 and names[1:].equals(names[:-1]):
        return np.full(len(names), _has_repeats(names[:1])[0])
    encoded = names.flatten().dictionary_encode()
    distinct = len(encoded.dictionary) + 1
    pairs = np.sort(
        owners_of(list_lengths(names)) * distinct + to_numpy(encoded.indices, distinct - 1)
    )
    repeated = np.zeros(len(names), bool)
    repeated[pairs[1:][pairs[1:] == pairs[:-1]] // distinct] = True
    return repeated
