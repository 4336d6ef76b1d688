"""Describe a data folder (tables, quality, accounting, disk use) or a bag (its topics).

A bag is read to its end, which takes a while if it is large.

examples:
  thadam inspect out
  thadam inspect my_bag --json
"""

from __future__ import annotations

import argparse
import logging
from typing import Any

from thadam_ros.cli.options import ACCESS_KEYS, add_access_options, add_definition_options
from thadam_ros.cli.terminal import print_json, print_table, say
from thadam_ros.model.errors import INCOMPLETE

log = logging.getLogger(__name__)

_MESSAGES = ("matched", "accepted", "duplicate", "rejected", "skipped")
_ROWS = ("rows", "window_rows", "written", "filtered", "rows_rejected", "aggregated", "late")
_ACCOUNTS = {
    "Messages: matched = accepted + duplicate + rejected + skipped": _MESSAGES,
    "Rows: rows + window_rows = written + filtered + rows_rejected + aggregated + late": _ROWS,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="SOURCE", help="a data folder, a bag, or the URL of an upload"
    )
    parser.add_argument("--json", action="store_true", help="print JSON; times are nanoseconds")
    parser.add_argument("--verbose", action="store_true", help="also show the counts that are zero")
    add_definition_options(parser)
    add_access_options(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.api.verdicts import inspect

    access = {key: getattr(args, key) for key in ACCESS_KEYS}
    summary = inspect(args.path, msg_dirs=args.msg_dirs, distro=args.distro, **access)
    if args.json:
        print_json(summary)
    else:
        if "tables" in summary:
            _show_folder(summary, args.verbose)
        _show_bags(summary.get("bags", []))
    for line in summary.get("unfinished", ()):
        log.warning("%s", line)
    return INCOMPLETE if summary.get("unfinished") else 0


def _span(item: dict[str, Any]) -> tuple[str, str]:
    from thadam_ros.model.times import format_time

    if item["start"] is None:
        return "", ""
    return format_time(item["start"]), _seconds(item.get("length", item["end"] - item["start"]))


def _seconds(nanoseconds: int) -> str:
    return f"{nanoseconds / 1e9:,.1f} s"


def _show_runs(recording: dict[str, Any]) -> None:
    runs = recording["runs"] if len(recording["runs"]) > 1 else []
    _section(
        f"Runs of {recording['recording']}",
        ("run", "offset", "from", "length", "what went back"),
        [(r["run"], _seconds(r["offset"]), *_span(r), r["went_back"] or "") for r in runs],
    )


def _section(title: str, header: tuple[str, ...], rows: list[Any]) -> None:
    if rows:
        say(f"\n{title}")
        print_table(header, rows, indent="  ")


def _show_folder(summary: dict[str, Any], verbose: bool) -> None:
    from thadam_ros.model.counts import describe_loss
    from thadam_ros.model.options import format_size

    tables = summary["tables"]
    print_table(
        ("table", "rows", "files", "size", "from", "length"),
        [(t["table"], t["rows"], t["files"], format_size(t["bytes"]), *_span(t)) for t in tables],
    )
    if waiting := sum(table["rows_in_wal"] for table in tables):
        say(f"{waiting:,} of these rows are only in the WAL so far")
    _section(
        "Recordings",
        ("recording", "messages", "from", "length", "bag"),
        [
            (r["recording"], r["messages"] or "", *_span(r), r["path"] or "")
            for r in summary["recordings"]
        ],
    )
    for recording in summary["recordings"]:
        _show_runs(recording)
    counted = [(t["table"], t["accounting"]) for t in tables if t["accounting"]]
    for title, all_keys in _ACCOUNTS.items():
        keys = [key for key in all_keys if verbose or any(counts[key] for _, counts in counted)]
        rows = [(name, *(counts[key] for key in keys)) for name, counts in counted]
        _section(title, ("table", *keys), rows)
    for title, key, label in (("Quality", "reasons", "reason"), ("Rejects", "errors", "code")):
        rows = [(name, *pair) for name, counts in counted for pair in counts[key].items()]
        _section(title, ("table", label, "count"), rows)
    _section(
        "Live topics",
        ("topic", "received", "stored", "dropped", "lost upstream"),
        [
            (t, c["received"], c["stored"], c["dropped"], describe_loss(c))
            for t, c in summary["topics"].items()
        ],
    )
    _section("Not read", ("problem",), [(problem,) for problem in summary["problems"]])
    used = ", ".join(f"{name} {format_size(size)}" for name, size in summary["disk"].items())
    if summary["free_disk"] is not None:
        say(f"\nDisk: {used}; {format_size(summary['free_disk'])} free")


def _show_bags(bags: list[dict[str, Any]]) -> None:
    from thadam_ros.model.options import format_size

    for bag in bags:
        facts = (" and ".join(bag["storage"]), f"{bag['splits']} split(s)", *_span(bag))
        say(f"{bag['path']}: {', '.join(filter(None, facts))}")
        print_table(
            ("topic", "type", "messages", "rate", "size", "decodes"),
            [
                (
                    t["topic"],
                    t["type"],
                    t["messages"],
                    f"{t['rate']:,.1f} Hz" if t["rate"] else "",
                    format_size(t["bytes"]),
                    f"no: {t['problem']}" if t["problem"] else "yes",
                )
                for t in bag["topics"]
            ],
            indent="  ",
        )
        _show_runs(bag)
        for problem in bag["problems"]:
            say(f"  not read: {problem}")
