"""Choosing each recording's clock for a join, and noticing times that are missing or go back."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thadam_ros.join.inputs import Readable
from thadam_ros.join.sample_file import SampleFile
from thadam_ros.model.arrays import Ints, nanoseconds, nullable, split_by, to_numpy
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.model.errors import UsageError, Warnings
from thadam_ros.model.times import CLOCK_JUMP, YEAR_2000
from thadam_ros.signals.series import members_at
from thadam_ros.store.tables import StoredTable

log = logging.getLogger(__name__)

_STORED_CLOCKS = ("header", "publish", "log", "event")
CLOCKS = (*_STORED_CLOCKS, "sim")
_UNSHARED_DOMAINS = {"unknown", "monotonic"}
"""Two datasets in one of these domains need not be on the same clock."""


@dataclass
class ClockFacts:
    """What a dataset's rows in one recording show about its clocks."""

    domains: set[str] = field(default_factory=set)
    present: set[str] = field(default_factory=set)
    """The clocks that have values."""
    event_is_header: bool = True


class SimTime:
    """Puts rows on simulated time: by their own stamps, or else by the last recorded /clock."""

    def __init__(self, clock: StoredTable | None, scratch: Path) -> None:
        self._ticks: dict[str, SampleFile] = {}
        column = clock and next(iter(members_at(clock.schema.names, ["clock"]).values()), None)
        for rows in clock.batches(["_recording", "_log_time", column]) if clock and column else ():
            recording = rows["_recording"][0].as_py()
            if recording not in self._ticks:
                self._ticks[recording] = SampleFile(
                    scratch / f"clock{len(self._ticks)}", np.dtype("i8")
                )
            self._ticks[recording].append(nanoseconds(rows["_log_time"]), nanoseconds(rows[column]))
        for ticks in self._ticks.values():
            ticks.finish()

    def times(self, rows: pa.RecordBatch) -> pa.Array:
        """The simulated time of each row of one recording. Null before the first /clock."""
        recording = rows["_recording"][0].as_py()
        stamps = rows["_event_time"].cast(TIMESTAMP).view(pa.int64())
        is_simulated = pc.equal(rows["_time_domain"], "sim")
        if pc.all(is_simulated).as_py():
            return stamps
        if recording not in self._ticks:
            raise UsageError(f"{recording} has no /clock, which --clock sim needs; use --clock log")
        heard_at, values = self._ticks[recording].open()
        places = np.searchsorted(heard_at, nanoseconds(rows["_log_time"]), "right") - 1
        return pc.if_else(is_simulated, stamps, nullable(np.asarray(values[places]), places < 0))


def choose_clocks(tables: Sequence[Readable], asked: str | None) -> dict[str, str]:
    """For each recording, the clock that was asked for, or else the best that its datasets share.

    Each is judged alone, so that adding a bag to a folder changes nothing for the others.
    """
    by_recording: dict[str, dict[str, ClockFacts]] = {}
    for table in tables:
        found = _clock_facts(table)
        if (
            asked in _STORED_CLOCKS
            and found
            and not any(asked in facts.present for facts in found.values())
        ):
            raise UsageError(f"{table.dataset} has no {asked} time; use --clock log")
        for recording, facts in found.items():
            by_recording.setdefault(recording, {})[table.dataset] = facts
    if asked:
        for datasets in by_recording.values():
            _check_shared(datasets, asked)
        return dict.fromkeys(by_recording, asked)
    tell = Warnings(level=logging.INFO)
    return {recording: _best_clock(datasets, tell) for recording, datasets in by_recording.items()}


def _clock_facts(table: Readable) -> dict[str, ClockFacts]:
    """By recording, found by reading all of the table's times."""
    time_columns = {clock: f"_{clock}_time" for clock in _STORED_CLOCKS}
    found: dict[str, ClockFacts] = {}
    for batch in table.batches(["_recording", "_time_domain", *time_columns.values()]):
        for recording, rows in split_by(batch, "_recording"):
            facts = found.setdefault(recording, ClockFacts())
            timed = rows["_time_domain"].filter(rows["_event_time"].is_valid())
            facts.domains.update(timed.unique().to_pylist())
            for clock, name in time_columns.items():
                if rows[name].null_count < len(rows):
                    facts.present.add(clock)
            # This is None, not False, if no row has both times.
            if pc.all(pc.equal(rows["_header_time"], rows["_event_time"])).as_py() is False:
                facts.event_is_header = False
    return found


def _check_shared(datasets: Mapping[str, ClockFacts], asked: str) -> None:
    domains: set[str] = set()
    for facts in datasets.values():
        # A domain describes event time, and so the header's only where the two are the same.
        if asked == "event" or (asked == "header" and facts.event_is_header):
            domains |= facts.domains
    if len(domains) > 1:
        listing = _describe(datasets)
        raise UsageError(f"the {asked} times are on different clocks ({listing}); use --clock log")


def _describe(datasets: Mapping[str, ClockFacts]) -> str:
    domains = {name: " and ".join(sorted(facts.domains)) for name, facts in datasets.items()}
    return ", ".join(f"{name} is {domain or 'unstamped'}" for name, domain in domains.items())


def _best_clock(datasets: Mapping[str, ClockFacts], tell: Warnings) -> str:
    domains = {domain for facts in datasets.values() for domain in facts.domains}
    may_differ = len(datasets) > 1 and not domains.isdisjoint(_UNSHARED_DOMAINS)
    is_shared = len(domains) == 1 and not may_differ
    if is_shared and all("event" in facts.present for facts in datasets.values()):
        tell(f"aligning on event time ({domains.pop()})")
        return "event"
    listing = _describe(datasets)
    tell(f"aligning on log time, because the event times are not on one clock ({listing})")
    return "log"


class ResetWatcher:
    """Finds where simulated time goes back, in any of several series."""

    def __init__(self) -> None:
        self.reset: set[object] = set()
        """The series in which it has."""
        self._last: dict[object, int] = {}

    def add(self, series: object, times: Ints) -> None:
        """Take in a series' next times, in the order in which they were recorded."""
        if len(times):
            steps = np.diff(times, prepend=self._last.get(series, times[0]))
            if ((steps < -CLOCK_JUMP) & (times < YEAR_2000)).any():
                self.reset.add(series)
            self._last[series] = int(times[-1])


class TimeFaults:
    """Watches one input's times on the clock of a join."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._timeless = 0
        self._resets = ResetWatcher()

    def observe(self, recording: str, times: pa.Array) -> None:
        """Take in the times of one recording's next samples."""
        self._timeless += times.null_count
        self._resets.add(recording, to_numpy(times.drop_null()))

    def warn(self) -> None:
        """Say what was found."""
        if self._timeless:
            log.warning(
                "%s has %s sample(s) with no time on this clock, which are never matched; "
                "--clock log has a time for each",
                self._name,
                f"{self._timeless:,}",
            )
        for recording in sorted(map(str, self._resets.reset)):
            log.warning(
                "%s: the times of %s go back, as when a simulator is reset, so its runs are mixed; "
                "another clock, such as --clock log, may keep them apart",
                recording,
                self._name,
            )
