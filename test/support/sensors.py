"""Many messages quickly: each type is serialised once, and its stamp and numbers are patched in."""

import random
import struct
from functools import cache

from demo.circling_robot import link
from support import SECOND, T0
from support.bags import TF, Message, message, write_mcap

IMU, ODOMETRY = "sensor_msgs/msg/Imu", "nav_msgs/msg/Odometry"
VENDOR = "vendor_msgs/msg/Status"
"""No bag has its definition."""
_STAMP = 1234567 * SECOND + 7654321
_SLOTS = [1.25e100, 2.25e100, 3.25e100, 4.25e100]


def _values(kind, frame):
    a, b, c, d = _SLOTS
    header = {"header": {"stamp": _STAMP, "frame_id": frame}}
    parent, _, child = frame.partition(">")
    edge = link(_STAMP, parent, child, {"x": a, "y": b})
    edge["transform"]["rotation"] = {"z": c, "w": d}
    return {
        IMU: header | {"linear_acceleration": {"x": a, "y": b, "z": c}, "orientation": {"w": 1}},
        ODOMETRY: header
        | {
            "pose": {"pose": {"position": {"x": a, "y": b}, "orientation": {"w": 1}}},
            "twist": {"twist": {"linear": {"x": c}}},
        },
        TF: {"transforms": [edge]},
        "geometry_msgs/msg/PoseStamped": header
        | {"pose": {"position": {"x": a, "y": b}, "orientation": {"w": 1}}},
        "geometry_msgs/msg/Twist": {"linear": {"x": a}},
        "geometry_msgs/msg/Vector3Stamped": header | {"vector": {"x": a, "y": b, "z": c}},
        "rosgraph_msgs/msg/Clock": {"clock": _STAMP},
        "sensor_msgs/msg/CompressedImage": header | {"format": "jpeg"},
        "sensor_msgs/msg/FluidPressure": header | {"fluid_pressure": a},
        "sensor_msgs/msg/JointState": header | {"name": ["hip", "knee"], "position": [a, b]},
        "sensor_msgs/msg/MagneticField": header | {"magnetic_field": {"x": a, "y": b, "z": c}},
        "sensor_msgs/msg/NavSatFix": header | {"latitude": a, "longitude": b},
        "sensor_msgs/msg/Temperature": header | {"temperature": a},
        "std_msgs/msg/Float64": {"data": a},
    }[kind]


@cache
def _template(kind, frame):
    data = b"\0\1\0\0abcd" if kind == VENDOR else message("", kind, 0, **_values(kind, frame)).data
    stamp_at = data.find(struct.pack("<iI", *divmod(_STAMP, SECOND)))
    return data, stamp_at, [data.find(struct.pack("<d", slot)) for slot in _SLOTS]


def made(topic, kind, time, stamp, numbers=(), frame="base"):
    """A message whose first floats are `numbers`. The `frame` of a transform is `parent>child`."""
    data, stamp_at, places = _template(kind, frame)
    patched = bytearray(data)
    if stamp_at >= 0:
        struct.pack_into("<iI", patched, stamp_at, *divmod(stamp, SECOND))
    for place, number in zip(places, [*numbers, *(0, 0, 0, 1)[len(numbers) :]], strict=True):
        if place >= 0:
            struct.pack_into("<d", patched, place, number)
    return Message(topic, kind, time, bytes(patched))


def ns(seconds):
    return round(seconds * SECOND)


def save(path, messages, **options):
    return write_mcap(path, messages, {VENDOR: ("ros2msg", "")}, **options)


class Rig:
    """A sound robot of a few topics with jitter, and a random name, rate and moment for a fault."""

    def __init__(self, seed, seconds=40):
        self.random = rng = random.Random(seed)
        self.seconds = seconds
        self.topic = rng.choice(["/left/data", "/r2/unit_7/raw", "/Mast", "/head/out"])
        self.rate = rng.choice([5, 10, 15, 30, 60])
        self.moment = rng.uniform(0.3, 0.6) * seconds
        self.messages = []
        self.add("/imu", IMU, 20)
        self.add("/pose", "geometry_msgs/msg/PoseStamped", 2, lambda t: (t / 4,))
        self.add("/tf", TF, 10, lambda t: (t / 4,), frame="odom>base")

    def noise(self, _=None):
        return [mean + self.random.gauss(0, 0.02) for mean in (0.1, -0.2, 9.8)]

    def add(self, topic=None, kind=IMU, rate=None, numbers=None, stamp=None, keep=None, **options):
        """Each function is given the second. `stamp` gives a second too, or None for zero."""
        rate = rate or self.rate
        phase = self.random.uniform(0, 1 / rate)
        for t in (phase + tick / rate for tick in range(int(self.seconds * rate))):
            if keep is None or keep(t):
                stamped = stamp(t) if stamp else t
                time = T0 + ns(t + 0.002 + self.random.uniform(0, min(0.1 / rate, 0.005)))
                values = (numbers or self.noise)(t)
                sent = 0 if stamped is None else T0 + ns(stamped)
                self.messages.append(made(topic or self.topic, kind, time, sent, values, **options))
        return self

    def once(self, topic, kind, second, **values):
        self.messages.append(message(topic, kind, T0 + ns(second), **values))
        return self

    def save(self, path):
        return save(path, sorted(self.messages, key=lambda own: own.time))


def cloud(time, points, frame, stamp=None):
    """A PointCloud2 of a structured array."""
    kinds = {"u2": 4, "f4": 7, "f8": 8}
    fields = [
        {"name": name, "offset": offset, "datatype": kinds[kind.str[1:]], "count": 1}
        for name, (kind, offset) in points.dtype.fields.items()
    ]
    sizes = {
        "height": 1,
        "width": len(points),
        "point_step": points.itemsize,
        "row_step": points.nbytes,
    }
    header = {"stamp": time if stamp is None else stamp, "frame_id": frame}
    data = list(points.tobytes())
    return message(
        "/points",
        "sensor_msgs/msg/PointCloud2",
        time,
        header=header,
        fields=fields,
        data=data,
        **sizes,
    )
