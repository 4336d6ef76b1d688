"""ROS 1 bags, which rosbags serialises and writes."""

from rosbags.convert.converter import migrate_bytes
from rosbags.rosbag1 import Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from demo.messages import STORE, Message, build

NOETIC = get_typestore(Stores.ROS1_NOETIC)
for _name in ("tf/msg/tfMessage", "tf2_msgs/msg/TFMessage"):
    NOETIC.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", _name))


def ros1_message(topic, kind, time, **values):
    return Message(
        topic, kind, time, bytes(NOETIC.serialize_ros1(build(kind, values, NOETIC), kind))
    )


def as_ros1(messages):
    """Those of ROS 2 whose types ROS 1 has too."""
    cache = {}
    for own in messages:
        if own.type in NOETIC.types:
            kinds = own.type, own.type
            data = migrate_bytes(
                STORE, NOETIC, *kinds, cache, own.data, src_is2=True, dst_is2=False
            )
            yield own._replace(data=bytes(data))


def write_ros1(
    path, messages, compression=None, chunk_bytes=2**16, latched=(), store=NOETIC, bare=()
):
    """A topic may end in `#publisher`. The types in `bare` get their hash and no definition."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = Writer(path)
    writer.chunk_threshold = chunk_bytes
    if compression:
        writer.set_compression(Writer.CompressionFormat[compression.upper()])
    connections = {}
    with writer:
        for source, kind, time, data in messages:
            if (source, kind) not in connections:
                topic, _, publisher = source.partition("#")
                text, md5sum = store.generate_msgdef(kind)
                connections[source, kind] = writer.add_connection(
                    topic,
                    kind,
                    msgdef="" if kind in bare else text,
                    md5sum=md5sum,
                    callerid=publisher or "/node",
                    latching=int(source in latched),
                )
            writer.write(connections[source, kind], time, data)
    return path
