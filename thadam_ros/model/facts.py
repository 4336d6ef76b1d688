"""What a signal must know of a recording, beyond the rows that it reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from thadam_ros.model.constants import Constants

Origin = Sequence[float]
"""A latitude, a longitude and an altitude, which may be NaN."""


class RecordingFacts(NamedTuple):
    """Each is found out only when it is asked for."""

    origin: Callable[[], Origin | None] = lambda: None
    """Gives the first real GPS fix on any topic, if there is one."""
    resets: Callable[[], Sequence[int]] = tuple
    """Gives the positions at which /clock starts again while the log time goes on, in order."""
    constants: Callable[[], Constants | None] = lambda: None
    """Gives those of the table that is read, or None if its type is not known."""


NO_FACTS = RecordingFacts()
