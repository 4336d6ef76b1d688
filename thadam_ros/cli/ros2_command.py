"""`ros2 thadam`. Only the `ros2` command loads this module."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from ros2cli.command import CommandExtension

from thadam_ros.cli.main import add_completions, is_completing, program


class ThadamCommand(CommandExtension):  # type: ignore[misc]
    """Typed, checked, query-ready Parquet from topics and bags."""

    def add_arguments(self, parser: argparse.ArgumentParser, cli_name: str) -> None:
        if is_completing():
            add_completions(parser)
            return
        # No argument starts with this, so `--help` and all the rest reach our own parser.
        parser.prefix_chars = "\0"
        parser._option_string_actions.clear()
        parser.add_argument("arguments", nargs=argparse.REMAINDER)

    def main(self, *, parser: Any, args: argparse.Namespace) -> int:
        # `ros2` runs on the system's Python, and the libraries may be in the venv that built us.
        prefixes = os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)
        for prefix in filter(None, prefixes):
            script = Path(prefix, "lib", "thadam_ros", "thadam")
            if script.is_file():
                os.execv(script, [str(script), *args.arguments])
        program("ros2 thadam", args.arguments)
