"""The parameter `fastdds_repair`, which is needed before there is a node to ask for it."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from rclpy.utilities import get_rmw_implementation_identifier

from thadam_ros.ros.shm_ports import TESTED_MACHINE
from thadam_ros.text.decoding import decode_text
from thadam_ros.text.yaml_tree import read_yaml

REPAIR_PARAMETER = "fastdds_repair"
_OFF = ("false", "no", "n", "off")


def wants_repair(arguments: Sequence[str]) -> bool:
    """Whether this is Fast DDS on a tested machine, and the ROS arguments leave the repair on."""
    values = ["true", *_values_given(arguments, REPAIR_PARAMETER)]
    if any(bag not in ("", "''", None) for bag in _values_given(arguments, "bag")):
        return False  # Nothing is captured.
    is_fast_dds = any(
        name in get_rmw_implementation_identifier() for name in ("fastrtps", "fastdds")
    )
    is_tested = platform.machine() == TESTED_MACHINE and sys.maxsize > 2**32
    return is_fast_dds and is_tested and str(values[-1]).lower() not in _OFF


def _values_given(arguments: Sequence[str], parameter: str) -> Iterator[Any]:
    for flag, value in pairwise(arguments):
        name, _, text = value.partition(":=")
        if flag in ("-p", "--param") and name.rpartition(":")[2] == parameter:
            yield text
        elif flag == "--params-file":
            with suppress(OSError, ValueError):  # ROS has reported a file that cannot be read.
                tree, _ = read_yaml(decode_text(Path(value).read_bytes()))
                yield from _values_in(tree, parameter)


def _values_in(node: Any, parameter: str) -> Iterator[Any]:
    for key, value in node.items() if isinstance(node, dict) else ():
        if key == parameter:
            yield value
        yield from _values_in(value, parameter)
