"""The `thadam` command. Only the module of the command that is asked for gets loaded."""

# PYTHON_ARGCOMPLETE_OK
from __future__ import annotations

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import NoReturn

from thadam_ros.cli.completion import add_commands
from thadam_ros.cli.progress import hide, showing_progress
from thadam_ros.model.errors import INTERRUPTED, ThadamError, UsageError, printable, suggest
from thadam_ros.system.process import import_arrow_without_pandas, prepare_process
from thadam_ros.version import VERSION

GROUPS = {
    "see how a recording is": {
        "inspect": "describe a data folder or a bag",
        "check": "say whether a recording is good",
        "report": "write an HTML page about a recording's health",
        "compare": "say what changed between two recordings",
    },
    "get answers out of it": {
        "export": "put signals side by side, as a table, a summary or a plot",
        "find": "list the spans in which a condition holds, or cut them out",
        "sql": "run a SQL query over bags or a data folder",
        "tf": "show the TF tree, or one frame's pose in another",
        "extract": "write images as files or a video, or clouds and scans as points",
        "lerobot": "write demonstrations as a dataset that LeRobot loads",
        "align": "join datasets into one wide table on a common time base",
    },
    "make tables": {
        "convert": "turn bags into Parquet tables, with no config",
        "definitions": "list the message types that a bag lacks, and fetch them",
        "init": "write a pipeline file for a bag, or for the live topics",
        "validate": "check a pipeline file and show its tables",
        "run": "run a pipeline file over its bags or live sources",
        "replay": "run a data folder's recent messages through another pipeline",
        "schema": "print the JSON Schema of the pipeline file",
    },
    "look after a data folder": {
        "status": "show how the node on a data folder is",
        "recover": "turn what a crash left in the write-ahead log into Parquet",
        "compact": "merge each day's small files into large ones",
        "upload": "copy finished files and incidents to an object store",
        "remove": "take recordings out of a data folder",
        "iceberg": "register finished files in Iceberg tables",
    },
}
COMMANDS = {name: summary for group in GROUPS.values() for name, summary in group.items()}

_INTERMIXED = ("export", "find", "compare", "sql", "tf", "check", "report", "lerobot")
"""The commands whose options may stand between their other arguments."""


_ENDLESS = ("run", "status")
"""These may go on for ever. `run` shows progress for its bags alone."""


def main(argv: Sequence[str], prog: str = "thadam", owns_process: bool = False) -> int:
    """Run a command and return its exit status."""
    handler = _StderrHandler()
    logger = logging.getLogger("thadam_ros")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        try:
            return _dispatch(list(argv), prog, owns_process)
        finally:
            sys.stdout.flush()  # At exit, a closed pipe would be a traceback.
    except ThadamError as error:
        _print_error(str(error))
        return error.exit_status
    except ModuleNotFoundError as error:
        _print_error(
            f"{error}; install thadam_ros as its README shows, with pip or `make robot`, "
            "to get its libraries"
        )
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        _print_error(str(error))
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        logger.removeHandler(handler)


def program(prog: str = "thadam", argv: Sequence[str] | None = None) -> NoReturn:
    """Run `main` as the whole of this process, and exit with its status."""
    argv = sys.argv[1:] if argv is None else argv
    prepare_process()
    if is_completing():
        import argcomplete

        add_completions(parser := _top_parser(prog))
        argcomplete.autocomplete(parser)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main(argv, prog, owns_process=True))


def _dispatch(argv: list[str], prog: str, owns_process: bool) -> int:
    parser = _top_parser(prog)
    if not argv or argv[0].startswith("-"):
        parser.parse_args(argv)
        parser.print_help(sys.stderr)
        return UsageError.exit_status
    name, *options = argv
    if name not in COMMANDS:
        parser.error(f"there is no command {name!r}; {suggest(name, COMMANDS)}")
    parser = command_parser(name, prog)
    parse = parser.parse_intermixed_args if name in _INTERMIXED else parser.parse_args
    arguments = parse(options)
    if owns_process:
        import_arrow_without_pandas()
    with nullcontext() if name in _ENDLESS else showing_progress(name):
        return int(_module_of(name).run(arguments))


def is_completing() -> bool:
    """Whether a shell is asking for completions."""
    return "_ARGCOMPLETE" in os.environ


def add_completions(parser: argparse.ArgumentParser) -> None:
    """Give a parser every command, for that shell."""
    add_commands(parser, COMMANDS, lambda name, verb: _module_of(name).add_arguments(verb))


def command_parser(name: str, prog: str = "thadam") -> argparse.ArgumentParser:
    """The parser of one of `COMMANDS`. Its help is the docstring of the command's module."""
    module = _module_of(name)
    about, heading, rules = (module.__doc__ or "").partition("\nrules:\n")
    parser = argparse.ArgumentParser(
        f"{prog} {name}",
        description=about,
        epilog=heading + rules,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.add_arguments(parser)
    return parser


def _module_of(command: str) -> ModuleType:
    return importlib.import_module(f"thadam_ros.cli.{command}")


def _top_parser(prog: str) -> argparse.ArgumentParser:
    """The parser for `--help` and `--version`, which loads no command."""
    listing = "".join(
        f"\n\n{job}:" + "".join(f"\n  {name:10}{summary}" for name, summary in group.items())
        for job, group in GROUPS.items()
    )
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s COMMAND [options]",
        description=f"Typed, checked, query-ready Parquet from ROS 2.{listing}",
        epilog=f"example:\n  {prog} convert my_bag -o out\n\n`{prog} COMMAND --help` says more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"thadam_ros {VERSION}")
    return parser


def _print_error(message: str) -> None:
    for line in printable(message).splitlines():
        print(f"error: {line}", file=sys.stderr)


class _StderrHandler(logging.Handler):
    """Prints log records, to whatever `sys.stderr` is at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "note" if record.levelno < logging.WARNING else record.levelname.lower()
        hide()
        print(f"{label}: {printable(self.format(record))}", file=sys.stderr)
