"""Warnings that are given only once."""

from __future__ import annotations

import logging

log = logging.getLogger(__name__)

_MAX_WARNINGS = 10_000


class Warnings:
    """Logs each distinct message once. A `quiet` one only collects them, in `given`."""

    def __init__(self, quiet: bool = False) -> None:
        self.given: dict[str, None] = {}
        self._quiet = quiet

    def __call__(self, message: str) -> None:
        if message not in self.given and len(self.given) < _MAX_WARNINGS:
            self.given[message] = None
            if not self._quiet:
                log.warning("%s", message)
