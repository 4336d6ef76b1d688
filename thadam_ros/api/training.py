"""Making a training set, as a Python function."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from thadam_ros.api.sources import Output, SourceOptions, open_source
from thadam_ros.model.options import Paths
from thadam_ros.questions.output import Delivery
from thadam_ros.training.config import ConfigLike, read_config
from thadam_ros.training.export import export_dataset

if TYPE_CHECKING:
    from typing_extensions import Unpack


def lerobot(
    source: Paths,
    config: ConfigLike,
    output: Output,
    *,
    overwrite: bool = False,
    **options: Unpack[SourceOptions],
) -> pa.Table:
    """Write a source's episodes as the LeRobot dataset `output`, as `thadam lerobot` does.

    `config` is the path of a dataset's file, or a mapping with its content. The table has a row for
    each episode. One that is left out says why in `left_out`, and if all are, this raises.

    >>> config = {"fps": 10, "task": "drive", "features": {"action": "/cmd_vel.linear.x"}}
    >>> episodes = thadam_ros.lerobot("bags/monday.mcap", config, "driving")
    >>> episodes.select(["episode_index", "frames", "left_out"]).to_pylist()
    [{'episode_index': 0, 'frames': 201, 'left_out': None}]
    """
    output = Delivery.of(output)
    assert output.path
    settings = read_config(config)
    with open_source(source, output, options) as opened:
        episodes = export_dataset(opened, settings, output.path, overwrite)
    output.is_incomplete |= episodes["left_out"].null_count < len(episodes)
    return episodes
