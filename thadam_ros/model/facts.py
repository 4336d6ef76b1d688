"""What a signal's functions must know of a recording, beyond the topic that they read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

Origin = Sequence[float]
"""A latitude, a longitude and an altitude, which may be NaN."""


class RecordingFacts(NamedTuple):
    """Each is found out only when it is asked for."""

    origin: Callable[[], Origin | None] = lambda: None
    """Gives the first real GPS fix on any topic, if there is one."""
    resets: Callable[[], Sequence[int]] = tuple
    """Gives the positions at which /clock starts again while the log time goes on, in order."""


NO_FACTS = RecordingFacts()
