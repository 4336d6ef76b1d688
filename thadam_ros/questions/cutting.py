"""Writing spans of recordings as bags, which are cut as incidents are."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from thadam_ros.bags.bag import Bag
from thadam_ros.conversion.jobs import bag_definitions
from thadam_ros.incidents.bag_log import BagLog, TimesAnd
from thadam_ros.incidents.cutting import messages_in, time_in_name
from thadam_ros.incidents.triggers import Window
from thadam_ros.model.batch import START
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.topics import matches
from thadam_ros.questions.output import check_new_folder, replacing_output
from thadam_ros.source.source import Source
from thadam_ros.store.footers import title_in_name
from thadam_ros.wal.bag_folder import write_bag


@dataclass(frozen=True)
class Cut:
    """Where the bags go, and what they have beyond their spans. Durations are in nanoseconds."""

    folder: Path
    before: int = 0
    after: int = 0
    topics: list[str] | None = None


class Cutter:
    """Give it each recording's spans in order. Making one raises UsageError if it cannot cut."""

    def __init__(self, source: Source, cut: Cut) -> None:
        check_new_folder(cut.folder)
        self._source = source
        self._cut = cut
        self._bags: dict[str, Bag] = {}
        for info in source.recordings:
            if not (bag := source.bag_of(info)):
                raise UsageError(
                    f"the messages of {info.name} are not at hand; cut a bag, and not tables"
                )
            self._bags[info.name] = bag
        topics = sorted({c.topic for bag in self._bags.values() for c in bag.contents.counts})
        for pattern in cut.topics or ():
            if topics and not any(matches(pattern, topic) for topic in topics):
                raise UsageError(f"no topic matches {pattern}; {suggest(pattern, topics)}")
        self._open = ExitStack()
        self._log: tuple[str, BagLog] | None = None
        self._written: dict[tuple[str, int, int], str] = {}

    def close(self) -> None:
        """Close the bag that is being read."""
        self._open.close()

    def cut(self, recording: str, start: int, end: int) -> str:
        """Write a bag for the span between two steady times, and return its path.

        It ends where the log clock is set back, as no player could go on from there.
        """
        if known := self._written.get((recording, start, end)):
            return known
        log = self._log_of(recording)
        timeline = self._source.spans[recording].timeline
        number = timeline.pass_of(start)
        runs = [run for run in timeline.runs if timeline.pass_of(run.start) == number]
        first = timeline.log_time(max(start - self._cut.before, runs[0].start))
        last = timeline.log_time(min(end + self._cut.after, runs[-1].end))
        after = int(log.timeline.cuts[number - 1]) if number else START
        window = Window("", timeline.log_time(start), first, last, self._cut.topics, last, after)

        stem = f"{title_in_name(self._source.info(recording).id)}_{time_in_name(window.fired)}"
        names = (f"{stem}{f'_{count}' * (count > 1)}" for count in itertools.count(1))
        path = next(own for name in names if not (own := self._cut.folder / name).exists())
        self._cut.folder.mkdir(parents=True, exist_ok=True)
        with replacing_output(path) as draft:
            write_bag(draft, path.name, messages_in(window, log.selection, [log]))
        self._source.problems += [
            own for own in log.bag.problems if own not in self._source.problems
        ]
        self._written[recording, start, end] = str(path)
        return str(path)

    def _log_of(self, recording: str) -> BagLog:
        if not self._log or self._log[0] != recording:
            self.close()
            self._written.clear()
            bag = self._open.enter_context(self._bags[recording])
            log = BagLog(bag, bag_definitions(bag, self._source.definitions, Path()), None)
            for _ in log.readings():
                deque(log.walk(TimesAnd(lambda _: False), threading.Event()), 0)
            self._log = recording, log
        return self._log[1]
