"""Running a whole pipeline file, for the `run` command and the node alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.engine.result import Result


def run_pipeline(
    pipeline: Pipeline,
    bag: Path | None,
    *,
    convert: Callable[[Sequence[Path]], Result],
    report: Callable[[Result], int],
    capture: Callable[[], int],
) -> int:
    """Convert the pipeline's bags, then capture its live sources, and return the exit status.

    `bag` stands in for the ROS sources, and then nothing is captured. `convert` is given that bag,
    or none for the pipeline's own. `report` and `capture` each return an exit status.
    """
    status = 0
    if bag or pipeline.has_bags:
        result = convert([bag] if bag else [])
        status = report(result)
        if bag or result.interrupted or not pipeline.is_live:
            return status
    return capture() or status
