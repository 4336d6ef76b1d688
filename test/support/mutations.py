"""Reads seeded mutations of a file: python -m support.mutations FORM FOLDER COUNT."""

import contextlib
import faulthandler
import io
import random
import sys
from pathlib import Path

from mcap.writer import CompressionType

from demo.messages import definition
from support import T0
from support.bags import POSE, poses, static
from support.protobuf import Raw, foxglove, write_raw
from support.ros1 import as_ros1, write_ros1
from thadam_ros.cli.main import main

IDL = """module p { module msg { module dds_ { typedef double Row[3]; enum E { A, B };
struct In_ { string<4> s; }; @final struct T_ : In_ { sequence<p::msg::dds_::In_, 2> a; Row r; E e; };
}; }; };"""
EXTREMES = (b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4), b"\xff" * 9 + b"\1", b"\0\0\0\x40")


def mutated(data, rng, first=0):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(min(first, len(data)), len(data) + 1)
        other = rng.randrange(len(data) + 1)
        new = rng.choice([rng.randbytes(1), rng.choice(EXTREMES), data[other : other + 30], b""])
        data[at : at + (len(new) if rng.random() < 0.9 else rng.randint(0, 30))] = new
    return bytes(data)


def ros1(path, rng):
    messages = as_ros1([static(T0, "a", "b"), *poses(30)])
    data = write_ros1(path, messages, rng.choice([None, None, "bz2", "lz4"]), 1000).read_bytes()
    head = mutated(data[:120], rng)[:120] if rng.random() < 0.2 else data[:120]
    path.write_bytes(head + data[120:4109] + mutated(data[4109:], rng))


def protobuf(path, rng):
    fields = [{"name": "x", "type": 7}]
    links = [{"child_frame_id": "a", "timestamp": {"seconds": 5}}] * 3
    samples = [
        foxglove("/cloud", "PointCloud", T0, frame_id="a", fields=fields, data=bytes(16)),
        foxglove("/tf", "FrameTransforms", T0, transforms=links),
        foxglove("/fix", "LocationFix", T0, latitude=1, position_covariance=[1.0] * 9),
    ]
    samples[0] = samples[0]._replace(schema=mutated(samples[0].schema, rng))
    messages = [own._replace(data=mutated(own.data, rng)) for own in samples * 20]
    write_raw(path, messages, compression=CompressionType.NONE)


def definitions(path, rng):
    (pose,) = poses(1)
    kinds = [
        (POSE, definition(POSE), "cdr", "ros2msg"),
        (POSE, definition(POSE), "ros1", "ros1msg"),
        ("p::msg::dds_::T_", IDL, "cdr", "omgidl"),
    ]
    messages = [
        Raw(f"/t{number}", T0, name, mutated(text.encode(), rng), pose.data, *encodings)
        for number, (name, text, *encodings) in enumerate(kinds * 4)
    ]
    write_raw(path, messages)


if __name__ == "__main__":
    form, folder, count = sys.argv[1:]
    for seed in range(int(count)):
        faulthandler.dump_traceback_later(60, exit=True)
        print("seed", seed, file=sys.stderr)
        bag = Path(folder, f"{seed}.bag")
        {own.__name__: own for own in (ros1, protobuf, definitions)}[form](bag, random.Random(seed))
        with contextlib.redirect_stdout(io.StringIO()):
            status = main(["convert", str(bag), "-o", f"{folder}/out{seed}", "--with-blobs"])
            assert (status in (0, 3), main(["inspect", str(bag)]) in (0, 3)) == (True, True)
