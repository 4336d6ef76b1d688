"""Which spans of a source are its episodes, and which of those are known to be incomplete."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from thadam_ros.evaluation.conditions import Finder, absences_in
from thadam_ros.incidents.tags import TagHistory
from thadam_ros.model.errors import Code, ThadamError
from thadam_ros.model.findings import some_of
from thadam_ros.model.times import LATEST, SECOND, YEAR_2000
from thadam_ros.signals.lasting import Turn
from thadam_ros.source.selection import changes_by_recording, steady_time_of
from thadam_ros.source.source import Source
from thadam_ros.store.attachments import Incident, incident_at
from thadam_ros.store.reader import RecordingInfo
from thadam_ros.timing.timeline import Timeline, intersection

log = logging.getLogger(__name__)

_SHORTEST_REMAINDER = SECOND
"""A condition may hear of a reset a little late. Less than this beyond one is no episode."""
_BOUNCE = SECOND // 5
"""Nor is a span that is shorter than this."""


@dataclass(frozen=True)
class Episode:
    """A span of one run, between two steady times that it includes."""

    info: RecordingInfo
    timeline: Timeline
    start: int
    end: int
    run: int = 1
    tags: Mapping[str, str] = field(default_factory=dict)
    """Those that were in force at its end."""
    flaw: str | None = None
    """Why it cannot be used, whatever its samples."""
    incident: Incident | None = None
    """What its recording says of itself, if that is one."""
    is_marked: bool = False
    """Whether a condition or a trigger says when its demonstration began."""
    remarks: tuple[str, ...] = ()
    """How it differs from what its condition marks."""


def find_episodes(source: Source, finder: Finder | None) -> list[Episode]:
    """The selected ones, in order. Without a condition to find, each run is one."""
    tags = changes_by_recording(source.tags())
    episodes = []
    without = []
    for info in (own for own in source.recordings if source.spans[own.name].recorded):
        timeline = source.spans[info.name].timeline
        history = TagHistory(
            (own._replace(log_time=steady_time_of(own, timeline)) for own in tags[info.id.key]), {}
        )
        found = _Recording(source, info, finder).episodes()
        episodes += [replace(own, tags=history.at(own.end)) for own in found]
        without += [] if found else [info.name]
    if finder:
        finder.check_matched()
    if without:
        log.warning("there is no episode in %s", some_of(without))
    return _without_repeats(episodes)


def _without_repeats(episodes: list[Episode]) -> list[Episode]:
    """Two triggers may keep one demonstration. A simulator's times do not show that."""
    outer: dict[str, tuple[str, Episode]] = {}
    repeats = set()
    for own in sorted(episodes, key=lambda own: (own.start, -own.end)):
        if own.flaw or not own.incident or own.start < YEAR_2000:
            continue
        trigger, earlier = outer.get(own.incident.recording, ("", None))
        if earlier and own.end <= earlier.end and trigger != own.incident.trigger:
            repeats.add(id(own))
            names = own.info.name, earlier.info.name
            log.warning("an episode of %s is also in %s, and is taken once", *names)
        else:
            outer[own.incident.recording] = own.incident.trigger, own
    return [own for own in episodes if id(own) not in repeats]


class _Recording:
    """Finds the episodes of one."""

    def __init__(self, source: Source, info: RecordingInfo, finder: Finder | None) -> None:
        self._source = source
        self._info = info
        self._finder = finder
        self._span = source.spans[info.name]
        self._timeline = self._span.timeline
        self._absences = absences_in(source, info.name)
        self._incident: Incident | None = None
        self._held = -LATEST, LATEST
        """Its steady times, less the `before` and the `after` of an episode's incident."""

    def episodes(self) -> list[Episode]:
        whole = Episode(self._info, self._timeline, *self._span.bounds)
        try:
            self._incident = incident = incident_at(self._info.path)
        except ThadamError as error:
            return [replace(whole, flaw=str(error))]
        if incident and not incident.complete:
            return [replace(whole, flaw="its incident is not complete")]
        if incident and incident.released is not None:
            held = self._timeline.stretches_between(incident.fired, incident.released - 1)
            self._held = held[0] if held else self._held
        if not self._finder:
            stretches = intersection(self._span.recorded, [self._held])
            return [own for span in stretches for own in self._by_run(*span, self._flaw(*span))]
        found = list(self._where_true(self._finder))
        if not found and self._is_episode and not self._source.selection.limits_time:
            return [replace(whole, flaw="the condition of episodes never holds in it")]
        return found

    @property
    def _is_episode(self) -> bool:
        return self._incident is not None and self._incident.released is not None

    def _where_true(self, finder: Finder) -> Iterator[Episode]:
        """A tag selects whole spans, by their ends. Times select parts of them."""
        selection = self._source.selection
        selected = self._span.stretches
        in_time = selection.span_of(self._timeline).stretches if selection.tags else selected
        for begun, ended in finder.episodes(self._info.name):
            last = min(ended.time - 1, self._timeline.end)
            has_tags = not selection.tags or intersection(selected, [(last, last)])
            # The margins of an episode's incident may have a part of its neighbour.
            if has_tags and intersection([self._held], [(begun.time, last)]):
                for part in intersection(in_time, [(begun.time, last)]):
                    yield from self._of_span(begun, ended, last, part)

    def _of_span(self, begun: Turn, ended: Turn, last: int, part: tuple[int, int]) -> list[Episode]:
        """The episodes in the selected `part` of a span, whose `last` recorded time is this."""
        if last - begun.time < _BOUNCE:
            at = (begun.time - self._timeline.start) / SECOND
            log.warning("the span at %.3f s of %s is too brief for an episode", at, self._info.name)
            return []
        flaw = self._flaw(begun.time, last) or self._flaw_of_turns(begun, ended)
        episodes = list(self._by_run(*part, flaw))
        cuts = {
            "is cut by the selection": part != (begun.time, last),
            "is cut where a new run begins": len(episodes) > 1,
            "goes on until its recording ends": ended.time == LATEST and not self._is_episode,
        }
        remarks = tuple(what for what, is_so in cuts.items() if is_so)
        least = _SHORTEST_REMAINDER if episodes[1:] else 0
        kept = (own for own in episodes if own.end - own.start >= least)
        return [replace(own, is_marked=True, remarks=remarks) for own in kept]

    def _by_run(self, first: int, last: int, flaw: str | None) -> Iterator[Episode]:
        for run in self._timeline.runs:
            for start, end in intersection([(run.start, run.end)], [(first, last)]):
                yield Episode(
                    self._info,
                    self._timeline,
                    start,
                    end,
                    run.number,
                    flaw=flaw,
                    incident=self._incident,
                    is_marked=self._is_episode,
                )

    def _flaw(self, first: int, last: int) -> str | None:
        if any(first <= old.end <= last + 1 for old, _ in self._absences):
            return "the node was stopped or paused within it"
        is_damaged = any(own.code is Code.UNREAD for own in self._info.problems)
        if is_damaged and self._incident:
            return "its incident is damaged"
        if (is_damaged or self._info.is_unfinished) and last >= self._timeline.end:
            return "it lasts until the end of a recording that is damaged or unfinished"
        return None

    def _flaw_of_turns(self, begun: Turn, ended: Turn) -> str | None:
        """Someone starts and stops a bag for a demonstration, but not a node or another trigger."""
        if LATEST in (begun.doubt, ended.doubt):
            return "the messages of its condition break off within it"
        if self._is_episode or (self._info.path and not self._incident):
            return None
        starts = [self._timeline.start, *(new.start for _, new in self._absences)]
        if any(map(begun.may_be_late, starts)):
            return "it may have begun before its recording did"
        return "it goes on after its recording ends" if ended.time == LATEST else None
