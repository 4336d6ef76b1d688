"""The reference workload, published live."""

import json
import subprocess
import sys

import yaml

from support import ROOT
from support.pipelines import column, stored

TABLES = {"/imu": "imu", "/joint_states": "joints", "/robot_pose": "pose", "/odom": "odom"}
TYPES = {
    "/imu": "sensor_msgs/msg/Imu",
    "/joint_states": "sensor_msgs/msg/JointState",
    "/robot_pose": "geometry_msgs/msg/PoseStamped",
    "/odom": "nav_msgs/msg/Odometry",
}


def publish_command(seconds, subscribers=1):
    script = ROOT / "benchmarks/publish_mix.py"
    return [sys.executable, str(script), str(seconds), f"--subscribers={subscribers}"]


def publish(robot, seconds, subscribers=1):
    """Start the workload. It begins once each topic has that many subscribers."""
    return robot.spawn(*publish_command(seconds, subscribers), stdout=subprocess.PIPE)


def counts_sent(publisher):
    """Wait for the workload to end, and give its number of messages on each topic."""
    output, _ = publisher.communicate()
    assert publisher.returncode == 0
    return json.loads(output)["sent"]


def shipped_config():
    content = yaml.safe_load((ROOT / "config/capture.yaml").read_text())
    content["pipeline"]["min_free_disk"] = "1MiB"
    return content


def assert_captured(data_dir, sent):
    """No row is lost or doubled, and each row's three times are in order."""
    for topic, table in TABLES.items():
        rows = stored(data_dir, table)
        assert len(rows) == len(set(column(rows, "_header_time"))) == sent[topic]
        assert all(row["_header_time"] <= row["_publish_time"] <= row["_log_time"] for row in rows)
        assert set(column(rows, "_quality_status")) == {"good"}
