"""Following other nodes' parameters, on a thread and a hidden node of its own.

Each node is asked for all of them when it appears, and /parameter_events then gives the changes.
A node that restarts can announce its values before it is discovered, so it is asked again at times.
"""

from __future__ import annotations

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterEvent
from rcl_interfaces.srv import GetParameters, ListParameters
from rclpy.executors import SingleThreadedExecutor

from thadam_ros.system.disk import Closing

_TYPES = (
    "not_set", "bool", "integer", "double", "string",
    "byte_array", "bool_array", "integer_array", "double_array", "string_array",
)  # fmt: skip
_TURN_SECONDS = 0.2
_ANSWER_SECONDS = 5.0
_AGAIN_SECONDS = 30.0
_EVENTS_QUEUED = 5000

_Row = dict[str, Any]
_UNSET: _Row = {"type": _TYPES[0]}


class ParameterWatch(Closing):
    """Leaves a line of JSON in `rows` for each value that is new. It starts with its first node."""

    def __init__(self, node: Any) -> None:
        self.rows: deque[str] = deque()
        self.error: str | None = None
        self._name = f"_{node.get_name()}_parameters"
        self._namespace = node.get_namespace()
        self._wanted: Collection[str] = ()
        self._peers: Mapping[str, _Peer] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="thadam-parameters", daemon=True)

    def follow(self, names: Collection[str]) -> None:
        """Follow just these nodes from now on."""
        self._wanted = names
        if names and not self._thread.ident:
            self._thread.start()

    def unanswered(self, seconds: float) -> list[str]:
        """The nodes that have been asked for this long, and have yet to give their parameters."""
        since = time.monotonic() - seconds
        return [name for name, own in self._peers.items() if own.unanswered_since < since]

    def close(self) -> None:
        self._stop.set()
        if self._thread.ident:
            self._thread.join()

    def _run(self) -> None:
        try:
            node = rclpy.create_node(
                self._name,
                namespace=self._namespace,
                use_global_arguments=False,
                enable_rosout=False,
                start_parameter_services=False,
            )
            self._spin(node)
            node.destroy_node()
        except Exception as error:  # rclpy's errors have no common base.
            self.error = f"parameters are not followed any more: {error!r}"

    def _spin(self, node: Any) -> None:
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        node.create_subscription(ParameterEvent, "/parameter_events", self._hear, _EVENTS_QUEUED)
        while not self._stop.is_set():
            old = self._peers
            self._peers = {own: old.get(own) or _Peer(node, own, self.rows) for own in self._wanted}
            for name in old.keys() - self._peers.keys():
                old[name].close()
            for peer in self._peers.values():
                peer.ask_if_due()
            executor.spin_once(timeout_sec=_TURN_SECONDS)
        executor.shutdown()

    def _hear(self, event: Any) -> None:
        if peer := self._peers.get(event.node):
            changed = (*event.new_parameters, *event.changed_parameters)
            deleted = {own.name: _UNSET for own in event.deleted_parameters}
            peer.learn({own.name: _row_of(own.value) for own in changed} | deleted)


class _Peer:
    """One node whose parameters are followed."""

    def __init__(self, node: Any, name: str, rows: deque[str]) -> None:
        self.unanswered_since = time.monotonic()
        self._node = node
        self._name = name
        self._rows = rows
        self._lister = node.create_client(ListParameters, f"{name}/list_parameters")
        self._getter = node.create_client(GetParameters, f"{name}/get_parameters")
        self._known: dict[str, _Row] = {}
        self._heard: set[str] = set()
        """Those that have changed since it was asked, and whose answer may thus be out of date."""
        self._requests: list[tuple[Any, Any]] = []
        self._due = 0.0

    def close(self) -> None:
        self._node.destroy_client(self._lister)
        self._node.destroy_client(self._getter)

    def ask_if_due(self) -> None:
        if not (self._lister.service_is_ready() and self._getter.service_is_ready()):
            self._due = 0.0
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + _ANSWER_SECONDS
            self.unanswered_since = min(self.unanswered_since, time.monotonic())
            while self._requests:
                client, future = self._requests.pop()
                client.remove_pending_request(future)
            self._heard.clear()
            self._send(self._lister, ListParameters.Request(), self._listed)

    def _send(self, client: Any, request: Any, then: Callable[[Any], None]) -> None:
        future = client.call_async(request)
        future.add_done_callback(lambda done: None if done.cancelled() else then(done.result()))
        self._requests.append((client, future))

    def _listed(self, reply: Any) -> None:
        self._take(dict.fromkeys(self._known.keys() - set(reply.result.names), _UNSET))
        self._get(reply.result.names)

    def _get(self, names: Sequence[str]) -> None:
        self._send(self._getter, GetParameters.Request(names=names), partial(self._got, names))

    def _got(self, names: Sequence[str], reply: Any) -> None:
        """A node gives no value at all if one of them is declared and has none."""
        if len(reply.values) == len(names):
            self._take(dict(zip(names, map(_row_of, reply.values), strict=True)))
        elif names[1:]:
            self._get(names[: len(names) // 2])
            self._get(names[len(names) // 2 :])
        if all(future.done() for _, future in self._requests):
            self.unanswered_since = math.inf
            self._due = time.monotonic() + _AGAIN_SECONDS

    def _take(self, answer: Mapping[str, _Row]) -> None:
        self._note({name: row for name, row in answer.items() if name not in self._heard})

    def learn(self, changes: Mapping[str, _Row]) -> None:
        self._heard.update(changes)
        self._note(changes)

    def _note(self, values: Mapping[str, _Row]) -> None:
        for name, row in sorted(values.items()):
            if row != self._known.get(name, _UNSET):
                self._known[name] = row
                self._rows.append(json.dumps({"node": self._name, "name": name, **row}))


def _row_of(value: Any) -> _Row:
    """Text stays as it is, and all else is JSON. A single number is given as one too."""
    if not 0 < value.type < len(_TYPES):
        return _UNSET
    kind = _TYPES[value.type]
    own = getattr(value, f"{kind}_value")
    if kind.endswith("_array"):
        own = list(b"".join(own) if kind == "byte_array" else own)
    row = {"type": kind, "value": own if kind == "string" else json.dumps(own)}
    is_number = kind in ("integer", "double") and math.isfinite(own)
    return row | ({"number": float(own)} if is_number else {})
