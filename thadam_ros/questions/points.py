"""The points of clouds and laser scans as a table, in their own frame or in another."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.images.pixels import row_step
from thadam_ros.model.arrays import (
    Array,
    Ints,
    floats_of,
    keep_rows,
    list_lengths,
    make_list,
    nullable,
    offsets_of,
    owners_of,
    ranks_of,
    to_numpy,
)
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError, unread
from thadam_ros.model.findings import some_of
from thadam_ros.questions.output import Rows
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.columns import column_named
from thadam_ros.signals.shapes import TableShape
from thadam_ros.signals.validity import Validity
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.source.spool import NamedArrays
from thadam_ros.store.tables import StoredTable
from thadam_ros.tf.moving import Mover, moved

log = logging.getLogger(__name__)

MESSAGE_TIMES = ["_log_time", "_publish_time", "_header_time"]
_CLOUD_COLUMNS = ("height", "width", "point_step", "row_step", "is_bigendian")
_SCAN_COLUMNS = ("angle_min", "angle_increment", "range_min", "range_max", "ranges")
_FOXGLOVE_SCAN_COLUMNS = ("start_angle", "end_angle", "ranges")
ENVELOPE = (*MESSAGE_TIMES, "_recording", "_run", "cloud")
"""The columns that say which message a point is from."""
_DATATYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?"), 1))
_FIELD_PARTS = ("name", "offset", "datatype", "count")
_FOXGLOVE_FIELD_PARTS = ("name", "offset", "type")
_FOXGLOVE_DATATYPES = {1: 2, 2: 1, 3: 4, 4: 3, 5: 6, 6: 5, 7: 7, 8: 8}
"""ROS's number for each of Foxglove's, which has the unsigned ones first."""
_FOXGLOVE_POSE = (
    *(f"pose.position.{axis}" for axis in "xyz"),
    *(f"pose.orientation.{axis}" for axis in "xyzw"),
)
_POINTS_AT_ONCE = 2**18


class _Reader(NamedTuple):
    """How the messages of one kind give points."""

    columns: Sequence[str]
    types: dict[str, pa.DataType]
    points: Callable[[pa.RecordBatch, Ints], Iterator[tuple[Ints, NamedArrays]]]
    """Is given some rows and their numbers. Gives points, after the row that each is from."""


def is_scan(columns: Collection[str]) -> bool:
    """Whether these are the columns of a LaserScan, of ROS or of Foxglove."""
    return set(columns) >= set(_SCAN_COLUMNS) or set(columns) >= set(_FOXGLOVE_SCAN_COLUMNS)


def is_cloud(columns: Collection[str]) -> bool:
    """Whether these are the columns of a PointCloud2, or of Foxglove's PointCloud."""
    return set(columns) >= set(_CLOUD_COLUMNS) or "point_stride" in columns


def answer_points(source: Source, table: StoredTable, for_text: bool, mover: Mover | None) -> Rows:
    """Each selected message's points. A field that only some clouds have is null in the others.

    `for_text` gives a colour that is packed into a float as an integer, since many of those floats
    are NaN, whose bits no text keeps.
    """
    has_beams = is_scan(table.schema.names)
    reader = _scan_reader(table) if has_beams else _cloud_reader(source, table, for_text)
    times = [(name, TIMESTAMP) for name in MESSAGE_TIMES]
    types = mover.moved_types(reader.types) if mover else reader.types
    schema = pa.schema([*times, *source.key_fields, ("cloud", pa.int64()), *types.items()])

    def batches() -> Iterator[pa.RecordBatch]:
        frame = TableShape(table.schema).frame
        names = [*MESSAGE_TIMES, *reader.columns, *frame]
        frames: dict[str, None] = {}
        for part, numbers in _numbered(source, table, names):
            frames |= {name: None for own in frame for name in part.rows[own].unique().to_pylist()}
            poses = mover.poses(part) if mover else None
            for owners, values in reader.points(part.rows, numbers):
                columns = {
                    name: part.rows[name].take(owners) for name in (*MESSAGE_TIMES, "_recording")
                }
                columns |= {
                    "_run": pa.repeat(part.run.number, len(owners)),
                    "cloud": pa.array(numbers[owners]),
                }
                columns |= values if poses is None else moved(values, poses, owners)
                arrays = [columns[own.name].cast(own.type, safe=False) for own in schema]
                made = pa.RecordBatch.from_arrays(arrays, schema=schema)
                yield made if poses is None else keep_rows(made, np.isfinite(poses[0])[owners])
        if mover:
            mover.conclude()
        elif len(frames) > 1:
            listed = some_of(list(map(repr, frames)))
            log.warning("the points are in several frames, %s; --frame moves them into one", listed)

    return Rows(schema, batches())


def _numbered(
    source: Source, table: StoredTable, names: Sequence[str]
) -> Iterator[tuple[RunRows, Ints]]:
    """The selected messages, with each one's number in its recording, whatever is selected."""
    counts = Counter[str]()
    for part in source.runs(table, names):
        if (is_selected := source.spans[part.recording].holds(part.steady_times)).any():
            yield part.keep(is_selected), counts[part.recording] + np.flatnonzero(is_selected)
        counts[part.recording] += len(part.rows)


class _OwnPose:
    """Foxglove's points are relative to a pose in their frame, which may be left unset."""

    def __init__(self, table: StoredTable) -> None:
        self.columns = TableShape(table.schema).find(holds_numbers, *_FOXGLOVE_POSE)

    def of(self, rows: pa.RecordBatch) -> Array | None:
        """A column for each row, unless none of them moves its points."""
        poses = np.array([to_numpy(rows[name]) for name in self.columns], float)
        if not poses[:6].any():
            return None
        poses[6, ~poses[3:].any(axis=0)] = 1
        poses[3:] /= np.linalg.norm(poses[3:], axis=0)
        return poses

    def applied(self, rows: pa.RecordBatch, owners: Ints, points: NamedArrays) -> NamedArrays:
        """Some rows' points in their frame."""
        poses = self.of(rows)
        return points if poses is None else moved(points, poses, owners)


def _scan_reader(table: StoredTable) -> _Reader:
    """A beam with no valid range gives no point."""
    validity = Validity(table.schema, ["ranges"])
    has_intensities = "intensities" in table.schema.names
    is_foxglove = "start_angle" in table.schema.names
    pose = _OwnPose(table)

    def steps(scans: pa.RecordBatch) -> tuple[Array, Array]:
        """Each scan's first angle, and the angle between two beams."""
        if not is_foxglove:
            return floats_of(scans["angle_min"]), floats_of(scans["angle_increment"])
        first, last = floats_of(scans["start_angle"]), floats_of(scans["end_angle"])
        return first, (last - first) / np.maximum(list_lengths(scans["ranges"]) - 1, 1)

    def points(rows: pa.RecordBatch, _: Ints) -> Iterator[tuple[Ints, NamedArrays]]:
        step = max(_POINTS_AT_ONCE // max(int(list_lengths(rows["ranges"]).max()), 1), 1)
        for start in range(0, len(rows), step):
            scans = rows.slice(start, step)
            counts = list_lengths(scans["ranges"])
            ranges = floats_of(validity.measured(scans, "ranges").flatten())
            is_point = np.isfinite(ranges)
            owners = owners_of(counts)[is_point]
            beams = ranks_of(counts)[is_point]
            first, between = steps(scans)
            angles = first[owners] + beams * between[owners]
            axes = {"x": np.cos(angles), "y": np.sin(angles), "z": np.zeros(len(angles))}
            values = {name: pa.array(own * ranges[is_point]) for name, own in axes.items()}
            if has_intensities:
                lengths = list_lengths(scans["intensities"])
                places = nullable(offsets_of(lengths)[owners] + beams, (lengths != counts)[owners])
                values["intensity"] = scans["intensities"].flatten().take(places)
            yield owners + start, pose.applied(scans, owners, values)

    names = ["x", "y", "z", *["intensity"] * has_intensities]
    own = [*_FOXGLOVE_SCAN_COLUMNS, *pose.columns] if is_foxglove else _SCAN_COLUMNS
    columns = [*own, *validity.columns, *["intensities"] * has_intensities]
    return _Reader(columns, dict.fromkeys(names, pa.float32()), points)


class _PointField(NamedTuple):
    """One field of a cloud's points."""

    name: str
    offset: int
    dtype: np.dtype[Any]
    length: int


class _Clouds:
    """Gives a table's rows as PointCloud2 has them, although they may be Foxglove's."""

    def __init__(self, table: StoredTable) -> None:
        names = table.schema.names
        self._is_foxglove = "point_stride" in names
        parts = _FOXGLOVE_FIELD_PARTS if self._is_foxglove else _FIELD_PARTS
        self.described = [column_named(names, f"fields.{part}") or "" for part in parts]
        if not all(self.described):
            raise UsageError(
                f"{table.name} lacks some of the columns under `fields`; keep them all"
            )
        sizes = ["point_stride"] if self._is_foxglove else _CLOUD_COLUMNS
        self.columns = [*self.described, *sizes, "data"]

    def fields(self, row: dict[str, Any]) -> list[list[Any]]:
        """The `_FIELD_PARTS` of a row."""
        parts = [row[name] for name in self.described]
        if not self._is_foxglove:
            return parts
        names, offsets, types = parts
        return [names, offsets, list(map(_FOXGLOVE_DATATYPES.get, types)), [1] * len(names)]

    def sized(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row with the `_CLOUD_COLUMNS`. Raises ValueError."""
        if not self._is_foxglove:
            return row
        stride = row["point_stride"]
        size = len(row["data"] or b"")
        if size and (not stride or size % stride):
            raise ValueError(f"{size:,} bytes are not points of {stride:,} bytes")
        sizes = (1, size and size // stride, stride, size, False)
        return row | dict(zip(_CLOUD_COLUMNS, sizes, strict=True))


def _cloud_reader(source: Source, table: StoredTable, for_text: bool) -> _Reader:
    clouds = _Clouds(table)
    fields_of = partial(_fields, for_text=for_text)
    found: dict[str, tuple[np.dtype[Any], bool]] = {}
    pose = _OwnPose(table)
    is_posed = False
    for part in source.selected_runs(table, [*clouds.described, *pose.columns]):
        is_posed |= pose.of(part.rows) is not None
        for cloud in part.rows.select(clouds.described).to_pylist():
            for field in fields_of(*clouds.fields(cloud)):
                dtype, is_list = found.get(field.name, (field.dtype, False))
                found[field.name] = (
                    np.promote_types(dtype, field.dtype),
                    is_list or field.length > 1,
                )
    for axis in "xyz" if is_posed else ():
        found[axis] = np.promote_types(found.get(axis, ("f4",))[0], "f4"), False
    types = {name: pa.from_numpy_dtype(dtype) for name, (dtype, _) in found.items()}
    types = {name: pa.list_(kind) if found[name][1] else kind for name, kind in types.items()}

    def leave_out(what: str) -> None:
        source.problems.append(unread(None, f"{table.dataset}: {what}"))

    def points(rows: pa.RecordBatch, numbers: Ints) -> Iterator[tuple[Ints, NamedArrays]]:
        for row, number in enumerate(numbers):
            cloud = rows.select(clouds.columns).slice(row, 1).to_pylist()[0]
            fields = list(fields_of(*clouds.fields(cloud)))
            if len(fields) < len(cloud[clouds.described[0]]):
                leave_out("a field of an unknown type is left out")
            try:
                cloud = clouds.sized(cloud)
                count = cloud["height"] * cloud["width"]
                values = {field.name: _read(cloud, field) for field in fields} if count else {}
            except ValueError as error:
                leave_out(f"cloud {number} is left out: {error}")
                continue
            if values:
                values |= {
                    own: np.zeros((count, 1)) for own in "xyz" if is_posed and own not in values
                }
                columns = {n: _column(values.get(n), kind, count) for n, kind in types.items()}
                yield (
                    np.full(count, row),
                    pose.applied(rows.slice(row, 1), np.zeros(1, np.int64), columns),
                )

    return _Reader([*clouds.columns, *pose.columns], types, points)


def _fields(
    names: list[str], offsets: list[int], datatypes: list[int], counts: list[int], *, for_text: bool
) -> Iterator[_PointField]:
    """A name that is taken gets a suffix. Fields of no known type are left out."""
    taken = set(ENVELOPE)
    for name, offset, datatype, count in zip(names, offsets, datatypes, counts, strict=True):
        unique = name
        while unique in taken:
            unique += "_"
        taken.add(unique)
        if datatype in _DATATYPES:
            kind = _DATATYPES[datatype]
            is_colour = for_text and kind == "f4" and name in ("rgb", "rgba")
            yield _PointField(unique, offset, np.dtype("u4" if is_colour else kind), max(count, 1))


def _read(cloud: dict[str, Any], field: _PointField) -> Array:
    """A field's values, with a row for each point. Raises ValueError if they are not all there."""
    dtype = field.dtype.newbyteorder(">" if cloud["is_bigendian"] else "<")
    point_step = cloud["point_step"]
    data = bytes(cloud["data"] or b"")
    if field.offset + field.length * dtype.itemsize > point_step:
        raise ValueError(f"its field {field.name} does not fit in point_step")
    step = row_step(cloud["row_step"], cloud["height"], cloud["width"] * point_step, len(data))
    shape = (cloud["height"], cloud["width"], field.length)
    values: Array = np.ndarray(shape, dtype, data, field.offset, (step, point_step, dtype.itemsize))
    return values.astype(field.dtype).reshape(-1, field.length)


def _column(values: Array | None, kind: pa.DataType, count: int) -> pa.Array:
    if values is None:
        return pa.nulls(count, kind)
    flat = pa.array(values.ravel())
    if pa.types.is_list(kind):
        flat = make_list(np.full(count, values.shape[1]), flat)
    return flat.cast(kind, safe=False)
