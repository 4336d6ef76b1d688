"""The parameter `fastdds_repair`, which is needed before there is a node to ask for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from rclpy.utilities import get_rmw_implementation_identifier

from thadam_ros.text.decoding import decode_text
from thadam_ros.text.yaml_tree import read_yaml

REPAIR_PARAMETER = "fastdds_repair"
_OFF = ("false", "no", "n", "off")


def wants_repair(arguments: Sequence[str]) -> bool:
    """Whether the middleware is Fast DDS, and the ROS arguments do not turn the repair off."""
    values = ["true", *_values_given(arguments)]
    is_fast_dds = any(
        name in get_rmw_implementation_identifier() for name in ("fastrtps", "fastdds")
    )
    return is_fast_dds and str(values[-1]).lower() not in _OFF


def _values_given(arguments: Sequence[str]) -> Iterator[Any]:
    for flag, value in pairwise(arguments):
        name, _, text = value.partition(":=")
        if flag in ("-p", "--param") and name.rpartition(":")[2] == REPAIR_PARAMETER:
            yield text
        elif flag == "--params-file":
            with suppress(OSError, ValueError):  # ROS has reported a file that cannot be read.
                tree, _ = read_yaml(decode_text(Path(value).read_bytes()))
                yield from _values_in(tree)


def _values_in(node: Any) -> Iterator[Any]:
    for key, value in node.items() if isinstance(node, dict) else ():
        if key == REPAIR_PARAMETER:
            yield value
        yield from _values_in(value)
