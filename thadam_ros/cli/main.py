"""The `thadam` command. Only the module of the command that is asked for gets loaded."""

from __future__ import annotations

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from thadam_ros.model.errors import INTERRUPTED, ThadamError, UsageError, printable, suggest
from thadam_ros.system.process import import_arrow_without_pandas, prepare_process
from thadam_ros.version import VERSION

COMMANDS = {
    "convert": "turn bags into Parquet tables, with no config",
    "run": "run a pipeline file over its bags or live sources",
    "init": "write a pipeline file for a bag, or for the live topics",
    "validate": "check a pipeline file and show its tables",
    "schema": "print the JSON Schema of the pipeline file",
    "inspect": "describe a data folder or a bag",
    "report": "write an HTML page about a recording's health",
    "check": "say whether a recording is good",
    "export": "put signals side by side, as a table or a plot",
    "sql": "run a SQL query over bags or a data folder",
    "tf": "show the TF tree, or one frame's pose in another",
    "extract": "write images as files, or point clouds as points",
    "align": "join datasets into one wide table on a common time base",
    "remove": "take recordings out of a data folder",
    "status": "show how the node on a data folder is",
    "compact": "merge each day's small files into large ones",
    "upload": "copy finished files and incidents to an object store",
    "recover": "turn what a crash left in the write-ahead log into Parquet",
    "replay": "run a data folder's recent messages through another pipeline",
    "iceberg": "register finished files in Iceberg tables",
}


_INTERMIXED = ("export", "sql", "tf")
"""The commands whose options may stand between their other arguments."""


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
    return int(_module_of(name).run(arguments))


def command_parser(name: str, prog: str = "thadam") -> argparse.ArgumentParser:
    """The parser of one of `COMMANDS`. Its description is the docstring of the command's module."""
    module = _module_of(name)
    parser = argparse.ArgumentParser(
        f"{prog} {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.add_arguments(parser)
    return parser


def _module_of(command: str) -> ModuleType:
    return importlib.import_module(f"thadam_ros.cli.{command}")


def _top_parser(prog: str) -> argparse.ArgumentParser:
    """The parser for `--help` and `--version`, which loads no command."""
    listing = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s COMMAND [options]",
        description=f"Typed, checked, query-ready Parquet from ROS 2.\n\ncommands:\n{listing}",
        epilog=f"example:\n  {prog} convert my_bag -o out\n\n`{prog} COMMAND --help` says more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"thadam_ros {VERSION}")
    return parser


def _print_error(message: str) -> None:
    for line in printable(message).splitlines():
        print(f"error: {line}", file=sys.stderr)


class _StderrHandler(logging.Handler):
    """Prints log records, looking `sys.stderr` up each time as a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "note" if record.levelno < logging.WARNING else record.levelname.lower()
        print(f"{label}: {printable(self.format(record))}", file=sys.stderr)
