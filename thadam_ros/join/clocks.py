"""Choosing the clock on which each input of a join is matched, in each run."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.join.sample_file import SampleFile
from thadam_ros.join.series import Series
from thadam_ros.model.arrays import Ints, is_null, nanoseconds, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError, Warnings
from thadam_ros.model.times import LATEST
from thadam_ros.model.topics import CLOCK_TOPIC
from thadam_ros.signals.columns import members_at
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.store.tables import matching_tables
from thadam_ros.timing.offsets import NO_STAMP, Axis, Offsets, describe_distance, describe_times

log = logging.getLogger(__name__)

CLOCKS = ("header", "publish", "log", "event", "sim")


class StampReader:
    """Reads rows' times on the clock that was asked for, or by default their event times."""

    def __init__(self, source: Source, asked: str | None, scratch: Path) -> None:
        self.asked = asked
        self._column = f"_{'event' if asked in (None, 'sim') else asked}_time"
        self.columns = [self._column, "_header_time", "_event_time", "_time_domain"]
        self._ticks = _clock_ticks(source, scratch) if asked == "sim" else {}

    def stamps(self, part: RunRows) -> Ints:
        """NO_STAMP is for a row that has none. An event time that is just the log time is none."""
        rows = part.rows
        stamps = to_numpy(rows[self._column].cast(TIMESTAMP), NO_STAMP)
        if self.asked == "sim":
            return self._simulated(part, stamps)
        if self.asked is None and rows["_header_time"].null_count:
            is_log_time = is_null(rows["_header_time"]) & (stamps == nanoseconds(rows["_log_time"]))
            return np.where(is_log_time, NO_STAMP, stamps)
        return stamps

    def _simulated(self, part: RunRows, stamps: Ints) -> Ints:
        """By their own stamps, or else by the last recorded /clock."""
        is_simulated = to_numpy(pc.equal(part.rows["_time_domain"], "sim"))
        if is_simulated.all():
            return stamps
        if not any(recording == part.recording for recording, _ in self._ticks):
            raise UsageError(
                f"{part.recording} has no /clock, which the clock sim needs; set the clock to log"
            )
        others = np.full(len(stamps), NO_STAMP)
        if ticks := self._ticks.get((part.recording, part.run.number)):
            heard_at, values = ticks.open()
            places = np.searchsorted(heard_at, part.steady_times, "right") - 1
            others = np.where(places < 0, NO_STAMP, values[places])
        return np.where(is_simulated, stamps, others)

    def domains(self, rows: pa.RecordBatch) -> list[str]:
        """Those of the times that it reads. A domain describes event time, and no other."""
        is_same = pc.all(pc.equal(rows[self._column], rows["_event_time"])).as_py() is not False
        if self.asked not in (None, "event", "header") or not is_same:
            return []
        return list(
            rows["_time_domain"].filter(rows["_event_time"].is_valid()).unique().to_pylist()
        )


def _clock_ticks(source: Source, scratch: Path) -> dict[tuple[str, int], SampleFile]:
    ticks: dict[tuple[str, int], SampleFile] = {}
    for table in matching_tables(source.tables, CLOCK_TOPIC)[:1]:
        for column in list(members_at(table.schema.names, ["clock"]).values())[:1]:
            for part in source.runs(table, [column]):
                key = part.recording, part.run.number
                if key not in ticks:
                    ticks[key] = SampleFile(scratch / f"clock{len(ticks)}", np.dtype("i8"))
                ticks[key].append(part.steady_times, nanoseconds(part.rows[column]))
    for own in ticks.values():
        own.finish()
    return ticks


class Pairing(NamedTuple):
    """A series of the first input, and the one of each input that is matched to it, if any."""

    leader: Series
    partners: Sequence[Series | None]


class RunClocks(NamedTuple):
    """The clocks of a join in one run."""

    name: str
    """That of its rows, with its domain if that is known."""
    are_rows_on_stamps: bool
    are_on_stamps: Sequence[bool]
    """For each input, whether it is matched on stamps and not on log time."""
    on_log: Axis
    on_stamps: Axis

    def axis(self, is_on_stamps: bool) -> Axis:
        """One of the two."""
        return self.on_stamps if is_on_stamps else self.on_log


def choose_clocks(
    names: Sequence[str],
    pairings: Sequence[Pairing],
    asked: str | None,
    has_grid: bool,
    tell: Warnings,
) -> RunClocks:
    """Stamps are compared where their offsets show that they are on one clock.

    Each run is judged alone and whole, so that no other bag and no selection changes the choice.
    """
    domains = {
        name: {
            domain for own in pairings if (series := own.partners[i]) for domain in series.domains
        }
        for i, name in enumerate(names)
    }
    shared = set().union(*domains.values())
    if asked:
        if len(shared) > 1:
            listing = ", ".join(
                f"{n} is {' and '.join(sorted(own))}" for n, own in domains.items() if own
            )
            raise UsageError(
                f"the {asked} times are on different clocks ({listing}); set the clock to log"
            )
        are_on_stamps = [asked != "log"] * len(names)
    else:
        reasons = [_why_not_on_stamps(names, i, pairings) for i in range(len(names))]
        are_on_stamps = [not (why or (has_grid and any(reasons))) for why in reasons]
        for why in dict.fromkeys(filter(None, reasons)):
            tell(f"aligning on log time, because {why}")

    name = f"{asked or ('event' if all(are_on_stamps) else 'log')} time"
    name += f" ({shared.pop()})" if len(shared) == 1 and all(are_on_stamps) else ""
    if all(are_on_stamps) and not asked:
        tell(f"aligning on {name}")
    leaders = [own.leader for own in pairings]
    first = min(leaders, key=lambda own: own.offsets().log_times[:1].tolist() or [LATEST])
    timeline = first.span.timeline
    axes = (Axis.of(timeline, first.run, own) for own in (Offsets(), first.offsets()))
    return RunClocks(name, all(are_on_stamps), are_on_stamps, *axes)


def _why_not_on_stamps(
    names: Sequence[str], number: int, pairings: Sequence[Pairing]
) -> str | None:
    for leader, partners in pairings:
        partner = partners[number]
        if partner is None:
            continue
        ours, theirs = partner.offsets(), leader.offsets()
        distance = ours.distance_from(theirs) if number else None
        if distance is not None:
            subjects = describe_times(names[number], ours), describe_times(names[0], theirs)
            return describe_distance(*subjects, distance)
        for name, own in ((names[0], theirs), (names[number], ours)):
            if not own.is_unbroken:
                return f"the stamps of {name} step back or jump"
    return None
