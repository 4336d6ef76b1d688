"""Reading incidents with other people's readers."""

import json

from mcap.reader import make_reader

import thadam_ros
from demo.messages import definition
from support import T0
from support.bags import write_mcap
from support.pipelines import save
from thadam_ros.model.batch import Channel
from thadam_ros.wal.received import Received, Route, Stream


def incidents(root):
    """Each incident's facts, with its folder, in the order of their names."""
    paths = sorted(root.glob("incidents/*/incident.json"))
    return [json.loads(path.read_text()) | {"bag": path.parent} for path in paths]


def windows(root, unit=10**9):
    return [
        (own["trigger"], *((own[key] - T0) / unit for key in ("fired", "start", "end")))
        for own in incidents(root)
    ]


def messages_in(bag):
    """The topic, log time and bytes of each message, as stored, by the mcap library."""
    found = []
    for path in sorted(bag.glob("*.mcap"), key=lambda path: int(path.stem.rpartition("_")[2])):
        with path.open("rb") as stream:
            records = make_reader(stream, validate_crcs=True).iter_messages(log_time_order=False)
            found += [(channel.topic, own.log_time, own.data) for _, channel, own in records]
    return found


def at_desk(content, root, messages, **options):
    bag = write_mcap(root.parent / "a.mcap", messages, **options)
    thadam_ros.convert(bag, root, config=save(root.parent / "p.yaml", content))


class Streams:
    """Turns a bag's messages into what a drain gives."""

    def __init__(self, latched=(), ring=()):
        self._latched, self._ring, self._known = latched, ring, {}

    def __call__(self, messages):
        parts = []
        for topic, kind, time, data in messages:
            if topic not in self._known:
                channel = Channel(topic, kind, "cdr", "ros2msg", definition(kind).encode())
                route = Route.RING if topic in self._ring else Route.WAL
                self._known[topic] = Stream(channel, topic in self._latched, route)
            parts.append(Received.of(self._known[topic], [data], [time]))
        return Received.concat(parts)
