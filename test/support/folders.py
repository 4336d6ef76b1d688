"""Looking at a whole data folder, and bags of a type whose fields a test chooses."""

import json
import struct

from support.bags import Message, write_mcap

READING = "power_msgs/msg/Reading"


def parquet_files(root):
    """The bytes of every finished file, to tell that a command changed nothing."""
    return {path: path.read_bytes() for path in root.glob("**/ingest_date=*/*.parquet")}


def problems(thadam, root):
    return json.loads(thadam("inspect", root, "--json")[1])["problems"]


def write_readings(path, rows, start, **options):
    """A bag of /power, with a float64 field for each key of the rows, in their order."""
    definition = "\n".join(f"float64 {name}" for name in rows[0])
    messages = [
        Message(
            "/power", READING, start + i, b"\0\1\0\0" + struct.pack(f"<{len(row)}d", *row.values())
        )
        for i, row in enumerate(rows)
    ]
    return write_mcap(path, messages, {READING: ("ros2msg", definition)}, **options)


def flip(path, at, bits=0xFF):
    data = bytearray(path.read_bytes())
    data[at] ^= bits
    path.write_bytes(data)
