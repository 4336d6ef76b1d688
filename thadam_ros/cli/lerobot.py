"""Write demonstrations as a dataset that LeRobot loads.

It exits with 3 if an episode is left out, and names each.

examples:
  thadam lerobot my_bag --init > dataset.yaml
  thadam lerobot my_bag --config dataset.yaml -o dataset
  thadam lerobot ~/.ros/thadam --tag success=true --config dataset.yaml -o dataset

rules:
  - With no `episodes`, each recording or incident is an episode, less the `before` and `after` of a
    `while` trigger. With `--tag` too, each stretch of a recording that has the tag is one.
  - A span of under 0.2 s is passed over. No episode crosses into another run, and a warning names
    each that a run, a selection or the end of its bag has cut. A demonstration that two triggers
    have kept is taken once.
  - An episode begins when every feature has a sample, so it waits for commands that flow only
    during demonstrations, and warns if that takes over a second. It ends early where such commands
    end within its last second, and before an `offset` or `linear` would need a sample that never
    came.
  - A task's `signal` can change within an episode. The one that holds a second after the start is
    also that of the frames before.
  - The samples of a camera, a JointState, TF or another sensor expire even if they are few or
    latched, and after 2 s at the latest. So do commands that flow for half of an episode or for its
    first second, in half of the episodes. A Twist that flows at all expires unless it is zero.
    Other commands hold, and an incident has one from before its start only if that is latched.
  - `on_gap: split` warns of each gap, and the exit status is 0 unless a whole episode is lost.
  - Colour images may be rgb8, bgr8, rgba8, bgra8, the same with 16 bits, 8UC3 and 8UC4 as BGR,
    bayer_*, yuv422, yuv422_yuy2, uyvy, yuyv, nv12, nv21 or nv24. Those of mono8, 8UC1 and mono16
    become grey colours. Depth is 16UC1 in millimetres, 32FC1 or 64FC1 in metres, or any 16-bit grey
    on a topic with `depth` in its name. A CompressedImage may be JPEG, PNG or TIFF of those, or
    `compressedDepth`. Others are refused by name.
  - Colour video has a key frame every second frame. With a `size`, pictures are stretched to that,
    and their resolution may change if their shape does not.
  - Depth codes reach to 65.5 m, which stands for anything farther too, in steps of 1 mm plus 0.1%
    of the distance. 0 stands for no depth, as do NaN and infinity.
  - The statistics are LeRobot's, with exact quantiles. Those of a camera are of every frame, on a
    grid of about 150 pixels across, before the video's own loss.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import thadam_ros
from thadam_ros.cli import options
from thadam_ros.cli.terminal import print_table, say
from thadam_ros.model.errors import INCOMPLETE, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source_options(parser)
    options.add_more_sources(parser)
    parser.add_argument("--config", type=Path, metavar="FILE", help="what the dataset is made of")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="the dataset's folder")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the dataset that is there"
    )
    parser.add_argument(
        "--init", action="store_true", help="print a draft of the file for --config"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.sources import open_source
    from thadam_ros.questions.output import Delivery
    from thadam_ros.training.draft import draft_config

    sources = [args.source, *args.more]
    selected = options.source_options(args)
    output = Delivery(args.output)
    if args.init:
        if args.config or args.output or args.overwrite:
            raise UsageError("--init only prints a draft; save it, as with > dataset.yaml")
        with open_source(sources, output, selected) as source:
            say(draft_config(source).removesuffix("\n"))
        return 0
    if not (args.config and args.output):
        raise UsageError("give --config FILE and -o DIR; --init drafts that file")
    table = thadam_ros.lerobot(sources, args.config, output, overwrite=args.overwrite, **selected)
    _show(table.drop_columns(["start", "end"]).to_pylist(), args.output)
    return INCOMPLETE if output.is_incomplete else 0


def _show(rows: list[dict[str, Any]], path: Path) -> None:
    from thadam_ros.model.findings import counted
    from thadam_ros.training.export import AGE, REPEATS

    kept = [row for row in rows if not row["left_out"]]
    repeats = [name for name in rows[0] if name.startswith(REPEATS)]
    ages = [name for name in rows[0] if name.startswith(AGE)]
    header = ["episode", "recording", "at s", "frames"]
    header += [f"{_short(name, repeats)} repeats" for name in repeats]
    header += [f"{_short(name, ages)} ms" for name in ages]
    lines = [
        [row["episode_index"], row["recording"], f"{row['t']:.3f}", row["frames"]]
        + [row[name] for name in repeats]
        + [round(1000 * row[name]) for name in ages]
        for row in kept
    ]
    print_table(header, lines)
    frames = counted(sum(row["frames"] for row in kept), "frame")
    others = f"; {len(rows) - len(kept):,} left out" if len(kept) < len(rows) else ""
    say(f"\n{path}: {counted(len(kept), 'episode')} with {frames}{others}")


def _short(name: str, names: list[str]) -> str:
    """The last word of a column's name, unless another ends in that too."""
    last = name.rpartition(".")[2]
    is_shared = sum(own.endswith(f".{last}") for own in names) > 1
    return name.partition(".")[2] if is_shared else last
