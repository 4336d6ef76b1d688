"""Writing where something went, for other tools: poses as a TUM file, and GPS fixes as GeoJSON."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Array, Ints, Mask, floats_of, is_null, split_rows, to_numpy
from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.model.findings import counted
from thadam_ros.model.times import LATEST, format_time
from thadam_ros.questions.output import KEY_METADATA, Rows
from thadam_ros.signals.calls import holds_numbers
from thadam_ros.signals.fixes import FIX_COLUMNS, have_fix
from thadam_ros.signals.geometry import are_unit
from thadam_ros.timing.holding import Holding

_POSES = (("position", "orientation"), ("translation", "rotation"))
_ROUGHLY_UNIT = 0.01
_CHOOSING = {"_recording": "--recording", "_run": "--run"}


def _sets_of(schema: pa.Schema, endings: Sequence[str]) -> list[list[str]]:
    """Each set of columns of numbers that differ only in having these endings."""
    names = {own.name.replace("_", "."): own.name for own in schema if holds_numbers(own.type)}
    starts = (
        found[1]
        for name in names
        if (found := re.fullmatch(rf"(.*\.|){re.escape(endings[0])}", name))
    )
    sets = ([names.get(start + ending, "") for ending in endings] for start in starts)
    return [own for own in sets if all(own)]


def _keys(schema: pa.Schema) -> list[str]:
    return [own.name for own in schema if own.metadata == KEY_METADATA or own.name in _CHOOSING]


def write_tum(rows: Rows, stream: BinaryIO) -> str:
    """The trajectory format that evo reads. Rows with no valid pose are left out."""
    found = [
        own
        for place, turn in _POSES
        for own in _sets_of(
            rows.schema, [*(f"{place}.{a}" for a in "xyz"), *(f"{turn}.{a}" for a in "xyzw")]
        )
    ]
    if len(found) != 1:
        raise UsageError("a .tum file holds one pose; name a pose or odometry topic, such as /odom")
    keys = _keys(rows.schema)
    if "_recording" in keys:
        raise UsageError("a .tum file holds one trajectory; choose it with --recording")
    seen: dict[tuple[str, ...], None] = {}
    count = 0
    left_out = 0
    for batch in filter(len, rows.batches):
        seen |= {key: None for key, _ in split_rows(batch, keys)}
        for name in (key for key, *own in zip(keys, *seen, strict=True) if len(set(own)) > 1):
            test = _CHOOSING.get(name, f'{{{name.removeprefix("_series.")}="..."}}')
            raise UsageError(f"a .tum file holds one trajectory; choose it with {test}")
        poses = np.stack([floats_of(batch[name]) for name in found[0]])
        is_pose = (
            np.isfinite(poses).all(axis=0)
            & are_unit(poses[3:], _ROUGHLY_UNIT)
            & ~is_null(batch["time"])
        )
        for time, pose in zip(
            to_numpy(batch["time"])[is_pose].tolist(), poses.T[is_pose].tolist(), strict=True
        ):
            stream.write(f"{Decimal(time).scaleb(-9):f} {' '.join(map(repr, pose))}\n".encode())
        count += int(is_pose.sum())
        left_out += int((~is_pose).sum())
    if left_out and not count:
        raise ThadamError("no row has a valid pose, so there is no trajectory to write")
    return counted(count, "pose") + f"; {counted(left_out, 'row')} had none" * bool(left_out)


def write_geojson(rows: Rows, stream: BinaryIO) -> str:
    """A feature for each stretch of fixes: a line, or a point if it has only one."""
    found = _sets_of(rows.schema, FIX_COLUMNS)
    if len(found) != 1:
        raise UsageError("a .geojson file holds one track; name a NavSatFix topic, such as /fix")
    count = 0
    stream.write(b'{"type":"FeatureCollection","features":[')
    for (_, named), parts in groupby(_stretches(rows, found[0]), itemgetter(0, 1)):
        stream.write(
            b',\n{"type":"Feature","geometry":{' if count else b'\n{"type":"Feature","geometry":{'
        )
        size, ends = _write_coordinates(((times, places) for *_, times, places in parts), stream)
        properties = json.dumps(
            named | {"start": format_time(ends[0]), "end": format_time(ends[1])}
        )
        stream.write(f'}},"properties":{properties}}}'.encode())
        count += size
    stream.write(b"\n]}\n")
    if not count:
        raise ThadamError("no row has a fix, so there is no track to write")
    return f"{count:,} fixes"


def _write_coordinates(
    parts: Iterator[tuple[Ints, Array]], stream: BinaryIO
) -> tuple[int, list[int]]:
    """Returns how many there were, and the first and the last time."""
    first = list(islice(parts, 2))
    is_point = sum(len(times) for times, _ in first) == 1
    stream.write(
        b'"type":"Point","coordinates":' if is_point else b'"type":"LineString","coordinates":['
    )
    count = 0
    for times, places in chain(first, parts):
        stream.write(
            b"," * bool(count) + json.dumps(places.tolist(), separators=(",", ":"))[1:-1].encode()
        )
        count += len(times)
    stream.write(b"" if is_point else b"]")
    return count, [int(first[0][0][0]), int(times[-1])]


def _stretches(
    rows: Rows, names: Sequence[str]
) -> Iterator[tuple[int, dict[str, str], Ints, Array]]:
    """Parts of lines, each after its line's number and keys. A place is a longitude first.

    A line ends at a gap, where the fix is lost or its altitude comes or goes, and at the date line.
    """
    keys = _keys(rows.schema)
    tracks: dict[tuple[str, ...], _Track] = defaultdict(_Track)
    number = 0
    for batch in filter(len, rows.batches):
        for key, own in split_rows(batch, keys):
            latitude, longitude, altitude = (floats_of(own[name]) for name in names)
            longitude = np.where((longitude > 180) & (longitude <= 360), longitude - 360, longitude)
            is_place = (
                have_fix(latitude, longitude) & (abs(latitude) <= 90) & (abs(longitude) <= 180)
            )
            sizes = is_place * (2 + np.isfinite(altitude))
            times = to_numpy(own["time"])
            begins = tracks[key].beginnings(times, sizes, longitude)
            places = np.stack([longitude, latitude, altitude], axis=1)
            named = {
                name.strip("_").removeprefix("series."): value
                for name, value in zip(keys, key, strict=True)
            }
            for start, end in pairwise([*np.union1d(0, np.flatnonzero(begins)), len(own)]):
                number += int(begins[start])
                if sizes[start]:
                    yield number, named, times[start:end], places[start:end, : sizes[start]]


class _Track:
    """What the last fix of one receiver was."""

    def __init__(self) -> None:
        self._holding = Holding()
        self._last = (0, LATEST, 0, 0.0)

    def beginnings(self, times: Ints, sizes: Ints, longitudes: Array) -> Mask:
        """Which of its next fixes are not joined to the one before."""
        time, limit, size, longitude = self._last
        limits = self._holding.limits(times, lambda cadence, _: cadence.is_steady(True))
        self._last = times[-1], limits[-1], sizes[-1], longitudes[-1]
        begins: Mask = np.diff(times, prepend=time) > np.append(limit, limits[:-1])
        begins |= np.diff(sizes, prepend=size) != 0
        begins |= np.abs(np.diff(longitudes, prepend=longitude)) > 180
        return begins
