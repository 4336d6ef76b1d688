"""Write the bags that the manual's examples read: python -m demo.sample_bags FOLDER."""

from __future__ import annotations

import argparse
from datetime import datetime, timezone
from pathlib import Path

from demo import circling_robot, errand_robot, faulty_robot
from demo.messages import SECOND, write_bag

MONDAY = int(datetime(2026, 6, 1, 9, tzinfo=timezone.utc).timestamp()) * SECOND
DAY = 86_400 * SECOND


def write_sample_bags(folder: Path) -> list[Path]:
    """Two healthy runs under `bags`, two runs of an errand, and a faulty one."""
    recordings = {
        "bags/monday.mcap": circling_robot.recording(MONDAY, speed=0.5),
        "bags/tuesday.mcap": circling_robot.recording(MONDAY + DAY, speed=0.8),
        "errands/slow.mcap": errand_robot.recording(MONDAY + 3 * DAY, speed=0.4),
        "errands/fast.mcap": errand_robot.recording(MONDAY + 4 * DAY, speed=0.6, scan_rate=5),
        "faulty.mcap": faulty_robot.recording(MONDAY + 2 * DAY),
    }
    return [write_bag(folder / name, messages) for name, messages in recordings.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m demo.sample_bags", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="it is made if it is new")
    for path in write_sample_bags(parser.parse_args().folder):
        print(path)
