"""Feeding the WAL from MQTT brokers. A QoS 1 message is acknowledged only once it is synced."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from urllib.parse import unquote, urlsplit

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import MQTT_PORTS, MqttConfig, MqttSource, Tls
from thadam_ros.engine.live.capture import Capture
from thadam_ros.engine.live.topic_counts import TopicCount
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import UsageError
from thadam_ros.system.extras import import_extra
from thadam_ros.wal.queue import Outcome
from thadam_ros.wal.wal_file import Entry, Stream

log = logging.getLogger(__name__)

_MAX_WAITING_BYTES, _MAX_WAITING = 16 * 2**20, 10_000
_GATHER_SECONDS, _RETRY_SECONDS, _CLOSE_SECONDS = 0.02, 1.0, 0.5


def capture_live(pipeline: Pipeline, data_dir: Path, stop: threading.Event) -> int:
    """Run a pipeline whose only live sources are MQTT, with no ROS."""
    capture = Capture(pipeline, data_dir)
    try:
        with mqtt_sources(pipeline, capture):
            log.info("writing to %s", capture.folder.root)
            stop.wait()
    finally:
        status = capture.stop()
    return status


@contextmanager
def mqtt_sources(pipeline: Pipeline, capture: Capture) -> Iterator[None]:
    with ExitStack() as running:
        for source in pipeline.options.sources:
            if isinstance(source, MqttSource) and source.config:
                running.callback(Subscriber(source.id, source.config, pipeline, capture).close)
        yield


class Subscriber:
    """paho's thread receives. Ours stores what has gathered, one parcel at a time."""

    def __init__(self, id: str, config: MqttConfig, pipeline: Pipeline, capture: Capture) -> None:
        paho = import_extra("paho.mqtt.client", "paho-mqtt>=2", "an mqtt source")
        self._id, self._capture = id, capture
        matched = {table.match.topic: 1 for table in pipeline.tables_of(id)}
        self._filters = {t.filter: t.qos for t in config.topics} if config.topics else matched
        self._stream = lru_cache(maxsize=2**16)(
            lambda topic: Stream(Channel(topic, "", "json", origin=id))
        )
        self._changed = threading.Condition()
        self._waiting: list[tuple[Entry, tuple[int, int] | None]] = []
        """Each entry, with its connection and packet id if the broker wants it acknowledged."""
        self._waiting_bytes = self._connection = 0
        self._closing = False
        self._complaint: str | None = None

        url = urlsplit(config.url.get_secret_value())
        host, port = url.hostname, url.port or MQTT_PORTS[url.scheme]
        self._broker = f"{host}:{port}"
        self._client = client = paho.Client(
            paho.CallbackAPIVersion.VERSION2,
            config.client_id or f"thadam-{pipeline.node_id}-{id}",
            clean_session=config.clean_start,
            manual_ack=True,
        )
        username = (
            config.username.get_secret_value() if config.username else unquote(url.username or "")
        )
        password = (
            config.password.get_secret_value() if config.password else unquote(url.password or "")
        )
        if username:
            client.username_pw_set(username, password or None)
        if config.tls or MQTT_PORTS[url.scheme] == MQTT_PORTS["mqtts"]:
            client.tls_set_context(_tls_context(config.tls or Tls(), pipeline.base))
        client.on_connect, client.on_message = self._on_connect, self._on_message
        client.on_subscribe, client.on_disconnect = self._on_subscribe, self._on_disconnect
        client.on_connect_fail = self._on_connect_fail
        client.reconnect_delay_set(1, 15)
        client.connect_async(host, port, keepalive=30)
        self._thread = threading.Thread(target=self._store_loop, name="thadam-mqtt", daemon=True)
        self._thread.start()
        client.loop_start()

    def _on_connect(
        self, client: Any, data: None, flags: Any, reason: Any, properties: Any
    ) -> None:
        if reason.is_failure:
            self._complain(f"refuses us ({reason})")
            return
        self._complaint = None
        if self._filters:
            client.subscribe(list(self._filters.items()))

    def _on_subscribe(
        self, client: Any, data: None, id: int, reasons: Any, properties: Any
    ) -> None:
        for name, reason in zip(self._filters, reasons, strict=False):
            if reason.is_failure:
                log.error("%s: the broker refuses the subscription to %s", self._id, name)
            else:
                log.info("capturing %s from %s", name, self._broker)

    def _on_connect_fail(self, client: Any, data: None) -> None:
        # paho calls this while it is handling the exception, and passes it no other way.
        self._complain(f"cannot be reached ({sys.exc_info()[1]})")

    def _on_disconnect(self, client: Any, *_: Any) -> None:
        with self._changed:
            # The broker will send again what was not acknowledged, perhaps under other ids.
            self._connection += 1
        if not self._closing and self._complaint is None:
            self._complain("has gone away")

    def _complain(self, what: str) -> None:
        if what != self._complaint:
            log.warning("%s: the broker at %s %s; trying again", self._id, self._broker, what)
        self._complaint = what

    def _on_message(self, client: Any, data: None, message: Any) -> None:
        try:
            topic = message.topic
        except UnicodeDecodeError:
            topic = "\ufffd"
        entry = (time.time_ns(), 0, 0, message.payload, self._stream(topic), False)
        with self._changed:
            # Waiting here stops the socket being read, which leaves the backlog with the broker.
            self._changed.wait_for(lambda: self._closing or not self._is_full())
            self._waiting.append((entry, (self._connection, message.mid) if message.qos else None))
            self._waiting_bytes += len(message.payload)
            self._changed.notify_all()

    def _is_full(self) -> bool:
        return self._waiting_bytes >= _MAX_WAITING_BYTES or len(self._waiting) >= _MAX_WAITING

    def _store_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                # The broker sends only a few unacknowledged messages, so those are not held up.
                self._changed.wait_for(
                    lambda: self._closing or self._waiting[-1][1], _GATHER_SECONDS
                )
                parcel, self._waiting, self._waiting_bytes = self._waiting, [], 0
                self._changed.notify_all()
            if not parcel:
                return
            entries = [entry for entry, _ in parcel]
            for entry in entries:
                self._capture.counts.setdefault(entry[4].channel.topic, TopicCount()).blind += 1
            if not (owed := [packet for _, packet in parcel if packet]):
                self._capture.intake.put(entries)
            elif self._store_durably(entries, [entry for entry, packet in parcel if not packet]):
                with self._changed:
                    for connection, id in owed:
                        if connection == self._connection:
                            self._client.ack(id, 1)

    def _store_durably(self, entries: list[Entry], unrepeatable: list[Entry]) -> bool:
        """`unrepeatable` are those of the entries that the broker will not send again."""
        receipts: SimpleQueue[Outcome] = SimpleQueue()
        while True:
            self._capture.intake.put(entries, receipts.put)
            if (outcome := receipts.get()) is Outcome.SYNCED:
                return True
            if outcome is Outcome.WRITTEN:
                entries = unrepeatable = []
            with self._changed:
                if self._changed.wait_for(lambda: self._closing, _RETRY_SECONDS):
                    break
        self._capture.intake.put(unrepeatable)
        return False

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(_CLOSE_SECONDS)
        self._client.disconnect()


def _tls_context(tls: Tls, base: Path) -> object:
    import ssl

    try:
        context = ssl.create_default_context(cafile=tls.ca_file and base / tls.ca_file)
        if tls.cert_file:
            context.load_cert_chain(base / tls.cert_file, tls.key_file and base / tls.key_file)
    except OSError as error:
        raise UsageError(f"the files under tls cannot be loaded: {error}") from error
    return context
