"""Which GPS fixes are real, and the origin that a recording's first real one gives to all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from thadam_ros.messages.codecs import TYPED, codec_for, decoder_for
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.view import NoSuchPathError, View
from thadam_ros.model.arrays import Array, Mask, floats_of
from thadam_ros.model.batch import Channel, MessageBatch
from thadam_ros.model.columns import Column, FieldType
from thadam_ros.model.errors import UnreadableError
from thadam_ros.model.facts import Origin
from thadam_ros.model.times import TimeFormat

FIX_COLUMNS = ("latitude", "longitude", "altitude")
_FIX_TYPES = ("NavSatFix", "GPSFix", "LocationFix", "foxglove.LocationFix")


def is_fix_channel(channel: Channel) -> bool:
    """Whether a channel's messages can give the origin."""
    is_named = channel.type_name.rpartition("/")[2] in _FIX_TYPES
    return is_named and codec_for(channel).decode == TYPED


def have_fix(latitude: Array, longitude: Array, status: Array | int = 0) -> Mask:
    """Which places are real. Receivers send exactly 0, 0 until they have found one."""
    is_somewhere = (
        np.isfinite(latitude) & np.isfinite(longitude) & ((latitude != 0) | (longitude != 0))
    )
    real: Mask = is_somewhere & (status >= 0)
    return real


class OriginSearch:
    """Finds the origin in a recording's messages. Any thread may feed it."""

    def __init__(self, definitions: Definitions, known: Origin | None = None) -> None:
        self._origin = known
        self._definitions = definitions

    def found(self) -> Origin | None:
        """The origin, once it has come."""
        return self._origin

    def feed(self, batch: MessageBatch) -> None:
        """Take in the next messages."""
        if self._origin is None:
            fixes = batch.on(is_fix_channel)
            found = [
                first
                for index in fixes.counts()
                for first in self._first_fixes(fixes.keep(fixes.channel == index))
            ]
            self._origin = self._origin or (min(found)[1] if found else None)

    def _first_fixes(self, batch: MessageBatch) -> Iterator[tuple[int, Origin]]:
        channel = batch.channels[batch.channel[0]]
        with suppress(UnreadableError, NoSuchPathError):
            for rows, view in decoder_for(channel, TYPED, self._definitions)(batch).views:
                place = [_floats(view, name) for name in FIX_COLUMNS]
                status: Array | int = 0
                with suppress(NoSuchPathError):  # Foxglove's has none.
                    status = _floats(view, "status.status")
                for row in np.flatnonzero(have_fix(place[0], place[1], status))[:1]:
                    yield int(batch.position[rows[row]]), [float(axis[row]) for axis in place]


def _floats(view: View, path: str) -> Array:
    return floats_of(view.read((path,), FieldType("f64"), TimeFormat()).values)


def has_fix(columns: Iterable[Column]) -> bool:
    """Whether a table with these columns may hold GPS fixes."""
    return any(column.name == "latitude" for column in columns)
