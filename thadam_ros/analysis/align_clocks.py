"""Choosing the clock that each recording is aligned on."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc

from thadam_ros.analysis.tables import StoredTable
from thadam_ros.model.arrays import split_by
from thadam_ros.model.errors import UsageError
from thadam_ros.model.warnings import Warnings

CLOCKS = ("header", "publish", "log", "event")
_UNSHARED_DOMAINS = {"unknown", "monotonic"}
"""Two datasets in one of these domains need not be on the same clock."""


@dataclass
class ClockFacts:
    """What a dataset's rows in one recording show about its clocks."""

    domains: set[str] = field(default_factory=set)
    present: set[str] = field(default_factory=set)
    """The clocks that have values."""
    event_is_header: bool = True


def choose_clocks(tables: Sequence[StoredTable], asked: str | None) -> dict[str, str]:
    """For each recording, the clock that was asked for, or else the best that its datasets share.

    Each is judged alone, so that adding a bag to a folder changes nothing for the others.
    """
    by_recording: dict[str, dict[str, ClockFacts]] = {}
    for table in tables:
        found = _clock_facts(table)
        if asked and not any(asked in facts.present for facts in found.values()):
            raise UsageError(f"{table.dataset} has no {asked} time; use --clock log")
        for recording, facts in found.items():
            by_recording.setdefault(recording, {})[table.dataset] = facts
    if asked:
        for datasets in by_recording.values():
            _check_shared(datasets, asked)
        return dict.fromkeys(by_recording, asked)
    tell = Warnings(level=logging.INFO)
    return {recording: _best_clock(datasets, tell) for recording, datasets in by_recording.items()}


def _clock_facts(table: StoredTable) -> dict[str, ClockFacts]:
    """By recording, found by reading all of the table's times."""
    time_columns = {clock: f"_{clock}_time" for clock in CLOCKS}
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
