"""Bags written by other people's code: rosbags serialises, and mcap or sqlite3 stores."""

import dataclasses
import json
import sqlite3
from contextlib import closing

import numpy as np

from demo.messages import Message, message, write_bag
from support import SECOND, T0

POSE, JOINTS, TF = (
    "geometry_msgs/msg/PoseStamped",
    "sensor_msgs/msg/JointState",
    "tf2_msgs/msg/TFMessage",
)
STRING = "std_msgs/msg/String"


def pose(time, x=0.0, w=1.0, frame="map", topic="/pose", stamp=None):
    header = {"stamp": time - 1000 if stamp is None else stamp, "frame_id": frame}
    return message(
        topic, POSE, time, header=header, pose={"position": {"x": x}, "orientation": {"w": w}}
    )


def poses(count, step=SECOND // 100, start=T0, **others):
    return [pose(start + i * step, float(i), **others) for i in range(count)]


def static(time, *frames):
    """A message on /tf_static that places these child frames, stamped as it is sent."""
    header = {"stamp": time, "frame_id": "base"}
    links = [{"header": header, "child_frame_id": frame} for frame in frames]
    return message("/tf_static", "tf2_msgs/msg/TFMessage", time, transforms=links)


def json_message(topic, time, value):
    return Message(
        topic, "json", time, value if isinstance(value, bytes) else json.dumps(value).encode()
    )


def write_mcap(path, messages, schemas=None, **options):
    """A bag that may also hold the messages of `json_message`."""
    return write_bag(path, messages, {"json": ("jsonschema", "{}")} | (schemas or {}), **options)


def write_db3(path, messages, distro=None, journal="DELETE"):
    """As Humble and earlier wrote it, with no definitions. Returns the open connection."""
    path.parent.mkdir(parents=True, exist_ok=True)
    db = sqlite3.connect(path)
    db.execute(f"PRAGMA journal_mode = {journal}")
    db.execute("CREATE TABLE topics(id INTEGER PRIMARY KEY, name, type, serialization_format)")
    db.execute("CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id, timestamp, data BLOB)")
    if distro:
        db.execute("CREATE TABLE schema(schema_version, ros_distro)")
        db.execute("INSERT INTO schema VALUES (3, ?)", (distro,))
    topics = list(dict.fromkeys(m[:2] for m in messages))
    db.executemany("INSERT INTO topics VALUES (NULL, ?, ?, 'cdr')", topics)
    rows = [(topics.index(m[:2]) + 1, m.time, m.data) for m in messages]
    db.executemany("INSERT INTO messages VALUES (NULL, ?, ?, ?)", rows)
    db.commit()
    return db


def db3(path, messages, **options):
    with closing(write_db3(path, messages, **options)):
        return path


def reference_value(value, tokens):
    """The value at a generated pointer in a message from rosbags, in plain Python."""
    if tokens:
        if tokens[0] == "*":
            return [reference_value(item, tokens[1:]) for item in value]
        return reference_value(getattr(value, tokens[0]), tokens[1:])
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype == np.uint8 else value.tolist()
    if isinstance(value, list):
        return [reference_value(item, ()) for item in value]
    return value.sec * SECOND + value.nanosec if dataclasses.is_dataclass(value) else value
