"""Pressing the tab key."""

import os
import subprocess


def completions(program, line, tmp_path):
    """What a program offers at the end of a line, when asked as argcomplete's shell hook asks."""
    asking = {
        "_ARGCOMPLETE": "1",
        "COMP_LINE": line,
        "COMP_POINT": str(len(line)),
        "_ARGCOMPLETE_IFS": "\n",
        "_ARGCOMPLETE_STDOUT_FILENAME": str(tmp_path / "words"),
    }
    subprocess.run(program, env=os.environ | asking, check=True)
    return (tmp_path / "words").read_text().split()
