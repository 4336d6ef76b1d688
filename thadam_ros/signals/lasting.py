"""From when to when a condition holds in any of its series, which is what an episode lasts for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thadam_ros.model.arrays import Ints
from thadam_ros.model.times import LATEST, SECOND
from thadam_ros.signals.merge import Judged
from thadam_ros.signals.spans import check_is_condition
from thadam_ros.signals.syntax import Expression
from thadam_ros.timing.gaps import GRACE

UNKNOWN, FALSE, TRUE = range(3)
_LAPSE = SECOND
"""A condition that is unknown for no longer than this, and then true again, has held throughout."""
_RETURNING = 10 * SECOND
"""How long it may take to hear again of a condition that was true when listening stopped."""
_REPLAYING = SECOND // 10
"""A publisher sends a new listener its earlier latched values, which are this close together."""


def truths_of(judged: Judged) -> Ints:
    """At each moment: TRUE if any series is, and else FALSE if any is known."""
    values = judged.value.members[""].cast(pa.bool_())
    is_known = judged.cells(values.is_valid()).any(axis=1)
    return np.where(judged.cells(values).any(axis=1), TRUE, np.where(is_known, FALSE, UNKNOWN))


class Turn(NamedTuple):
    """A condition begins to hold, or ceases to."""

    time: int
    begins: bool
    doubt: int = 0
    """If listening began less than this long before, it may have been holding already.

    It is LATEST where the condition's messages break off within a demonstration.
    """

    def may_be_late(self, listening_since: int) -> bool:
        """Whether this may be just when it was first heard of."""
        return abs(self.time - listening_since) < self.doubt


@dataclass
class Lasting:
    """Tells of each span once it has lasted for `hold`. Its fields are data that JSON can hold."""

    hold: int = 0
    truth: int = UNKNOWN
    changed: int = 0
    """When it got that `truth`."""
    since: int | None = None
    doubt: int = GRACE
    is_told: bool = False
    has_been_false: bool = False
    """If so, a silence is not how its spans end."""

    def add(self, condition: Expression, results: Iterable[Judged], now: int) -> Iterator[Turn]:
        """Take in all moments up to `now`. Raises SignalError if they are of no condition."""
        for judged in results:
            check_is_condition(condition, judged.value.members)
            truths = truths_of(judged)
            rows = np.flatnonzero(np.diff(truths, prepend=self.truth))
            for time, truth in zip(judged.times[rows].tolist(), truths[rows].tolist(), strict=True):
                yield from self._advance(time)
                if self.since is None and truth == TRUE:
                    self.since = time
                    self.doubt = self._doubt_at(time)
                elif self.since is None:
                    self.doubt = 0 if truth == FALSE else GRACE
                self.truth = truth
                self.changed = time
                self.has_been_false |= truth == FALSE
                yield from self._advance(time)
        yield from self._advance(now)

    def _doubt_at(self, time: int) -> int:
        """That of a span which begins now."""
        since = time - self.changed
        if self.doubt == _RETURNING and self.has_been_false and since <= _RETURNING:
            return LATEST
        return GRACE if self.truth == FALSE and since < _REPLAYING else self.doubt

    def _advance(self, now: int) -> Iterator[Turn]:
        if self.since is None:
            return
        held_until = now if self.truth == TRUE else self.changed
        if not self.is_told and held_until - self.since >= max(self.hold, 1):
            self.is_told = True
            yield Turn(self.since, True, self.doubt)
        if self.truth == FALSE or now - held_until > _LAPSE:
            if self.is_told:
                has_broken_off = self.has_been_false and self.truth != FALSE
                yield Turn(held_until, False, LATEST if has_broken_off else 0)
            self.since = None
            self.is_told = False
            self.doubt = 0 if self.truth == FALSE else _RETURNING

    def note_absence(self) -> None:
        """Nobody has listened for a while, so it may have turned true meanwhile."""
        if self.truth == FALSE:
            self.truth = UNKNOWN
            self.doubt = GRACE

    def begin_again(self, now: int) -> None:
        """Its span has been cut off. If it still holds at this time, the rest is another."""
        if self.since is not None:
            self.since = now if self.truth == TRUE else None
            self.is_told = False
            self.doubt = LATEST if self.truth == TRUE else _RETURNING
