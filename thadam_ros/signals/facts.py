"""Finding a recording's `RecordingFacts` in its messages, as they come or in a pass for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import Needs
from thadam_ros.bags.survey import clock_values, is_clock
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import START, MessageBatch
from thadam_ros.model.facts import Origin, RecordingFacts
from thadam_ros.signals.fixes import OriginSearch, is_fix_channel
from thadam_ros.timing.runs import goes_back

_MAX_RESETS = 10_000


class FactSearch:
    """It goes on from what was `saved`, and passes over messages that it has had."""

    def __init__(self, definitions: Definitions, saved: Mapping[str, Any]) -> None:
        self.origin = OriginSearch(definitions, saved.get("origin"))
        self._resets: list[int] = saved.get("resets", [])
        self._last_tick: list[int] = saved.get("last_tick", [START, 0, 0])
        """The position, the log time and the value of the last /clock."""
        self.facts = RecordingFacts(self.origin.found, lambda: self._resets)

    def feed(self, batch: MessageBatch) -> None:
        """Take in the next messages."""
        self.origin.feed(batch)
        ticks = batch.on(is_clock).after(self._last_tick[0])
        if len(ticks):
            columns = np.stack([ticks.position, ticks.log_time, clock_values(ticks)])
            series = np.column_stack([self._last_tick, columns])
            _, log_falls, clock_falls = goes_back(series[:, :-1], series[:, 1:])
            found = ticks.position[clock_falls & ~log_falls].tolist()
            self._resets = [*self._resets, *found][-_MAX_RESETS:]
            self._last_tick = series[:, -1].tolist()

    def save(self) -> dict[str, Any]:
        """Its state, as data that JSON can hold."""
        return {"origin": self.origin.found(), "resets": self._resets, "last_tick": self._last_tick}


def facts_in(
    read: Callable[[Needs], Iterable[MessageBatch]], definitions: Definitions
) -> RecordingFacts:
    """Those of a whole recording, of which `read` gives at least what is needed."""

    @cache
    def origin() -> Origin | None:
        search = OriginSearch(definitions)
        for batch in read(Needs(is_fix_channel)):
            search.feed(batch)
            if search.found():
                break
        return search.found()

    @cache
    def resets() -> list[int]:
        search = FactSearch(definitions, {})
        for batch in read(Needs(is_clock)):
            search.feed(batch.on(is_clock))
        return list(search.facts.resets())

    return RecordingFacts(origin, resets)


def bag_facts(bag: Bag, definitions: Definitions) -> RecordingFacts:
    """Those of a bag, which another thread may be reading."""

    def read(needs: Needs) -> Iterator[MessageBatch]:
        with Bag(bag.files, bag.reader) as own:
            yield from own.batches(needs=needs)

    return facts_in(read, definitions)
