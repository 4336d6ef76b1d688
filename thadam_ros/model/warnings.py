"""Warnings that are given only once, and not in floods."""

from __future__ import annotations

import logging
import re
import time
from collections import Counter
from collections.abc import Callable

from thadam_ros.model.problems import Problem

log = logging.getLogger(__name__)

_MAX_WARNINGS = 10_000
_MAX_ALIKE = 8
_FLOOD_SECONDS = 60
_PARTICULARS = re.compile(r"(?<!\S)\S*?(?:[\d/_.']\S*|:(?!\S)| is (?:null|left out))")
"""The words in which alike messages differ: numbers, paths, and the names of things."""


class Warnings:
    """Logs each distinct message once, and only the first few of many that are alike.

    With `forward`, it logs nothing, and passes each distinct message on.
    """

    def __init__(
        self, forward: Callable[[str], object] | None = None, level: int = logging.WARNING
    ) -> None:
        self.given: dict[str, None] = {}
        self._forward = forward
        self._level = level
        self._alike = Counter[str]()
        self._counted_since = time.monotonic()

    def __call__(self, what: Problem | str) -> None:
        message = str(what)
        if message in self.given or len(self.given) >= _MAX_WARNINGS:
            return
        self.given[message] = None
        if self._forward:
            self._forward(message)
            return
        count = self._count_alike(message)
        if count < _MAX_ALIKE:
            log.log(self._level, "%s", message)
        elif count == _MAX_ALIKE:
            log.log(self._level, "%s (any more like this are not shown)", message)

    def _count_alike(self, message: str) -> int:
        if time.monotonic() - self._counted_since > _FLOOD_SECONDS:
            self._alike.clear()
            self._counted_since = time.monotonic()
        gist = _PARTICULARS.sub("", message)
        self._alike[gist] += 1
        return self._alike[gist]
