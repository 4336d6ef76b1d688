"""What only a terminal or a shell sees: progress, tab completion, and the types of the API."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from support import ROOT, require_module
from support.completion import completions


def on_a_terminal(*arguments, patience):
    """What a command writes to a terminal, if its bar comes after so many seconds."""
    code = f"from thadam_ros.cli import main, progress; progress.PATIENCE_SECONDS = {patience}; main.program()"
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", code, *map(str, arguments)]
    shown = b""
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        with suppress(OSError):
            while part := os.read(ours, 4096):
                shown += part
    os.close(ours)
    return shown.decode()


def test_a_slow_command_shows_a_bar_and_takes_it_away_before_its_answer(errand):
    query = "SELECT sum(hash(range)) > 0 AS answer FROM range(200000000)"
    before, _, after = on_a_terminal("sql", errand.bag, query, patience=0).rpartition("\x1b[2K")
    assert "sql " in before
    assert after.split() == ["answer", "True"]
    assert on_a_terminal("sql", errand.bag, "SELECT 1 AS answer", patience=1000).split() == [
        "answer",
        "1",
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("thadam co", ["compare", "convert", "compact"]),
        ("thadam find x --m", ["--msg-dir", "--merge"]),
        ("thadam export {bag} /tf", ["/tf", "/tf_static"]),
        ("thadam export {folder} /odom.x /ba", ["/battery"]),
        ("thadam convert {bag} --topics /od", ["/odom"]),
        ("thadam extract nowhere /", []),
    ],
)
def test_tab_completes_commands_options_and_topics(line, words, errand, tmp_path):
    assert (
        completions([sys.executable, "-m", "thadam_ros"], line.format(**errand._asdict()), tmp_path)
        == words
    )


def test_a_call_with_no_output_is_typed_as_giving_a_table(tmp_path):
    require_module("mypy")
    (tmp_path / "pyarrow.pyi").write_text(
        "from typing import Any\nclass Table: ...\ndef __getattr__(name: str) -> Any: ...\n"
    )
    calls = [
        "export('b', 's', rate=1",
        "find('b', 'c', hold='1s'",
        "sql('b'",
        "align('b', 'o'",
        "tf_tree('b'",
    ]
    calls += ["lookup_transform('b', 'm', 'f'", "extract('b', 't', frame='map'"]
    lines = [
        f"reveal_type(thadam_ros.{call}{more}))" for call in calls for more in ("", ", output='o'")
    ]
    (tmp_path / "use.py").write_text("\n".join(["import thadam_ros", *lines]))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "use.py"]
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert [line.split('"')[1] for line in result.stdout.splitlines() if "Revealed" in line] == [
        "pyarrow.Table",
        "None",
    ] * len(calls)
