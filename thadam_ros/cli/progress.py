"""A bar on the terminal for a command that takes a while. Whatever prints must `hide` it first."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from thadam_ros.model.progress import THREAD_NAME, WATCHER

PATIENCE_SECONDS = 2.0
_FRAME_SECONDS = 0.2

_drawing = threading.RLock()
_shown: list[_Bar] = []
os.register_at_fork(
    before=_drawing.acquire, after_in_parent=_drawing.release, after_in_child=_drawing.release
)


class _Bar:
    """It pulses, unless it has been told how much of the bags is read."""

    def __init__(self, command: str) -> None:
        self.has_ended = threading.Event()
        self._command = command
        self._began = time.monotonic()
        self._quiet_until = self._began + PATIENCE_SECONDS
        self._share: float | None = None
        self._messages = 0
        self._live: Any = None

    def advance(self, share: float, messages: int) -> None:
        self._share = share if share < 1 else None
        self._messages += messages

    def run(self) -> None:
        while not self.has_ended.wait(_FRAME_SECONDS):
            with _drawing:
                if time.monotonic() >= self._quiet_until and not self.has_ended.is_set():
                    self._draw()

    def _draw(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if self._live is None:
            self._live = Live(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
            self._live.console.show_cursor()  # A process that is killed could not give it back.
        seconds = time.monotonic() - self._began
        share = self._share
        words = f"{seconds:,.0f} s"
        if share:
            left = seconds / share - seconds
            words = f"{share:.0%}, {self._messages / seconds:,.0f} msg/s, {left:,.0f} s left"
        line = Table.grid(padding=(0, 1))
        line.add_row(
            Text(self._command),
            ProgressBar(1 if share else None, share or 0, 24),
            Text(words, no_wrap=True),
        )
        self._live.update(line, refresh=True)

    def hide(self, seconds: float) -> None:
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)
        if self._live:
            self._live.stop()
            self._live = None


@contextmanager
def showing_progress(command: str) -> Iterator[None]:
    """Show a bar after two seconds, if there is a terminal and no bar is on its way."""
    if _shown or not sys.stderr.isatty():
        yield
        return
    _shown.append(bar := _Bar(command))
    token = WATCHER.set(bar.advance)
    thread = threading.Thread(target=bar.run, name=THREAD_NAME, daemon=True)
    thread.start()
    try:
        yield
    finally:
        bar.has_ended.set()
        thread.join()
        hide()
        WATCHER.reset(token)
        _shown.clear()


def hide(seconds: float = PATIENCE_SECONDS) -> None:
    """Take the bar away, for at least this long."""
    with _drawing:
        for bar in _shown:
            bar.hide(seconds)
