"""Turn bags into Parquet tables. A second run resumes, and adds no row twice.

examples:
  thadam convert my_bag -o out
  thadam convert all_bags/ -o out --topics /odom '/imu/#' --jobs 4

rules:
  - A bag's format is told from its bytes, and metadata.yaml is only a hint. Messages are processed
    in the order in which they are stored. A folder is searched to any depth, and through links. A
    folder that cannot be listed, a link to nothing and a missing split are each reported.
  - Without metadata.yaml, files such as robot_1.mcap and robot_2.mcap are splits of one bag unless
    they overlap by over a second. Files that were converted together stay together until
    `--overwrite`.
  - Two bags are one recording if any of their splits begin with the same messages, they also agree
    where the shorter ends, and no topic has other messages at the same times. The command stops if
    it cannot tell, because the longer bag is no longer at its path.
  - `--overwrite` writes all the new files and then swaps them for the old in one step, so it needs
    room for both. It replaces nothing if it is interrupted, or if a bag has new faults and gives
    fewer messages than before. Tables that the command does not ask for are left alone.
  - A compressed split, or a database that needs repair, is copied to $TMPDIR. Copies are kept until
    the command ends while they take under a quarter of the free room there, and are otherwise made
    one at a time.
  - In a file with no checksums, a message that ends in a zero and is followed by nothing but zeros
    is dropped, since a power cut may have overwritten its end.
  - Column names that would collide get a fixed suffix. The bytes of a type whose first messages
    reach 256 KiB are left out, like those of images.
  - A JSON channel's columns come from its JSON Schema and from all of its messages. Its numbers are
    f64, unless they are integers too large for that. A value that is an object or an empty list in
    some messages and something else in others, or an object with the key `*`, also gets a column of
    text. An object whose many keys are data, as in `{"tracks": {"id17": 1}}`, is kept as text. A
    message with more fields than a table can have is also kept whole, in `value`.
  - Among cores, a table is divided into ranges of the bag, so it may come in more files. It goes
    whole to one process if it has a step that remembers rows, `rotation.max_rows`, or a wildcard in
    its topic. From Python, a bag is divided only if the program has no other thread.
  - With a bag for each worker, the bag of a killed worker is run again, and Ctrl-C discards the
    bags in progress. Each worker counts the quarantine's room by itself. The first process reads
    the start of every bag beforehand, which means decompressing a file-compressed one, unless you
    give `--config`.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli.options import (
    add_generation_options,
    add_overwrite_option,
    add_strict_option,
    add_time_options,
)
from thadam_ros.cli.terminal import conclude, controlled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bags", nargs="+", type=Path, metavar="BAG", help="a bag, or a folder of bags"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the data folder to write"
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="use this pipeline file, instead of generating DIR/pipeline.yaml",
    )
    add_generation_options(parser)
    add_time_options(parser)
    parser.add_argument(
        "--portable", action="store_true", help="write files that Spark, Athena and Iceberg read"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="use N processes, each with a bag of its own if there are several; "
        "by default, bags are converted in turn and a large one uses up to eight cores",
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="convert on this Dask cluster")
    parser.add_argument(
        "--tag",
        dest="tags",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="label the bags, so that --tag can select them later; may be repeated",
    )
    add_overwrite_option(parser)
    add_strict_option(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.bags import convert
    from thadam_ros.config.triggers import parse_tags

    options = {name: value for name, value in vars(args).items() if name != "strict"}
    options["tags"] = parse_tags(args.tags)
    with controlled() as control:
        result = convert(**options, control=control)
    return conclude(result, args.strict)
