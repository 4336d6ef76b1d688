"""Serving a capture's figures to Prometheus, on threads that nothing waits for."""

from __future__ import annotations

import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from socketserver import BaseRequestHandler, ThreadingTCPServer
from types import ModuleType
from typing import Any, NamedTuple

from thadam_ros.capture.health import Health
from thadam_ros.config.metrics import MetricsOptions
from thadam_ros.model.errors import Warnings
from thadam_ros.system.process import import_extra

log = logging.getLogger(__name__)

MAX_LABELLED = 500
"""How many topics, tables, rules, triggers and uploads have series, of each."""
MAX_CLIENTS = 8
CLIENT_SECONDS = 10
_STOP_SECONDS = 0.1
_FRESH_SECONDS = 0.5
"""However many ask, the text is made no more often than this."""


class _Metric(NamedTuple):
    """One figure of a section. A name that ends in `_total` is a counter's."""

    key: str
    name: str
    about: str


LABELS = {
    "levels": "part",
    "topics": "topic",
    "tables": "table",
    "rules": "rule",
    "incidents": "trigger",
    "uploads": "sink",
}
METRICS = {
    "levels": [_Metric("level", "status_level", "0 for OK, 1 for WARN and 2 for ERROR.")],
    "node": [
        _Metric("paused", "paused", "1 while recording is paused."),
        _Metric("wal_bytes", "wal_bytes", "The size of the WAL."),
        _Metric("queued_bytes", "queued_bytes", "What waits in memory for the disk."),
        _Metric("stored_bytes", "stored_bytes", "The size of all finished files and incidents."),
        _Metric("free_disk_bytes", "disk_free_bytes", "The room that the disk has left."),
        _Metric("disk_time_left_s", "disk_time_left_seconds", "How long until there is no room."),
        _Metric(
            "deleted_unsent", "deleted_unsent_files_total", "Files deleted before their upload."
        ),
    ],
    "topics": [
        _Metric("received", "topic_received_messages_total", "Messages stored or dropped."),
        _Metric("dropped", "topic_dropped_messages_total", "Messages that could not be stored."),
        _Metric(
            "lost_upstream_at_least", "topic_lost_messages_total", "Those known not to have come."
        ),
        _Metric("rate_hz", "topic_rate_hertz", "Messages a second, over the last five seconds."),
        _Metric("age_s", "topic_age_seconds", "The time since the last message."),
        _Metric("stopped", "topic_stopped", "1 while a steady topic has fallen silent."),
    ],
    "tables": [
        _Metric("rows", "table_rows_total", "Rows written."),
        _Metric("flagged", "table_flagged_rows_total", "Rows that are not good."),
        _Metric("rejected", "table_rejects_total", "Messages and rows sent to quarantine."),
        _Metric("skipped", "table_skipped_messages_total", "Messages that could not be read."),
        _Metric("files", "table_files_total", "Finished files."),
        _Metric("failing", "table_failing", "1 while a table cannot be written."),
    ],
    "rules": [_Metric("broken", "rule_broken", "1 for each rule that is broken now.")],
    "incidents": [
        _Metric("kept", "incidents_total", "Incidents kept."),
        _Metric(
            "incomplete", "incomplete_incidents_total", "Those that lack part of their window."
        ),
    ],
    "uploads": [
        _Metric("backlog_files", "upload_backlog_files", "Files that wait to be sent."),
        _Metric("backlog_bytes", "upload_backlog_bytes", "Their size."),
        _Metric("backlog_age_s", "upload_backlog_age_seconds", "The age of the oldest."),
        _Metric("unsendable_files", "upload_unsendable_files", "Files that cannot be sent."),
    ],
}


def check_metrics(options: MetricsOptions | None) -> None:
    """Raise ThadamError if these metrics could never be served."""
    if options:
        _library("")


def _library(module: str) -> ModuleType:
    return import_extra(f"prometheus_client{module}", "prometheus-client", "metrics")


class Collector:
    """Turns figures into metrics. Counters begin at 0 with the process, and never go back."""

    def __init__(self, health: Callable[[], Health]) -> None:
        self._health = health
        self._at_start = dict(self._values(health()))
        self._highest: dict[tuple[str, str], float] = {}
        self._lock = threading.Lock()
        self._families: list[Any] = []
        self._made_at = -math.inf

    def _values(self, health: Health) -> Iterator[tuple[tuple[str, str], float]]:
        """Each value that is known, after its metric's name and its label."""
        figures = health.figures()
        levels = {own.name: {"level": own.level} for own in health.conditions()}
        sections: Mapping[str, Any] = figures | {"levels": levels, "node": {"": figures["node"]}}
        for section, metrics in METRICS.items():
            yield ("unlisted", section), max(len(sections[section]) - MAX_LABELLED, 0)
            for label, values in islice(sections[section].items(), MAX_LABELLED):
                known = (own for own in metrics if values.get(own.key) is not None)
                yield from (((own.name, label), values[own.key]) for own in known)

    def collect(self) -> list[Any]:
        """What the library asks of a collector."""
        with self._lock:
            if time.monotonic() - self._made_at > _FRESH_SECONDS:
                self._families = self._made()
                self._made_at = time.monotonic()
            return self._families

    def _made(self) -> list[Any]:
        core = _library(".core")
        about = "How many of a kind have no series, as there are too many."
        families = {"unlisted": core.GaugeMetricFamily("thadam_unlisted", about, labels=["kind"])}
        for section, metrics in METRICS.items():
            labels = [LABELS[section]] if section in LABELS else []
            for _, name, about in metrics:
                kind = core.CounterMetricFamily if _is_counter(name) else core.GaugeMetricFamily
                families[name] = kind(f"thadam_{name}", about, labels=labels)
        for place, value in self._values(self._health()):
            name, label = place
            if _is_counter(name):
                gained = value - self._at_start.get(place, 0)
                self._highest[place] = max(self._highest.get(place, 0), gained)
            shown = self._highest.get(place, value)
            if shown or name != "unlisted":
                families[name].add_metric([label], float(shown))
        return list(families.values())


def _is_counter(name: str) -> bool:
    return name.endswith("_total")


class _Server(ThreadingTCPServer):
    """Serves a few clients at a time, so that slow ones cannot use up the node's open files."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, options: MetricsOptions, handler: type[BaseRequestHandler]) -> None:
        self.options = options
        self.address_family = socket.AF_INET6 if ":" in options.address else socket.AF_INET
        self._places = threading.Semaphore(MAX_CLIENTS)
        super().__init__((options.address, options.port), handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(CLIENT_SECONDS)
            with suppress(OSError):
                super().finish_request(request, client_address)
        finally:
            self._places.release()


class MetricsServer:
    """Listens where the pipeline says, if it does. One thread calls `follow` from time to time."""

    def __init__(self, health: Callable[[], Health]) -> None:
        self.error: str | None = None
        """Why it is not listening."""
        self._health = health
        self._collector: Collector | None = None
        self._server: _Server | None = None
        self._warn = Warnings()

    def follow(self, options: MetricsOptions | None) -> None:
        """Listen as these say, or with None stop. A port that is taken stops no recording."""
        if self._server and self._server.options != options:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        self.error = self._start(options) if options and not self._server else None
        if self.error:
            self._warn(self.error)

    def _start(self, options: MetricsOptions) -> str | None:
        library = _library("")
        self._collector = self._collector or Collector(self._health)
        registry = library.CollectorRegistry()
        registry.register(self._collector)
        where = f"{options.address}, port {options.port}"
        try:
            self._server = _Server(options, library.MetricsHandler.factory(registry))
        except OSError as error:
            return f"metrics cannot be served on {where}: {error.strerror} [metrics.failed]"
        serve = partial(self._server.serve_forever, _STOP_SECONDS)
        threading.Thread(target=serve, name="thadam-metrics", daemon=True).start()
        log.info("serving metrics on %s", where)
        return None
