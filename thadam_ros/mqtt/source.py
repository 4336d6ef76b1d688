"""Feeding the WAL from MQTT brokers. A QoS 1 message is acknowledged only once it is synced."""

from __future__ import annotations

import logging
import re
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from thadam_ros.capture.capture import Capture
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import MQTT_PORTS, MqttConfig, MqttSource, Tls
from thadam_ros.model.batch import Channel
from thadam_ros.model.errors import UsageError
from thadam_ros.mqtt.subscriptions import SourceMemory, without_overlaps
from thadam_ros.store.folder import STATE
from thadam_ros.system.process import import_extra
from thadam_ros.wal.queue import WriteResult
from thadam_ros.wal.received import Received, Stream

log = logging.getLogger(__name__)

_MAX_WAITING_BYTES = 16 * 2**20
_MAX_WAITING = 10_000
_GATHER_SECONDS = 0.02
_RETRY_SECONDS = 1.0
_CLOSE_SECONDS = 0.5
_SAVE_SECONDS = 1.0


def capture_live(pipeline: Pipeline, data_dir: Path, stop: threading.Event) -> int:
    """Run a pipeline whose only live sources are MQTT, with no ROS."""
    capture = Capture.open(pipeline, data_dir)
    try:
        capture.start(stop)
        with closing(MqttSources(capture)) as sources:
            sources.follow(pipeline)
            log.info("writing to %s", capture.folder.root)
            stop.wait()
    finally:
        status = capture.stop()
    return status


class MqttSources:
    """Keeps each of a pipeline's MQTT sources subscribed, until it is closed."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._running: dict[str, tuple[object, Subscriber]] = {}

    def follow(self, pipeline: Pipeline) -> None:
        """Have this pipeline's sources. One that is as it was keeps its connection."""
        wanted = _configs(pipeline)
        settings = {
            id: (config, None if config.topics else {t.match.topic for t in pipeline.tables_of(id)})
            for id, config in wanted.items()
        }
        for id, (before, _) in list(self._running.items()):
            if settings.get(id) != before:
                self._running.pop(id)[1].close()
        for id in wanted.keys() - self._running.keys():
            self._running[id] = settings[id], Subscriber(id, wanted[id], pipeline, self._capture)

    def close(self) -> None:
        """Store what has gathered, and leave the brokers."""
        while self._running:
            self._running.popitem()[1][1].close()


def check_mqtt_sources(pipeline: Pipeline) -> None:
    """Raise if a source's library or certificates cannot be loaded. Nothing is contacted."""
    for id, config in _configs(pipeline).items():
        _new_client(id, config, pipeline)


def _configs(pipeline: Pipeline) -> dict[str, MqttConfig]:
    sources = pipeline.options.sources
    return {own.id: own.config for own in sources if isinstance(own, MqttSource) and own.config}


class _Packet(NamedTuple):
    """What to acknowledge. A packet's id means something only on its own connection."""

    connection: int
    id: int


class _Delivery(NamedTuple):
    """One message, with its packet if the broker wants it acknowledged."""

    message: Received
    packet: _Packet | None
    is_retained: bool


class Subscriber:
    """One MQTT source. paho's thread receives, and ours stores what has gathered."""

    def __init__(self, id: str, config: MqttConfig, pipeline: Pipeline, capture: Capture) -> None:
        self._id = id
        self._capture = capture
        if config.topics:
            self._wanted: dict[str, int] = {topic.filter: topic.qos for topic in config.topics}
        else:
            self._wanted = {table.match.topic: 1 for table in pipeline.tables_of(id)}
        self._filters = without_overlaps(self._wanted)
        self._memory = SourceMemory(capture.folder.root / STATE / f"mqtt-{id}.json")
        self._stream = lru_cache(maxsize=2**16)(self._new_stream)
        self._is_wanted = lru_cache(maxsize=2**16)(self._matches_a_filter)
        self._changed = threading.Condition()
        self._waiting: list[_Delivery] = []
        self._waiting_bytes = 0
        self._connection = 0
        self._closing = False
        self._has_unstored = False
        self._is_resumed = False
        """Whether the broker has kept our session, with these same filters."""
        self._complaint: str | None = None

        url = urlsplit(config.url.get_secret_value())
        port = url.port or MQTT_PORTS[url.scheme]
        self._broker = f"{url.hostname}:{port}"
        self._client = _new_client(id, config, pipeline)
        self._client.on_connect = self._on_connect
        self._client.on_connect_fail = self._on_connect_fail
        self._client.on_disconnect = self._on_disconnect
        self._client.on_subscribe = self._on_subscribe
        self._client.on_unsubscribe = self._on_unsubscribe
        self._client.on_message = self._on_message
        self._client.connect_async(url.hostname, port, keepalive=30)
        self._thread = threading.Thread(target=self._store_loop, name="thadam-mqtt", daemon=True)
        self._thread.start()
        self._client.loop_start()

    def _new_stream(self, topic: str) -> Stream:
        return Stream(Channel(topic, "", "json", origin=self._id))

    def _matches_a_filter(self, topic: str) -> bool:
        """The broker may send more: for a wider filter, or one that an old session still has."""
        from paho.mqtt.client import topic_matches_sub

        filters = (re.sub(r"^\$(share/[^/]+|queue)/", "", name) for name in self._wanted)
        return any(topic_matches_sub(name, topic) for name in filters)

    def _on_connect(
        self, client: Any, data: None, flags: Any, reason: Any, properties: Any
    ) -> None:
        if reason.is_failure:
            self._complain(f"refuses us ({reason})")
            return
        self._complaint = None
        self._report(None)
        self._is_resumed = flags.session_present and self._memory.filters == list(self._filters)
        if self._filters:
            client.subscribe(list(self._filters.items()))
        removed = [name for name in self._memory.filters if name not in self._filters]
        self._memory.filters = [*self._filters, *removed]
        if removed:
            client.unsubscribe(removed)

    def _on_unsubscribe(self, *_: Any) -> None:
        self._memory.filters = list(self._filters)

    def _on_subscribe(
        self, client: Any, data: None, id: int, reasons: Any, properties: Any
    ) -> None:
        for name, reason in zip(self._filters, reasons, strict=False):
            if reason.is_failure:
                log.error("%s: the broker refuses the subscription to %s", self._id, name)
                self._report(f"refuses the subscription to {name}")
                continue
            if reason.value < self._filters[name]:
                log.warning(
                    "%s: the broker grants only QoS 0 for %s, so messages can be lost unseen",
                    self._id,
                    name,
                )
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
        self._report(what)

    def _report(self, what: str | None) -> None:
        """Tell the capture's health what is wrong with the broker, if anything is."""
        error = what and f"{self._id}: the broker at {self._broker} {what}"
        self._capture.sources.errors[f"mqtt {self._id}"] = error

    def _on_message(self, client: Any, data: None, message: Any) -> None:
        try:
            topic = message.topic
        except UnicodeDecodeError:
            topic = "\ufffd"
        received = Received.of(self._stream(topic), [message.payload], [time.time_ns()])
        with self._changed:
            # Waiting here stops the socket being read, which leaves the backlog with the broker.
            self._changed.wait_for(lambda: self._closing or not self._is_full())
            packet = _Packet(self._connection, message.mid) if message.qos else None
            self._waiting.append(_Delivery(received, packet, message.retain))
            self._waiting_bytes += len(message.payload)
            self._changed.notify_all()

    def _is_full(self) -> bool:
        return self._waiting_bytes >= _MAX_WAITING_BYTES or len(self._waiting) >= _MAX_WAITING

    def _store_loop(self) -> None:
        saved_at = time.monotonic()
        while (deliveries := self._gather()) or not self._closing:
            if deliveries and not self._store(deliveries):
                continue
            has_retained = any(delivery.is_retained for delivery in deliveries)
            if has_retained or time.monotonic() - saved_at >= _SAVE_SECONDS:
                self._save_memory()
                saved_at = time.monotonic()
        self._save_memory()

    def _save_memory(self) -> None:
        queue = self._capture.queue
        if not self._has_unstored and queue.wait(_CLOSE_SECONDS) and not queue.drop_reason:
            self._memory.save()

    def _store(self, deliveries: Sequence[_Delivery]) -> bool:
        """Store the new messages, and acknowledge all. False if the source closed first."""
        new = [delivery for delivery in deliveries if self._is_news(delivery)]
        messages = Received.concat([delivery.message for delivery in new])
        for topic in messages.by_topic():
            self._capture.topics[topic].loss_unknown += 1
        packets = [delivery.packet for delivery in deliveries if delivery.packet]
        if not packets or self._capture.is_paused:
            self._capture.put(messages)
            self._acknowledge(packets)
            return True
        self._capture.look_for_leap()
        self._capture.monitor.put(messages)
        sent_once = Received.concat([delivery.message for delivery in new if not delivery.packet])
        if not self._store_durably(messages, sent_once):
            self._has_unstored = True
            return False
        self._acknowledge(packets)
        return True

    def _is_news(self, delivery: _Delivery) -> bool:
        topic = delivery.message.stream[0].channel.topic
        payload = delivery.message.payload[0]
        was_queued = self._is_resumed and delivery.packet is not None
        if not self._is_wanted(topic):
            return False
        return self._memory.is_news(topic, payload, delivery.is_retained, was_queued)

    def _gather(self) -> list[_Delivery]:
        """The next messages to store. There are none after a quiet second, or once closing."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting or self._closing, _SAVE_SECONDS):
                return []
            # The broker sends only a few unacknowledged messages, so those are not held up.
            self._changed.wait_for(
                lambda: self._closing or self._waiting[-1].packet, _GATHER_SECONDS
            )
            deliveries = self._waiting
            self._waiting = []
            self._waiting_bytes = 0
            self._changed.notify_all()
        return deliveries

    def _store_durably(self, messages: Received, sent_once: Received) -> bool:
        """`sent_once` are those of the messages that the broker will not send again."""
        receipts: SimpleQueue[WriteResult] = SimpleQueue()
        unwritten = messages
        losses = self._capture.wal.losses
        while True:
            self._capture.queue.put(unwritten, receipts.put)
            result = receipts.get()
            if result is WriteResult.SYNCED and losses == self._capture.wal.losses:
                return True
            if result is WriteResult.SYNCED:  # But an earlier, failed sync has lost some pages.
                unwritten = messages
                losses = self._capture.wal.losses
            elif result is WriteResult.WRITTEN:
                unwritten = Received()
                sent_once = Received()
            with self._changed:
                if self._changed.wait_for(lambda: self._closing, _RETRY_SECONDS):
                    break
        self._capture.queue.put(sent_once)
        return False

    def _acknowledge(self, packets: Sequence[_Packet]) -> None:
        with self._changed:
            for packet in packets:
                if packet.connection == self._connection:
                    self._client.ack(packet.id, 1)

    def close(self) -> None:
        """Store what has gathered, and leave the broker."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(_CLOSE_SECONDS)
        self._client.disconnect()
        self._report(None)


def _new_client(source_id: str, config: MqttConfig, pipeline: Pipeline) -> Any:
    paho = import_extra("paho.mqtt.client", "paho-mqtt>=2", "an mqtt source")
    client = paho.Client(
        paho.CallbackAPIVersion.VERSION2,
        config.client_id or f"thadam-{pipeline.node_id}-{source_id}",
        clean_session=config.clean_start,
        manual_ack=True,
    )
    url = urlsplit(config.url.get_secret_value())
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
    client.reconnect_delay_set(1, 15)
    return client


def _tls_context(tls: Tls, base: Path) -> object:
    import ssl

    try:
        context = ssl.create_default_context(cafile=tls.ca_file and base / tls.ca_file)
        if tls.cert_file:
            context.load_cert_chain(base / tls.cert_file, tls.key_file and base / tls.key_file)
    except OSError as error:
        raise UsageError(f"the files under tls cannot be loaded: {error}") from error
    return context
