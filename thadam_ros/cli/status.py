"""Show how the node on a data folder is. The exit status is 0 if it is running and OK, and else 4.

examples:
  thadam status
  thadam status /data/thadam --watch

rules:
  - A topic has stopped if it is steady, has flowed for 4 s, and has then been silent for 10 s. Rare
    topics, commands and brief bursts never count, and nor does time in which /clock stands still
    and has a publisher. A reload forgets the topics that have stopped.
  - `disk_time_left_s` is the time until the disk reaches `min_free_disk`, or a sink its `max_disk`.
    It goes by the last two minutes, and includes other programs that write all the time. A sink
    that makes its own room, by uploading or deleting, adds nothing to it.
  - `--json` has the figures of the metrics under `node`, `topics`, `tables`, `rules`, `incidents`
    and `uploads`. There, the counts of topics and tables are those of the whole recording.
  - The node builds rows in turns, every 5 to 30 s, so a table's counts can trail its topic's.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from thadam_ros.cli.terminal import print_table, say
from thadam_ros.model.errors import FAILED, ThadamError
from thadam_ros.store.status import ERROR, LEVEL_NAMES, OK, NodeStatus, read_status
from thadam_ros.system.disk import default_data_dir

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_OF_TOPICS = ("rate_hz", "age_s")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data_dir",
        nargs="?",
        type=Path,
        metavar="DIR",
        help="the node's data folder; the default is ~/.ros/thadam, or $ROS_HOME/thadam",
    )
    parser.add_argument(
        "--json", action="store_true", help="print it as JSON, with the figures as numbers"
    )
    parser.add_argument("--watch", action="store_true", help="show it again each second")


def run(args: argparse.Namespace) -> int:
    root = args.data_dir or default_data_dir()
    while True:
        status = read_status(root)
        level = max(own.level for own in status.conditions) if status else ERROR
        if args.json:
            print(json.dumps(_plain(status, level), indent=None if args.watch else 2), flush=True)
        else:
            print(_CLEAR_SCREEN if args.watch and sys.stdout.isatty() else "", end="")
            _show(root, status, level)
        if not args.watch:
            return 0 if level == OK else FAILED
        sys.stdout.flush()
        time.sleep(_WATCH_SECONDS)


def _plain(status: NodeStatus | None, level: int) -> dict[str, Any]:
    conditions = status.conditions if status else []
    return {
        "running": status is not None,
        "level": LEVEL_NAMES[level],
        "node_id": status.node_id if status else None,
        "conditions": [vars(own) | {"level": LEVEL_NAMES[own.level]} for own in conditions],
        **(status.figures if status else {}),
    }


def _show(root: Path, status: NodeStatus | None, level: int) -> None:
    if status is None:
        say(f"ERROR: no node is running on {root}{_last_run(root)}")
        return
    doing = "paused" if status.figures.get("node", {}).get("paused") else "running"
    say(f"{LEVEL_NAMES[level]}: {status.node_id or 'a node'} is {doing} on {root}\n")
    lines = [(own.name, LEVEL_NAMES[own.level], own.message) for own in status.conditions]
    print_table(("part", "level", "message"), lines)
    values = {key: value for own in status.conditions for key, value in own.values.items()}
    topics = sorted(key.removesuffix(" rate_hz") for key in values if key.endswith(" rate_hz"))
    if topics:
        say()
        rows = [
            (topic, *(values.pop(f"{topic} {key}") for key in _OF_TOPICS), values.pop(topic, ""))
            for topic in topics
        ]
        print_table(("topic", "Hz", "age in s", "messages"), rows)
    if values:
        say()
        shown = [(key, f"{v:,}" if isinstance(v, int) else v) for key, v in values.items()]
        print_table(("name", "value"), shown)


def _last_run(root: Path) -> str:
    from thadam_ros.model.times import format_time
    from thadam_ros.store.catalog import reading_catalog
    from thadam_ros.store.records import NodeRunState

    with suppress(ThadamError), reading_catalog(root) as catalog:
        if run := catalog and catalog.last_node_run():
            has_crashed = run.state in (NodeRunState.RUNNING, NodeRunState.CRASHED)
            ending = "crashed after" if has_crashed else "stopped at"
            return f"; the last {ending} {format_time(run.end)}"
    return ""
