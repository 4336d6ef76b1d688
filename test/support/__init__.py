"""What the tests share."""

import importlib.util
import os
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("THADAM_SHARED", ROOT.parent / "shared"))
"""Other people's recordings and documents, for extra checks. A clone does not have them."""
SECOND = 10**9
T0 = 1_780_000_000 * SECOND


def reference_page(number):
    """A page of the Thadam reference: 0 is about datasets, and 1 about transforms."""
    return next(SHARED.glob(f"*/{number:03d}_*.txt")).read_text()


def require(present, why):
    """Skip without something that CI always has. There, its absence is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def has_module(name):
    return importlib.util.find_spec(name) is not None


def missing_test_packages():
    needed = "av distributed duckdb foxglove_schemas_protobuf hypothesis jsonschema junitparser mcap_ros2 moto paho pandas playwright plotly polars psutil ptars pyiceberg scipy"
    return [name for name in needed.split() if not has_module(name)]


def require_module(name):
    require(has_module(name), f"{name} is not installed")


def eventually(check, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def remove_in_use(folder):
    """Delete a folder to which a running capture may add files meanwhile."""
    eventually(lambda: shutil.rmtree(folder, ignore_errors=True) or not folder.exists())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def server_program(name):
    """A server that is on the PATH, or that CI has put under build/servers. Without it, skip."""
    found = shutil.which(name) or next(ROOT.glob(f"build/servers/*/bin/{name}"), None)
    return found or pytest.skip(f"{name} is not installed")
