"""Reading the manual's pages, and following them as a user at a terminal would."""

import io
import re
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from support import ROOT
from thadam_ros.cli.main import main

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def saved_files(page):
    """The name and the text of each file that the page tells its reader to save."""
    return dict(
        re.findall(r"(?s)Save (?:this|it) as `(\S+)`:\n\n```\w+\n(.*?)```", page.read_text())
    )


class Example(NamedTuple):
    """A `thadam` command, and the output that a page shows under it."""

    command: str
    shown: str

    @property
    def words(self):
        return shlex.split(self.command.replace("\\\n", ""))

    def assert_holds(self, sources=None):
        """Run it, with `sources` standing in for some of its words."""
        status, output = at_a_terminal((sources or {}).get(word, word) for word in self.words)
        assert _without_hashes(output) == _without_hashes(self.shown)
        assert status == (4 if "FAILED: " in output else 2 if output.startswith("error: ") else 0)


def _without_hashes(text):
    """A recording's hash depends on the version of the library that wrote its bag."""
    return re.sub(r"(day|slow|fast)-[0-9a-f]{8}\b", r"\1", text)


def console_examples(page):
    pattern = r"(?ms)^\$ thadam (.*?[^\\])\n(.*?)(?=^\$ |\Z)"
    return [
        Example(*found) for block in blocks(page, "console") for found in re.findall(pattern, block)
    ]


class _Terminal(io.StringIO):
    def isatty(self):
        return True


class _Errors(io.TextIOBase):
    """It writes to the terminal, but does not say so, which keeps progress bars away."""

    def __init__(self, terminal):
        self.write = terminal.write


def at_a_terminal(words):
    """A command's exit status and all that it shows, with dots for the folder that it ran in."""
    terminal = _Terminal()
    with redirect_stdout(terminal), redirect_stderr(_Errors(terminal)):
        status = main(list(map(str, words)))
    return status, terminal.getvalue().replace(str(Path.cwd()), "/.../samples")
