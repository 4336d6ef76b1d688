"""Moving the points of messages from their own frames into another, at each message's stamp."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import (
    Array,
    Ints,
    floats_of,
    group_rows,
    is_null,
    nullable,
    to_numpy,
)
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.model.findings import counted
from thadam_ros.signals.geometry import rotate
from thadam_ros.signals.shapes import POSE_COLUMNS, TableShape
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.source.spool import NamedArrays
from thadam_ros.store.tables import StoredTable
from thadam_ros.tf.buffer import load_buffers
from thadam_ros.tf.lookup import Reach
from thadam_ros.tf.series import TfSeries, stamped_messages
from thadam_ros.timing.offsets import NO_STAMP, Moments, without_strays

log = logging.getLogger(__name__)

_PLACE = ("x", "y", "z")
_VIEWPOINT = ("vp_x", "vp_y", "vp_z")
_NORMAL = ("normal_x", "normal_y", "normal_z")


class Mover:
    """Looks up the pose of a table's messages in the frame `target`."""

    def __init__(
        self, source: Source, table: StoredTable, target: str, namespace: str | None
    ) -> None:
        if not (frame := TableShape(table.schema).frame):
            raise UsageError(f"{table.name} has no header.frame_id, so its frame is not known")
        self._frame = frame[0]
        self._source = source
        self._name = table.dataset
        self._target = target
        self._buffers = load_buffers(source, namespace)
        self._stamped = {own.key[:2]: own for own in stamped_messages(source, table)}
        self._series = {target: TfSeries(source, self._buffers, (target, target), Reach())}
        self._unknown = Counter[str]()
        self._has_moved = False

    def moved_types(self, types: Mapping[str, pa.DataType]) -> dict[str, pa.DataType]:
        """Those of points that are moved. A map's origin may be too far away for 32 bits."""
        if types and not all(
            name in types and not pa.types.is_list(types[name]) for name in _PLACE
        ):
            raise UsageError(f"the points of {self._name} have no x, y and z to move")
        wide = [*_PLACE, *(_VIEWPOINT if set(_VIEWPOINT) <= types.keys() else ())]
        return {name: pa.float64() if name in wide else kind for name, kind in types.items()}

    def poses(self, part: RunRows) -> Array:
        """A row for each of the `POSE_COLUMNS`, with NaN for a message whose lookup fails."""
        key = part.recording, part.run.number
        offsets = self._stamped[key].offsets("header")
        log_times = part.run.log_times(part.steady_times)
        stamps = without_strays(
            log_times, to_numpy(part.rows["_header_time"].cast(TIMESTAMP), NO_STAMP)
        )
        stamps = np.where(stamps == NO_STAMP, offsets.stamps_at(log_times), stamps)
        poses = np.full((len(POSE_COLUMNS), len(stamps)), np.nan)
        for (frame,), rows in group_rows(part.rows, [self._frame]):
            if series := self._series_of(frame):
                moments = Moments(log_times[rows], stamps[rows], offsets)
                asked = series.lookups_for(key, moments, self._name, is_obeyed=False)
                found = series.poses(key, asked)
                poses[:, rows] = [floats_of(found[name]) for name in POSE_COLUMNS]
            else:
                self._unknown[frame] += len(stamps[rows])
        self._has_moved |= bool(np.isfinite(poses[0]).any())
        return poses

    def _series_of(self, frame: str) -> TfSeries | None:
        if frame not in self._series and frame not in self._unknown:
            with suppress(UsageError):
                frames = self._target, frame
                self._series[frame] = TfSeries(self._source, self._buffers, frames, Reach())
        return self._series.get(frame)

    def conclude(self) -> None:
        """Say how many lookups failed. Raises if all did."""
        for series in self._series.values():
            series.conclude(needs_a_pose=not self._has_moved)
        for frame, count in self._unknown.items():
            why = f"{self._name} has {counted(count, 'message')} in {frame!r}, which TF lacks"
            if not self._has_moved:
                raise ThadamError(f"{why}; `thadam tf` shows the tree")
            log.warning("%s; those are left out", why)


def moved(points: NamedArrays, poses: Array, owners: Ints) -> NamedArrays:
    """Points, each moved by the pose of the message that it is from. A normal is only turned."""
    pose = poses[:, owners[:1]] if len(owners) and owners[0] == owners[-1] else poses[:, owners]
    result = dict(points)
    for names in (own for own in (_PLACE, _VIEWPOINT, _NORMAL) if set(own) <= points.keys()):
        with np.errstate(invalid="ignore"):
            turned = rotate(list(pose[3:]), [floats_of(points[name]) for name in names])
        for name, axis, shift in zip(names, turned, pose[:3], strict=True):
            result[name] = nullable(
                axis if names is _NORMAL else axis + shift, is_null(points[name])
            )
    return result
