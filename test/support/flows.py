"""Topics whose x is the second at which each message arrived, and answers as plain columns."""

import thadam_ros
from demo.circling_robot import link
from support import SECOND, T0
from support.bags import TF, message, pose

A, B = "a=/a.pose.position.x", "b=/b.pose.position.x"
BASE = "b=tf[odom,base].translation.x"


def at(seconds, origin=T0):
    return origin + round(seconds * SECOND)


def seconds(first, end, rate=10):
    return [tick / rate for tick in range(round(first * rate), round(end * rate))]


def flow(topic, moments, ahead=0, plus=0, origin=T0, stamp=None):
    """Poses, or the edge from odom to base. `stamp(second)` takes the place of `ahead`."""
    made = []
    for second in moments:
        time = at(second, origin)
        stamped = stamp(second) if stamp else time + round(ahead * SECOND)
        if topic == "/tf":
            edge = link(stamped, "odom", "base", {"x": second + plus})
            made.append(message(topic, TF, time, transforms=[edge]))
        else:
            made.append(pose(time, second + plus, topic=topic, stamp=stamped))
    return made


def mount(time, x, child="camera"):
    return message("/tf_static", TF, time, transforms=[link(time, "base", child, {"x": x})])


def in_order(*flows):
    return sorted((own for messages in flows for own in messages), key=lambda own: own.time)


def columns(table):
    """All but its times, as lists."""
    return {name: table[name].to_pylist() for name in table.column_names if "time" not in name}


def exported(source, *signals, **options):
    return columns(thadam_ros.export(source, signals, **options))
