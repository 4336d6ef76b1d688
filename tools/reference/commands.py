"""The reference of the commands, from their parsers."""

from __future__ import annotations

import argparse
import re
import textwrap
from collections.abc import Iterable, Iterator

from thadam_ros.cli.main import COMMANDS, command_parser
from tools.reference.markdown import capitalised, fenced, link, listed, table

_INTRODUCTION = """\
# Commands

`thadam`, `python -m thadam_ros` and `ros2 thadam` are the same program. Only live capture needs
ROS. Each command prints its part of this page when you give it `--help`. The
[glossary](../glossary.md) explains terms such as *data folder*, *dataset* and *log time*."""
_EXIT_STATUSES = {
    "0": "The command did all that was asked.",
    "1": "It failed.",
    "2": "Its arguments or the pipeline file are wrong.",
    "3": "It finished, but some input could not be read, a data folder is unfinished, or a topic "
    "had every message rejected. "
    "With `--strict`, one rejected message is enough.",
    "4": "`check` found an error, or `status` found no healthy node.",
    "130": "It was interrupted. The same command resumes.",
}


def paragraphs() -> Iterator[str]:
    """The page. Groups of options that several commands share stand once, at its end."""
    yield _INTRODUCTION
    summaries = ((link(f"`{name}`"), _sentence(summary)) for name, summary in COMMANDS.items())
    yield table(("command", "what it does"), summaries)
    shared: dict[str, str] = {}
    for name in COMMANDS:
        parser = command_parser(name)
        # argparse has no public list of them. Its own two come first.
        positional, optional, *groups = parser._action_groups
        own = [*positional._group_actions, *optional._group_actions]
        yield f"## `{name}`"
        yield from _command(parser, [action for action in own if action.dest != "help"])
        titles = {group.title or "": group for group in groups}
        if titles:
            yield f"It also takes the options for {listed(list(map(link, titles)), 'and')}."
        if parser.epilog:
            yield textwrap.dedent(parser.epilog.partition("rules:\n")[2]).strip()
        shared |= {title: _table(group._group_actions) for title, group in titles.items()}
    for title, options in shared.items():
        yield f"## {capitalised(title)}"
        yield options
    yield "## Exit status"
    yield table(("status", "what it means"), _EXIT_STATUSES.items())


def _command(parser: argparse.ArgumentParser, actions: list[argparse.Action]) -> Iterator[str]:
    about, examples = re.split(r"\n\nexamples?:\n", parser.description or "")
    yield about
    yield fenced("bash", textwrap.dedent(examples))
    if actions:
        yield _table(actions)


def _table(actions: Iterable[argparse.Action]) -> str:
    rows = (
        (f"`{_spelling(action)}`", "yes" if action.required else "", _sentence(action.help or ""))
        for action in actions
    )
    return table(("argument", "required", "what it is for"), rows)


def _spelling(action: argparse.Action) -> str:
    """Such as `-o, --output DIR` or `BAG...`."""
    value = "|".join(action.choices or ()) or str(action.metavar or action.dest.upper())
    if action.nargs == 0:
        value = ""
    elif action.nargs == "+":
        value += "..."
    return f"{', '.join(action.option_strings)} {value}".strip()


def _sentence(text: str) -> str:
    return capitalised(text) + "."
