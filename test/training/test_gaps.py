"""What cannot give right frames is left out and named, and the folder is whole or absent."""

import math
import random
import signal
import subprocess
import sys

import pytest

import thadam_ros
from support import SECOND, T0, eventually
from support.bags import TF, message, write_mcap
from support.disks import fill_up, tmpfs
from support.pipelines import save
from support.teleop import (
    CONFIG,
    FRONT,
    NAMES,
    Dataset,
    active,
    at,
    changed,
    command,
    compressed,
    every,
    frame_times,
    in_order,
    joints,
    jpeg,
    picture,
    robot,
    unless,
)
from thadam_ros.source import scratch_tables


def between(start, end, odd, usual):
    return lambda time: (odd if at(start) <= time < at(end) else usual)(time)


def torn(time):
    return jpeg(time, content=compressed(picture(time))[:-300])


FAULTS = {
    "camera drops out": ({"camera": unless(jpeg, 5.2, 5.6)}, "/front is silent after 5.191 s (2026-05-28T20:26:45.191Z)"),
    "camera stops": ({"camera": unless(jpeg, 6, 99)}, "/front is silent after 5.968 s"),
    "camera is out at the start": ({"camera": unless(jpeg, 3.5, 5.5)}, "/front is silent after 3.489 s"),
    "commands stop": ({"action": unless(command, 5.5, 99)}, "/arm/commands is silent after 5.487 s"),
    "commands never come": ({"action": unless(command, 3.1, 99)}, "/arm/commands is silent after 3.087 s"),
    "commands stop at once": ({"action": unless(command, 4.2, 99)}, "/arm/commands is silent after 4.187 s"),
    "commands drop out twice": ({"action": unless(unless(command, 4.5, 5), 5.5, 6.2)}, "/arm/commands is silent after 4.487 s"),
    "camera freezes": ({"camera": between(5, 6, lambda t: jpeg(at(5))._replace(time=t), jpeg)}, "/front repeats a stamp at 5.2"),
    "joints freeze": ({"state": between(3.5, 9, lambda t: joints(t, stamp=at(3.5)), joints)}, "/joint_states repeats a stamp at 4.2"),
    "commands begin at the end": ({"action": unless(command, 3, 6)}, "begins only at 6.007 s"),
    "joint is missing": ({"state": between(5.2, 5.6, lambda t: joints(t, NAMES[:2]), joints)}, "/joint_states.position[wrist] is silent after 5.192 s"),
    "command is NaN": ({"action": between(5.2, 5.3, lambda t: command(t, [1, math.nan]), command)}, "/arm/commands.data[1] is missing or not finite at 5.233 s"),
    "command is huge": ({"action": between(5.2, 5.3, lambda t: command(t, [1e300, 1]), command)}, "/arm/commands.data[0] is missing or not finite"),
    "command is short": ({"action": between(5.2, 5.3, lambda t: command(t, [1]), command)}, "/arm/commands.data[1] is missing"),
    "image is torn": ({"camera": between(5.2, 5.3, torn, jpeg)}, "the image of /front at 5.233 s"),
    "resolution changes": ({"camera": between(5.2, 5.6, lambda t: jpeg(t, (256, 192)), jpeg)}, "from 128 x 96 to 256 x 192; give the camera a size"),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_an_episode_with_a_fault_is_left_out_and_named(fault, export):
    makers, why = FAULTS[fault]
    messages = robot(10, [(1, 3), (4, 7)], **makers)
    status, out, err, dataset = export(messages)

    assert status == 3
    assert "the episode at 4.000 s of a-" in err
    assert why in err
    assert "1 episode with 60 frames; 1 left out" in out
    dataset.assert_episode(0, messages, frame_times(1, 3))
    assert why in dataset.sources["left_out"][1].as_py()


@pytest.mark.parametrize(
    ("fault", "ends", "begins"),
    [("camera drops out", 42, 50), ("image is torn", 37, 40), ("resolution changes", 37, 50)],
)
def test_split_keeps_the_good_stretches(fault, ends, begins, export):
    makers, why = FAULTS[fault]
    messages = robot(9, [(4, 7), (7.5, 8.5)], **makers)
    status, _, err, dataset = export(messages, changed(on_gap="split"))

    assert (status, err.count("\n")) == (0, 1)
    assert why in err
    dataset.assert_episode(0, messages, frame_times(4, 7)[:ends])
    dataset.assert_episode(1, messages, frame_times(4, 7)[begins:])
    dataset.assert_episode(2, messages, frame_times(7.5, 8.5))


def test_commands_that_are_gone_for_most_of_the_only_episode(export):
    status, _, err, _ = export(robot(12, [(1, 11)], action=unless(command, 2.5, 10)))
    assert (status, "/arm/commands is silent after 2.487 s" in err) == (3, True)


def test_commands_that_flow_unevenly_can_drop_out_too(export):
    chance = random.Random(2)
    sent = [command(time) for time in every(1, 0, 8) if chance.random() < 0.02]
    others = robot(action=lambda _: None)
    assert export(in_order([*others, *sent])).status == 0
    sent = [own for own in sent if not at(5) < own.time < at(6)]
    status, _, err, _ = export(in_order([*others, *sent]), CONFIG, "--overwrite")
    assert (status, "/arm/commands is silent after 4.9" in err) == (3, True)


def test_a_gap_in_one_edge_of_a_tf_chain_is_not_filled_in(export):
    def edge(time, parent, child):
        pose = {"translation": {"x": (time - T0) / SECOND}, "rotation": {"w": 1}}
        link = {"header": {"stamp": time, "frame_id": parent}, "child_frame_id": child}
        return message("/tf", TF, time, transforms=[link | {"transform": pose}])

    upper = [edge(time, "base", "arm") for time in every(10, 0, 12)]
    lower = [edge(t, "arm", "tool") for t in every(20, 0.015, 12) if not at(4.5) < t < at(6.5)]
    messages = in_order([*robot(12, [(0.001, 3), (4, 7), (9, 12)]), *upper, *lower])
    status, _, err, dataset = export(messages, changed({"tool": "tf[base,tool].translation.x"}))
    assert (status, "translation.x is silent after 4.49" in err) == (3, True)
    assert dataset.lengths == [90, 90]
    assert dataset.values("tool", 1)[0] == pytest.approx(18)


def test_a_condition_whose_messages_break_off_gives_no_halves(export):
    times = (own for own in every(20, 0, 12) if not at(5) < own < at(8))
    told = [active(time, at(1) <= time < at(3) or at(4) <= time < at(10)) for time in times]
    status, _, err, dataset = export(in_order([*robot(12, ())[1:], *told]))
    assert (status, err.count("the messages of its condition break off")) == (3, 2)
    assert dataset.lengths == [60]


def test_what_is_kept_but_may_not_be_whole_is_named(export):
    messages = robot(
        8, [(0.5, 0.51), (1, 3), (4, 99)], camera=lambda t: jpeg(t) if t % 3 == 0 else None
    )
    status, _, err, dataset = export(messages[:-1], CONFIG, "--start", "0.2s", "--end", "9s")
    assert (status, len(dataset.episodes)) == (0, 2)
    assert "the span at 0.500 s" in err
    assert "goes on until its recording ends" in err
    assert "% of the frames repeat a picture of /front" in err


def test_a_tolerance_decides_instead(export):
    messages = robot(camera=unless(jpeg, 5.2, 5.6))
    assert export(messages, changed({FRONT: {"topic": "/front", "tolerance": "none"}})).status == 0
    strict = changed({"action": {"signal": "/arm/commands.data", "tolerance": "5ms"}})
    assert export(messages, strict, "--overwrite").status == 3


def test_with_no_good_episode_nothing_is_written(export):
    status, _, err, dataset = export(robot(4, [(0, 3)], camera=unless(jpeg, 0.1, 99)))
    assert (status, dataset) == (3, None)
    assert "/front is silent after 0.085 s" in err
    status, _, err, dataset = export(robot(2, ()))
    assert (status, dataset) == (2, None)
    assert "/active.data never holds" in err


def test_recordings_that_lack_a_joint_a_camera_or_everything(export, tmp_path):
    bags = {
        "a": robot(),
        "b": robot(9, [(1, 2)], state=lambda time: joints(time, NAMES[1:])),
        "c": robot(10, [(2, 3)], camera=lambda _: None),
        "d": [jpeg(at(20), topic="/other")],
    }
    for number, (name, messages) in enumerate(bags.items()):
        later = [own._replace(time=own.time + number * 10**11) for own in messages]
        write_mcap(tmp_path / f"bags/{name}.mcap", later)
    status, _, err, dataset = export(tmp_path / "bags")
    assert (status, "there is no episode in d-" in err) == (3, True)
    assert dataset.sources["left_out"].to_pylist() == [
        None,
        None,
        "/joint_states.position[waist] has no sample in it",
        "/front has no sample in it",
    ]


def test_the_last_episode_of_a_bag_that_is_cut_short(export, tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", robot(), chunk_size=8000)
    bag.write_bytes(bag.read_bytes()[: bag.stat().st_size * 6 // 10])
    status, _, err, dataset = export(bag)
    assert (status, dataset.lengths) == (3, [60])
    assert "until the end of a recording that is damaged" in err


def test_an_episode_that_lerobot_could_not_read(export):
    messages = [active(at(0), True), command(at(0)), active(at(2049), False), active(at(2050), True), active(at(2051), False)]  # fmt: skip
    messages = in_order([*messages, *map(command, every(1000, 1, 2051))])
    _, _, err, dataset = export(messages, changed({FRONT: None, "observation.state": None}))
    assert "LeRobot reads up to 2,048 s" in err
    assert (dataset.lengths, dataset.info["video_path"]) == ([30], None)


def test_only_a_dataset_is_replaced_and_only_when_asked(export, thadam, tmp_path):
    assert export(robot()).dataset.lengths == [60, 90]
    status, _, err, dataset = export(robot(4, [(1, 2)]))
    assert (status, dataset.lengths, "--overwrite" in err) == (2, [60, 90], True)
    assert export(robot(4, [(1, 2)], camera=torn), CONFIG, "--overwrite").dataset.lengths == [
        60,
        90,
    ]
    assert export(robot(4, [(1, 2)]), CONFIG, "--overwrite").dataset.lengths == [30]

    (notes := tmp_path / "notes").mkdir()
    (notes / "mine.txt").write_text("mine")
    for output in (notes, notes / "mine.txt", tmp_path):
        arguments = ["--config", tmp_path / "dataset.yaml", "-o", output, "--overwrite"]
        assert thadam("lerobot", tmp_path / "a.mcap", *arguments)[0] == 2
    assert (notes / "mine.txt").read_text() == "mine"


def test_a_full_disk_leaves_the_old_dataset_and_nothing_else(thadam, tmp_path, sweep, monkeypatch):
    monkeypatch.setattr(scratch_tables, "DESK_MIN_FREE_DISK", 0)
    bag = write_mcap(tmp_path / "a.mcap", robot())
    file = save(tmp_path / "dataset.yaml", CONFIG)
    with tmpfs(disk := tmp_path / "disk", "80m"):
        old = changed(fps=10)
        thadam_ros.lerobot(bag, old, disk / "dataset")
        statuses = []
        for kib in [*sweep(range(0, 1200, 24), 10), 4000]:
            fill_up(disk, leaving=kib * 1024)
            status, _, err = thadam("lerobot", bag, "--config", file, "-o", disk / "dataset", "--overwrite")  # fmt: skip
            (disk / "ballast").unlink()
            statuses.append(status)
            assert [own.name for own in disk.iterdir()] == ["dataset"]
            dataset = Dataset(disk / "dataset")
            assert len(dataset.seen(1)) == (90 if 0 in statuses else 30)
            assert status == 0 or (status == 1 and ("space" in err or "disk" in err)), err
    assert (statuses[0], statuses[-1]) == (1, 0)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_export_leaves_no_dataset(how, tmp_path, thadam):
    messages = robot(60, [(n, n + 0.9) for n in range(1, 59)])
    bag = write_mcap(tmp_path / "a.mcap", messages)
    file = save(
        tmp_path / "dataset.yaml", changed({FRONT: {"topic": "/front", "size": [1280, 960]}})
    )
    (folder := tmp_path / "out").mkdir()
    words = ["lerobot", bag, "--config", file, "-o", folder / "dataset"]
    with subprocess.Popen(
        [sys.executable, "-m", "thadam_ros", *words], stderr=subprocess.PIPE
    ) as process:
        eventually(lambda: list(folder.glob(".*/draft/videos")), 120)
        process.send_signal(how)
        assert process.stderr.read() == b""
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    assert not list(folder.glob("*" if how == signal.SIGINT else "dataset"))
    assert thadam(*words, "--end", "1.2s")[0] == 0
    assert [own.name for own in folder.iterdir()] == ["dataset"]
