"""What questions ask of a bucket, with the tests' SeaweedFS: PYTHONPATH=.:test bucket.py."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from common import THADAM

from demo.messages import SECOND, message
from support.capture import automatic, capturing, put_messages
from support.s3 import KEY_ID, SECRET, Store, running_seaweedfs
from thadam_ros.model.times import DAY

JUNE = 1_780_272_000 * SECOND
ONE_DAY = ["--start", "2026-06-17T00:00:00Z", "--end", "2026-06-17T23:59:59Z"]
QUESTIONS = {
    "sql, one day": ["sql", 'SELECT max("linear_acceleration.x") FROM imu', *ONE_DAY],
    "export of one signal, one day": ["export", "/imu.linear_acceleration.x", *ONE_DAY],
    "export of two, one day": ["export", "/imu.linear_acceleration.x", "/mode.data", *ONE_DAY],
    "check, one day": ["check", *ONE_DAY],
    "sql, all 30 days": ["sql", 'SELECT max("linear_acceleration.x") FROM imu'],
}


def record(root: Path) -> None:
    """Thirty days with two files of each table, where the IMU's have 10,000 rows of noise."""
    noise = np.random.default_rng(1).normal(size=(10_000, 2, 3)).tolist()
    imus = [
        message(
            "/imu",
            "sensor_msgs/msg/Imu",
            number * 10**6,
            linear_acceleration=dict(zip("xyz", force, strict=True)),
            angular_velocity=dict(zip("xyz", turn, strict=True)),
        )
        for number, (force, turn) in enumerate(noise)
    ]
    messages = [message("/mode", "std_msgs/msg/Int32", 0, data=1), *imus]
    with capturing(automatic(pipeline={"node_id": root.name}), root) as capture:
        for start in range(JUNE + DAY // 4, JUNE + 30 * DAY, DAY // 2):
            put_messages(capture, [own._replace(time=start + own.time) for own in messages])
            capture.flush()


def main(folder: Path, store: Store) -> None:
    settings = {"ACCESS_KEY_ID": KEY_ID, "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1"}
    settings |= {"ENDPOINT_URL": store.endpoint, "EC2_METADATA_DISABLED": "true"}
    os.environ |= {f"AWS_{name}": value for name, value in settings.items()}
    for robot in ("r1", "r2", "r3"):
        record(folder / robot)
        upload = [*THADAM, "upload", folder / robot, f"s3://{store.bucket}/{robot}"]
        subprocess.run(upload, check=True)
    print(f"{'':32}requests  files  MB fetched  wall s  on the folders")
    for title, (name, *rest) in QUESTIONS.items():
        store.link.requests.clear()
        store.link.received = 0
        seconds = []
        answers = set()
        for source in (f"s3://{store.bucket}", folder):
            began = time.perf_counter()
            command = [*THADAM, name, source, *rest]
            answers.add(subprocess.run(command, capture_output=True, check=False).stdout)
            seconds.append(time.perf_counter() - began)
        targets = [unquote(target) for _, target in store.link.requests]
        files = {target for target in targets if target.endswith(".parquet")}
        print(
            f"{title:32}{len(targets):8}{len(files):7}{store.link.received / 1e6:12.1f}"
            f"{seconds[0]:8.2f}{seconds[1]:16.2f}",
            "" if len(answers) == 1 else "and the answers differ",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (server := Path(scratch, "server")).mkdir()
        with running_seaweedfs(server) as port, Store(port) as bucket:
            main(Path(scratch, "fleet"), bucket)
