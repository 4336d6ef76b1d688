"""`check` beside a conversion, and the report on a day of 40 tables: checks.py [RUNS]."""

from __future__ import annotations

import sys

from common import SCRATCH, THADAM, compare, script
from convert import made, mix_bag

OUT = SCRATCH / "out"


def check_beside_convert(runs: int) -> None:
    bag = mix_bag()
    # The workload's poses are random numbers, so their flags must not fail the command.
    rules = SCRATCH / "rules.yaml"
    rules.write_text('ignore: [{ topic: "#" }]\n')
    commands = {
        "convert": [*THADAM, "convert", bag, "-o", OUT],
        "check": [*THADAM, "check", bag, "--rules", rules],
    }
    compare("600 s mix", commands, OUT, runs)


def report_on_a_day(runs: int) -> None:
    day = made("day", script("make_day.py", "{}"))
    commands = {"report": [*THADAM, "report", day, "-o", OUT / "report.html"]}
    compare("a day of 40 tables in 11,520 files", commands, OUT, runs)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 5
    check_beside_convert(count)
    report_on_a_day(min(count, 3))
