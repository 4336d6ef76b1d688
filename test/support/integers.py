"""The smallest live workload: integers on a topic, into the dataset `d`."""

from support import eventually, has_module
from support.capture import wal_payloads
from support.pipelines import column, dataset, document, fields, stored

INT32 = "std_msgs/msg/Int32"


def numbers(topic="/n", source=None, **sections):
    return document(
        dataset(fields(data="i32"), topic, decode="ros2"),
        kind="ros2_live",
        source=source,
        **sections,
    )


def counts_losses():
    """Whether the middleware gives sequence numbers. Cyclone and Humble's rclpy do not."""
    from rclpy.utilities import get_rmw_implementation_identifier

    return "fastrtps" in get_rmw_implementation_identifier() and has_module("rclpy.event_handler")


def send(publisher, values):
    for value in values:
        publisher.publish(publisher.msg_type(data=value))


def values(robot):
    return column(stored(robot.data), "data")


def flushed(robot, count):
    """The values, once there are `count`. DDS may hold a publisher's first ones for seconds."""
    eventually(lambda: robot.call("flush").success and len(values(robot)) >= count)
    return values(robot)


def logged(robot, count, topic="/n"):
    """Wait until `count` messages are in the WAL, without having them committed."""
    eventually(lambda: len(list(wal_payloads(robot.data, topic))) >= count)
