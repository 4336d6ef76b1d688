import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from support import ROOT
from support.bags import pose, poses, write_mcap
from support.pipelines import stored
from thadam_ros.cli.main import COMMANDS
from thadam_ros.version import VERSION

PROGRAM = [sys.executable, "-m", "thadam_ros"]


def test_help_loads_no_heavy_library():
    for arguments in (["--help"], *([command, "--help"] for command in COMMANDS)):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *PROGRAM[1:], *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        assert "example" in done.stdout
        assert not re.search(r"\| +(numpy|pyarrow|pydantic)$", done.stderr, re.MULTILINE)


def test_the_package_has_one_version():
    assert f"<version>{VERSION}</version>" in (ROOT / "package.xml").read_text()


def test_the_closing_line_opens_the_result(tmp_path, thadam):
    status, out, _ = thadam(
        "convert",
        write_mcap(tmp_path / "a.mcap", [*poses(3), pose(5, w=0.0)]),
        "-o",
        tmp_path / "it's here",
    )
    assert (status, out.splitlines()[1].split()) == (0, ["parquet/pose", "4", "1", "0", "2"])
    line = out.splitlines()[-1].partition(":")[2].strip()
    assert subprocess.check_output([sys.executable, "-c", f"{line}; print(len(df))"]) == b"4\n"


def test_inspect_of_a_bag(tmp_path, thadam):
    (bag,) = json.loads(thadam("inspect", write_mcap(tmp_path / "a.mcap", poses(3)), "--json")[1])[
        "bags"
    ]
    assert [(t["topic"], t["messages"], t["problem"]) for t in bag["topics"]] == [
        ("/pose", 3, None)
    ]


@pytest.mark.parametrize(
    "command",
    [
        "run missing.yaml",
        "validate .",
        "recover .",
        "report . -o r.html",
        "inspect .",
        "init missing",
        "iceberg . --catalog c --namespace n",
        "convert a.mcap -o out --start yesterday",
        "convert a.mcap -o out --distro jazy",
        "convert a.mcap -o out --topics /a#",
        "convert a.mcap -o out --msg-dir nowhere",
        "convert a.mcap -o out --jobs 0",
        "align . --on a -o w.parquet",
    ],
)
def test_wrong_usage_exits_2_with_one_message(command, tmp_path, thadam, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "a.mcap" in command:
        write_mcap(tmp_path / "a.mcap", poses(1))
    status, out, errors = thadam(*command.split())
    assert (status, out, errors.count("error: ")) == (2, "", 1)


def test_a_missing_extra_gives_the_command_that_installs_it(tmp_path, thadam, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    bag = write_mcap(tmp_path / "a.mcap", poses(3))
    errors = thadam("sql", bag, "FROM pose")[2]
    assert "pip install duckdb numpy==" in errors


def test_progress_on_a_terminal_then_ctrl_c_and_a_resume(tmp_path, thadam):
    (one,) = poses(1)
    big = one._replace(data=one.data + bytes(2**20))
    bag = write_mcap(tmp_path / "a.mcap", [big._replace(time=big.time + i) for i in range(3000)])
    terminal, far_end = pty.openpty()
    command = [*PROGRAM, "convert", bag, "-o", tmp_path / "out"]
    with subprocess.Popen(
        command, stderr=far_end, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(far_end)
        shown = b""
        while not re.search(rb"msg/s.*left", shown):
            shown += os.read(terminal, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    os.close(terminal)
    assert 0 < len(stored(tmp_path / "out", "pose")) < 3000
    assert thadam("convert", bag, "-o", tmp_path / "out")[0] == 0
    assert [row["_log_time"] - big.time for row in stored(tmp_path / "out", "pose")] == list(
        range(3000)
    )
