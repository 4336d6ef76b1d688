"""Each frame of a dataset has the samples that it should, by a plain model of the messages."""

import random

import numpy as np
import pytest

import thadam_ros
from support import SECOND, T0
from support.bags import STRING, db3, message, pose, write_mcap
from support.teleop import (
    CONFIG,
    FRONT,
    MS,
    NAMES,
    Dataset,
    active,
    at,
    changed,
    command,
    every,
    frame_times,
    in_order,
    joints,
    jpeg,
    last_before,
    ms_of,
    picture,
    robot,
    unless,
)
from thadam_ros.training import dataset as writing
from thadam_ros.training import statistics


def test_every_frame_has_what_had_arrived_by_its_time(export, recorded):
    messages = robot()
    source = recorded(messages)
    if source.is_dir():
        (source.parent / "a.mcap").unlink()
    status, out, err, dataset = export(source)

    assert (status, err) == (0, "")
    dataset.assert_episode(0, messages, frame_times(1, 3))
    dataset.assert_episode(1, messages, frame_times(4, 7))
    assert dataset.info["features"]["observation.state"]["names"] == NAMES
    assert dataset.tasks == ["pick up the cube"]
    times = frame_times(4, 7)
    seen = last_before(messages, "/front", times)
    (_, row) = dataset.sources.drop_columns(["start", "end"]).to_pylist()
    assert row[f"repeats.{FRONT}"] == len(seen) - len(set(seen)) > 0
    oldest = max(time - T0 - ms * MS for time, ms in zip(times, seen, strict=True))
    assert row[f"age.{FRONT}"] == pytest.approx(oldest / SECOND)
    assert dataset.sources["start"].cast("int64").to_pylist() == [at(1), at(4)]
    assert out.splitlines()[2].split()[2:5] == ["4.000", "90", str(len(seen) - len(set(seen)))]


@pytest.mark.parametrize(("fps", "codec"), [(29.97, "av1"), (12.5, "h264"), (50, "h264")])
def test_other_rates_and_codecs_across_several_files(fps, codec, export, monkeypatch):
    monkeypatch.setattr(writing, "_EPISODES_IN_A_FILE", 2)
    monkeypatch.setattr(writing, "_HELD_ROW_BYTES", 3000)
    spans = [(1 + 1.5 * n, 2.1 + 1.5 * n) for n in range(5)]
    messages = robot(9, spans)
    whole = export(messages, changed(fps=fps, video={"codec": codec})).dataset
    (video,) = whole.root.glob("videos/*/*/*")
    config = changed(fps=fps, video={"codec": codec, "file_size": video.stat().st_size * 6 // 10})
    dataset = export(messages, config, "--overwrite").dataset

    assert 1 < len(list(dataset.root.glob("videos/*/*/*"))) < 5
    assert len(list(dataset.root.glob("data/*/*"))) > 1 < len(list(dataset.root.glob("meta/*/*/*")))
    assert dataset.info["fps"] == fps
    for number, span in enumerate(spans):
        dataset.assert_episode(number, messages, frame_times(*span, fps))


def test_a_sqlite_bag_and_a_folder_that_still_has_its_bag(export, tmp_path):
    messages = robot()
    bag = db3(tmp_path / "a.db3", messages, distro="jazzy")
    export(bag).dataset.assert_episode(1, messages, frame_times(4, 7))
    thadam_ros.convert(bag, folder := tmp_path / "out")
    export(folder, CONFIG, "--overwrite").dataset.assert_episode(1, messages, frame_times(4, 7))
    bag.unlink()
    status, _, err, _ = export(folder, CONFIG, "--overwrite")
    assert status == 2
    assert "do not hold the images of /front" in err


def test_joints_are_matched_by_name_in_one_order(export, tmp_path):
    shuffle = random.Random(1)
    leader = [joints(time, NAMES[::-1], "/leader") for time in every(20, 0, 8)]
    first = robot(state=lambda t: joints(t, shuffle.sample(NAMES, 3) if t > at(0.1) else NAMES))
    parts = [
        joints(t + MS * i, [name]) for t in every(10, 0, 8) for i, name in enumerate(NAMES[::-1])
    ]
    second = in_order([*robot(state=lambda _: None), *parts, *leader])
    write_mcap(tmp_path / "bags/a.mcap", in_order([*first, *leader]))
    write_mcap(tmp_path / "bags/b.mcap", [own._replace(time=own.time + SECOND) for own in second])
    status, _, _, dataset = export(tmp_path / "bags", changed({"action": "/leader.position"}))

    assert (status, dataset.lengths) == (0, [60, 90, 60, 90])
    for key in ("observation.state", "action"):
        assert dataset.info["features"][key]["names"] == NAMES
        assert (np.array(dataset.rows[key].to_pylist()) % 1 == [0, 0.25, 0.5]).all()


def test_names_choose_joints_or_name_numbers(export):
    features = {
        "observation.state": {"signal": "/joint_states.position[*]", "names": ["wrist", "waist"]},
        "action": {"signal": "/arm/commands.data", "names": ["up", "down"]},
        "both": ["/pose.pose.position", "on=/active.data", "/joint_states.position[elbow] * 2"],
        "speed": "/joint_states.position[*].@delta",
        "one": "/pose.pose.position.x",
    }
    messages = in_order([*robot(), *(pose(time, 1.5) for time in every(50, 0, 8))])
    dataset = export(messages, changed(features)).dataset
    names = {key: dataset.info["features"][key]["names"] for key in features}
    assert names["observation.state"] == ["wrist", "waist"]
    assert names["action"] == ["up", "down"]
    assert names["speed"] == ["wrist", "waist", "elbow"]
    assert names["both"][2:4] == ["/pose.pose.position.z", "on"]
    assert dataset.values("observation.state", 0)[0] == [992.5, 992]
    assert dataset.values("both", 0)[0] == [1.5, 0, 0, 1, 1984.5]
    assert dataset.values("one", 0)[0] == 1.5


def test_method_offset_and_clock(export):
    messages = robot()
    state = "/joint_states.position[waist]"
    features = {
        "action": {"signal": "/arm/commands.data[0]", "offset": "100ms"},
        "past": {"signal": state, "offset": "-50ms"},
        "blend": {"signal": state, "method": "linear"},
        FRONT: {"topic": "/front", "method": "nearest"},
    }
    dataset = export(messages, changed(features)).dataset
    times = np.array(frame_times(1, 3))
    assert dataset.values("action", 0) == last_before(messages, "/arm/commands", times + 100 * MS)
    assert dataset.values("past", 0) == last_before(messages, "/joint_states", times - 50 * MS)
    assert dataset.values("blend", 0) == pytest.approx((times - T0) / MS)
    assert dataset.seen(0) == last_before(messages, "/front", times + 37 * MS // 2)

    # The joints are stamped 1 ms before they arrive, and the images 20 ms.
    dataset = export(messages, changed({"action": None}, clock="header"), "--overwrite").dataset
    assert dataset.seen(0) == last_before(messages, "/front", times + 19 * MS)


def test_no_frame_needs_a_sample_from_after_the_recording(export):
    features = {
        "action": {"signal": "/arm/commands.data[0]", "offset": "150ms"},
        "blend": {"signal": "/joint_states.position[waist]", "method": "linear"},
    }
    for number, (key, last_ms) in enumerate([("action", 1840), ("blend", 1990)]):
        config = changed({key: features[key]}, episodes=None, fps=100)
        status, _, _, dataset = export(robot(2, ()), config, *["--overwrite"] * number)
        assert status == 0
        assert ms_of(dataset.sources["end"].cast("int64")[0].as_py()) // 10 * 10 == last_ms


def test_an_episode_begins_when_every_feature_has_a_sample(export):
    messages = robot(4, ())
    status, _, err, dataset = export(messages, changed(episodes=None))
    assert (status, err) == (0, "")
    dataset.assert_episode(0, messages, frame_times(0.011, 3.993))

    late = robot(4, (), camera=unless(jpeg, 0, 2))
    _, _, err, dataset = export(late, changed(episodes=None), "--overwrite")
    assert "begins only at 2.009 s" in err
    assert "with /front" in err
    dataset.assert_episode(0, late, frame_times(2.009, 3.993))


def test_the_last_command_of_one_demonstration_is_not_the_first_of_the_next(export):
    messages = robot(action=unless(command, 3, 4))
    dataset = export(messages).dataset
    dataset.assert_episode(1, messages, frame_times(4.007, 7))


def test_commands_that_begin_late_are_waited_for(export):
    messages = robot(action=unless(command, 3, 5.2))
    status, _, err, dataset = export(messages)
    assert (status, "begins only at 5.207 s" in err) == (0, True)
    dataset.assert_episode(1, messages, frame_times(5.207, 7))


def test_commands_may_end_just_before_the_episode_and_an_offset_ends_with_them(export):
    messages = robot(action=unless(unless(command, 2.5, 4), 7, 99))
    status, _, _, dataset = export(messages)
    assert status == 0
    dataset.assert_episode(0, messages, frame_times(1, 2.488))
    ahead = changed({"action": {"signal": "/arm/commands.data[0]", "offset": "300ms"}})
    status, _, _, dataset = export(messages, ahead, "--overwrite")
    assert (status, dataset.values("action", 1)[-1]) == (0, pytest.approx(6987, abs=40))


@pytest.mark.parametrize(("last", "status"), [(0.0, 0), (0.5, 3)])
def test_a_joystick_may_fall_silent_after_a_stop(last, status, export):
    def twist(time, speed):
        return message("/cmd_vel", "geometry_msgs/msg/Twist", time, linear={"x": speed})

    pushes = [twist(time, 0.5) for start in (0.5, 6) for time in every(50, start, start + 2)]
    messages = in_order([*robot(10, [(1, 9.9)]), *pushes, twist(at(2.5), last), twist(at(8), 0)])
    result = export(messages, changed({"action": ["/cmd_vel.linear.x", "/cmd_vel.angular.z"]}))
    assert result.status == status
    assert status or result.dataset.lengths == [267]


def test_stamps_that_never_move_are_no_fault(export):
    messages = robot(camera=lambda time: jpeg(time, stamp=SECOND))
    export(messages).dataset.assert_episode(1, messages, frame_times(4, 7))


def test_the_splits_of_a_bag_are_one_recording(thadam, tmp_path):
    messages = robot()
    parts = [[own for own in messages if at(n) <= own.time < at(n + 2)] for n in range(0, 8, 2)]
    splits = [write_mcap(tmp_path / f"bag/bag_{n}.mcap", own) for n, own in enumerate(parts)]
    thadam_ros.lerobot(splits, CONFIG, tmp_path / "ds")
    assert Dataset(tmp_path / "ds").lengths == [60, 90]


def test_commands_that_come_in_a_burst_hold(export):
    messages = robot(12, [(1, 11)], action=unless(unless(command, 0.1, 8.5), 10.5, 99))
    export(messages).dataset.assert_episode(0, messages, frame_times(1, 11))


def test_a_command_that_is_sent_on_change_holds(export):
    messages = robot(
        action=lambda time: command(time) if ms_of(time) in (7, 1507, 1527, 6007) else None
    )
    status, _, _, dataset = export(messages)
    assert status == 0
    dataset.assert_episode(1, messages, frame_times(4, 7))


def test_tasks_from_a_signal_and_from_a_tag(export, tmp_path):
    said = [
        message("/task", STRING, at(s), data=t)
        for s, t in [(0, "b"), (2, "größer 🙂"), (4.05, "a")]
    ]
    messages = in_order([*robot(), *said])
    dataset = export(messages, changed(task={"signal": "/task.data"})).dataset
    assert dataset.tasks == ["b", "größer 🙂", "a"]
    assert dataset.values("task_index", 0) == [0] * 30 + [1] * 30
    assert [own["tasks"] for own in dataset.episodes] == [["b", "größer 🙂"], ["a"]]

    config = changed(task={"tag": "job"})
    status, _, err, _ = export(messages, config, "--overwrite")
    assert (status, "it has no tag job" in err) == (3, True)
    thadam_ros.convert(tmp_path / "a.mcap", tmp_path / "out", tags={"job": "stack"})
    assert export(tmp_path / "out", config, "--overwrite").dataset.tasks == ["stack"]


def test_a_simulator_reset_parts_episodes(export):
    first = robot(4, ())
    # The second run has the same times, and says that it is 20 s later.
    second = [
        own._replace(time=own.time - 20 * SECOND) for own in robot(23, ()) if own.time > at(20)
    ]
    for number, condition in enumerate([None, "not /active.data"]):
        config = changed(episodes=condition)
        status, _, _, dataset = export(first + second, config, *["--overwrite"] * number)
        assert status == 0
        assert dataset.sources["run"].to_pylist() == [1, 2]
        dataset.assert_episode(0, first, frame_times(0.011, 3.993))
        later = [*dataset.seen(1), *np.ravel(dataset.values("observation.state", 1))]
        assert len(later) == 4 * 89
        assert min(later) >= 20_000


def test_a_reset_of_stamps_alone_parts_episodes(export):
    def stamp(time):
        return 5 * SECOND + (time - T0) % (4 * SECOND)

    messages = robot(8, (), lambda t: jpeg(t, stamp=stamp(t)), lambda t: joints(t, stamp=stamp(t)))
    status, _, _, dataset = export(messages, changed(episodes=None))
    assert status == 0
    assert max(dataset.seen(0)) < 4000 <= min(dataset.seen(1))


def test_a_selection_takes_parts_of_episodes(export):
    messages = robot()
    _, _, err, dataset = export(messages, CONFIG, "--start", "5s")
    assert (dataset.lengths, "is cut by the selection" in err) == ([60], True)
    dataset.assert_episode(0, messages, frame_times(5, 7))


def test_a_moment_without_word_of_the_condition_does_not_part_an_episode(export):
    told = [active(t, at(2) <= t < at(7)) for t in every(10, 0, 8) if not at(4) < t < at(4.6)]
    messages = in_order([*(own for own in robot() if own.topic != "/active"), *told])
    assert (
        len(thadam_ros.find(export(messages).dataset.root.parent / "a.mcap", "/active.data")) == 2
    )
    assert export(messages, CONFIG, "--overwrite").dataset.lengths == [150]


def test_the_statistics_are_those_of_the_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_HELD_VALUES", 200)
    thadam_ros.lerobot(write_mcap(tmp_path / "a.mcap", robot()), CONFIG, tmp_path / "dataset")
    dataset = Dataset(tmp_path / "dataset")

    def assert_of(found, values, count, tolerance):
        expected = {
            name: getattr(np, name)(values, axis=0) for name in ("min", "max", "mean", "std")
        }
        expected |= {f"q{q:02}": np.percentile(values, q, axis=0) for q in (1, 10, 50, 90, 99)}
        assert found.pop("count") == [count]
        assert found.keys() == expected.keys()
        for name, own in found.items():
            assert np.ravel(own) == pytest.approx(np.ravel(expected[name]), abs=tolerance), name

    for key in ("observation.state", "action", "timestamp", "index"):
        assert_of(dataset.stats[key], np.array(dataset.rows[key].to_pylist()), 150, 1e-9)
        prefix = f"stats/{key}/"
        found = {k.removeprefix(prefix): v for k, v in dataset.episodes[1].items() if prefix in k}
        assert_of(found, np.array(dataset.values(key, 1)), 90, 1e-9)
    pixels = np.array([picture(T0 + ms * MS) for e in (0, 1) for ms in dataset.seen(e)]) / 255
    assert np.shape(dataset.stats[FRONT]["q01"]) == (3, 1, 1)
    assert_of(dataset.stats[FRONT], pixels.reshape(-1, 3), 150, 0.04)
