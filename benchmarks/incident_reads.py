"""How many bytes `thadam run` reads of a bag with 1 GB of pictures, for one trigger."""

from __future__ import annotations

import random
import shutil
import sys
from collections.abc import Iterator

import psutil
import yaml
from common import ROOT, SCRATCH
from mcap.writer import CompressionType

sys.path.append(str(ROOT))

from demo.messages import Message, message, write_bag
from thadam_ros.cli.main import main

SECOND = 10**9
START = 1_780_000_000 * SECOND
FORMS = {
    "plain": {"compression": CompressionType.NONE, "enable_crcs": False},  # rosbag2's default
    "zstd": {"compression": CompressionType.ZSTD},
}
PIPELINE = {
    "version": 1,
    "sources": [{"id": "bag", "kind": "rosbag2"}],
    "datasets": [
        {
            "id": "estop",
            "match": {"source": "bag", "topic": "/estop"},
            "decode": "ros2",
            "fields": [{"id": 1000, "name": "pressed", "from": "/data", "type": "bool"}],
        }
    ],
    "triggers": [
        {
            "id": "estop",
            "when": {"signal": "/estop.data", "eq": True},
            "before": "3s",
            "after": "2s",
            "topics": ["#", "/camera"],
        }
    ],
}


def messages(seconds: int) -> Iterator[Message]:
    """A picture of 500 kB and an e-stop at 10 Hz, and an IMU at 100 Hz. One press is halfway."""
    picture = message("/camera", "sensor_msgs/msg/CompressedImage", 0, data=bytes(500_000))
    imu = message("/imu", "sensor_msgs/msg/Imu", 0)
    noise = random.Random(0)
    for tick in range(100 * seconds):
        time = START + tick * SECOND // 100
        yield imu._replace(time=time)
        if tick % 10 == 0:
            yield message("/estop", "std_msgs/msg/Bool", time, data=tick == 50 * seconds)
            yield picture._replace(time=time, data=picture.data[:100] + noise.randbytes(499_900))


def bytes_read(form: str, seconds: int) -> tuple[int, int, int]:
    """The size of the bag, the bytes that the process read, and the size of the incident."""
    folder = SCRATCH / "incident_reads"
    shutil.rmtree(folder, ignore_errors=True)
    bag = write_bag(folder / "robot.mcap", messages(seconds), **FORMS[form])
    (config := folder / "pipeline.yaml").write_text(yaml.safe_dump(PIPELINE))
    before = psutil.Process().io_counters().read_chars
    status = main(["run", str(config), "--bag", str(bag), "--data-dir", str(folder / "out")])
    read = psutil.Process().io_counters().read_chars - before
    if status:
        sys.exit(status)
    kept = sum(path.stat().st_size for path in folder.glob("out/incidents/*/*.mcap"))
    return bag.stat().st_size, read, kept


if __name__ == "__main__":
    bytes_read("plain", 1)  # This loads the modules, which would count as reading.
    for name in FORMS:
        size, read, kept = (own / 1e6 for own in bytes_read(name, 200))
        print(f"{name}: bag {size:.0f} MB, read {read:.1f} MB, incident {kept:.1f} MB")
