import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import ROOT, SHARED, require
from support.disks import Ext4

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# DDS multicasts by default. Every process that a test starts inherits these.
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_LOCALHOST_ONLY"] = "1"
os.environ["ROS_DOMAIN_ID"] = "19"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
if Path(sys.prefix, "share", "ament_index").is_dir():
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)


@pytest.fixture(autouse=True)
def ros_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ROS_HOME", str(tmp_path_factory.getbasetemp() / "ros_home"))


@pytest.fixture
def shared():
    require(SHARED.is_dir(), f"the reference material is not at {SHARED}")
    return SHARED


@pytest.fixture
def no_workspace(monkeypatch):
    monkeypatch.delenv("AMENT_PREFIX_PATH", raising=False)


@pytest.fixture
def ext4(tmp_path):
    """A file system of its own for the data folder. Ask for it before `robot`."""
    with Ext4(tmp_path / "data").mounted() as disk:
        yield disk


@pytest.fixture
def thadam(capsys):
    """Run a command in this process, and give its status, stdout and stderr."""
    from thadam_ros.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def robot(tmp_path, monkeypatch):
    """A real rclpy node in a domain of its own, which can start capture nodes."""
    from support import require_module

    require_module("rclpy")
    from support.live import Robot

    with Robot(tmp_path, monkeypatch) as made:
        yield made
