"""What goes wrong around a command gives a message, and leaves nothing behind."""

import os
import signal
import subprocess
import sys

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import thadam_ros
from support import SECOND, T0, eventually
from support.bags import json_message, pose, poses, write_mcap
from support.disks import tmpfs
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.system.disk import scratch_folder
from thadam_ros.system.process import import_extra

THADAM = [sys.executable, "-m", "thadam_ros"]


@pytest.fixture
def out(tmp_path):
    thadam_ros.convert(write_mcap(tmp_path / "a.mcap", poses(50)), tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("command", [("report",), ("align", "--on", "pose")])
def test_an_output_is_never_a_bag_or_one_of_a_folders_files(command, out, tmp_path, thadam):
    (tmp_path / "link.html").symlink_to(tmp_path / "a.mcap")
    own = [next(out.glob("parquet/*/*/*")), out / "state/catalog.sqlite", out / "pipeline.yaml"]
    for target in (tmp_path / "a.mcap", tmp_path / "link.html", *own):
        before = target.read_bytes()
        assert thadam(command[0], out, *command[1:], "-o", target)[0] == 2
        assert target.read_bytes() == before
    for _ in range(2):
        assert thadam(command[0], out, *command[1:], "-o", out / "result")[0] == 0


@pytest.mark.parametrize("name", ["0.parquet", "zz.parquet"])
def test_a_users_own_parquet_file_is_named_and_ignored(name, out, tmp_path, thadam):
    pq.write_table(pa.table({"mine": ["x"]}), next(out.glob("parquet/pose/*")) / name)
    for command in (("inspect",), ("report", "-o"), ("align", "--on", "pose", "-o")):
        output = [tmp_path / "result"] if "-o" in command else []
        status, _, errors = thadam(command[0], out, *command[1:], *output)
        assert (status, f"{name} was not written by thadam_ros" in errors) == (0, True)


def test_a_report_on_the_largest_numbers(tmp_path, thadam):
    messages = [pose(T0 + i, x) for i, x in enumerate([1.7e308, -1.7e308, 0])]
    thadam_ros.convert(write_mcap(tmp_path / "a.mcap", messages), tmp_path / "out")
    assert thadam("report", tmp_path / "out", "-o", tmp_path / "r.html")[0] == 0


def test_a_folder_name_that_is_not_utf8(out, tmp_path, thadam):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    bag = write_mcap(odd / "run/run_0.mcap", poses(3))
    assert [thadam("convert", odd, "-o", tmp_path / "o")[0] for _ in range(2)] == [0, 0]
    moved = out.rename(odd / "out")
    for command in (("convert", bag, "-o", odd / "o"), ("inspect", moved)):
        status, _, errors = thadam(*command)
        assert (status, "is not UTF-8; rename it" in errors) == (2, True)


def test_a_closed_pipe(out):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    for command in (["schema"], ["inspect", out], ["--help"]):
        reading, writing = os.pipe()
        os.close(reading)
        done = subprocess.run(
            [*THADAM, *command],
            stdout=writing,
            stderr=subprocess.PIPE,
            env=environment,
            check=False,
        )
        os.close(writing)
        assert (done.returncode, done.stderr) == (1, b"")


def test_align_on_a_full_disk(out, tmp_path, thadam):
    with tmpfs(tmp_path / "small", "32k"):
        target = tmp_path / "small/wide.parquet"
        status, _, errors = thadam("align", out, "--on", "pose", "--rate", 1e6, "-o", target)
        assert (status, "No space left" in errors) == (1, True)
        assert not any(target.parent.iterdir())


def test_ctrl_c_in_align(out, tmp_path):
    command = [*THADAM, "align", out, "--on", "pose", "--rate", "1e8", "-o", tmp_path / "w.parquet"]
    # A background job's children inherit an ignored SIGINT.
    heeding = ["env", "--default-signal=INT", *command]
    with subprocess.Popen(heeding, stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: any(tmp_path.glob(".thadam-*/*/spill")))
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert not any(tmp_path.glob(".thadam-*"))


def test_ctrl_c_while_json_is_sampled(tmp_path, monkeypatch):
    messages = [json_message("/j", T0 + i, {"text": "x" * 500_000}) for i in range(20)]
    control = thadam_ros.Control()
    batches = []
    monkeypatch.setattr(TopicSample, "observe", lambda *_: batches.append(control.stop.set()))
    bag = write_mcap(tmp_path / "a.mcap", messages)
    assert thadam_ros.convert(bag, tmp_path / "out", control=control).exit_status() == 130
    assert (len(batches), (tmp_path / "out/pipeline.yaml").exists()) == (1, False)


def test_workers_end_with_a_killed_command(tmp_path):
    for number in range(40):
        write_mcap(tmp_path / f"in/{number}.mcap", poses(20, start=T0 + number * SECOND))
    command = [*THADAM, "convert", tmp_path / "in", "-o", tmp_path / "out", "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        eventually(lambda: any(tmp_path.glob("out/state/staging/attempt-*")))
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert workers
    eventually(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers))


def test_a_killed_commands_scratch_folder_is_removed_and_a_live_ones_is_not(tmp_path):
    script = (
        "import os, pathlib, sys; from thadam_ros.system.disk import scratch_folder\n"
        "with scratch_folder(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert len(list(tmp_path.iterdir())) == 1
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second}


def test_advice_to_install_names_this_python_and_holds_numpy():
    import numpy as np

    with pytest.raises(thadam_ros.ThadamError) as raised:
        import_extra("absent_module", "absent>=1", "this")
    assert f"{sys.executable} -m pip install 'absent>=1' numpy=={np.__version__}" in str(
        raised.value
    )
