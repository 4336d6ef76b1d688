"""Take recordings out of a data folder, after saying what will go. Their bags are not touched.

example:
  thadam remove out run_0412

rules:
  - A path that could mean two recordings is refused. Converting a recording's bag again brings it
    back.
"""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path

from thadam_ros.cli.progress import hide
from thadam_ros.cli.terminal import print_table, say
from thadam_ros.model.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_dir", type=Path, metavar="DIR", help="the data folder")
    parser.add_argument(
        "recordings",
        nargs="+",
        metavar="RECORDING",
        help="a recording's name, with or without the id at its end, or its bag",
    )
    parser.add_argument(
        "--yes", action="store_true", help="delete without asking, as a script must"
    )


def run(args: argparse.Namespace) -> int:
    from thadam_ros.housekeeping.commands import owning, plan_removal, remove
    from thadam_ros.model.options import format_size

    with owning(args.data_dir, makes_room=True) as inventory:
        plans = plan_removal(inventory, args.recordings)
        lines = []
        for plan in plans:
            rows = sum(file.rows for file in plan.files if not file.is_quarantine)
            size = format_size(sum(file.size for file in plan.files))
            lines.append((plan.recording.name, len(plan.tables), rows, len(plan.files), size))
        print_table(("recording", "tables", "rows", "files", "size"), lines)
        for incident in (incident for plan in plans for incident in plan.incidents):
            say(f"and the incident {incident.path}")
        if unsent := sum(plan.unsent for plan in plans):
            say(f"{unsent:,} of these have not been uploaded")
        if not (args.yes or _is_confirmed()):
            say("nothing was removed")
            return 1
        remove(inventory.folder, plans)
    say(f"removed {len(plans)} recording(s)")
    return 0


def _is_confirmed() -> bool:
    if not sys.stdin.isatty():
        raise UsageError("nothing was removed; add --yes to delete this")
    hide(math.inf)
    print("Delete this? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
