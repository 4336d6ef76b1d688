"""Print the JSON Schema of the pipeline file, for editors.

example:
  thadam schema > thadam.schema.json
"""

from __future__ import annotations

import argparse

from thadam_ros.cli.terminal import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    from thadam_ros.config.file import json_schema

    print_json(json_schema())
    return 0
