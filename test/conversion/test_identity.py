"""Which files are one recording, and what `--overwrite` may destroy."""

import os
import shutil

import pytest
from mcap.writer import CompressionType

import thadam_ros
from support import SECOND, T0
from support.bags import db3, pose, poses, write_mcap
from support.folders import flip, parquet_files
from support.pipelines import column, dataset, document, fields, save, sink, stored

POSES = dataset(fields(pose__position__x="f64"), decode="ros2", id="pose")


@pytest.fixture
def convert(tmp_path, thadam):
    """Convert into `out`, and give the status, the number of poses there, and stderr."""

    def convert(*arguments):
        status, _, errors = thadam("convert", *arguments, "-o", tmp_path / "out")
        return status, len(stored(tmp_path / "out", "pose")), errors

    return convert


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_another_bag_at_a_reused_path_is_a_new_recording(flags, convert, tmp_path):
    convert(write_mcap(tmp_path / "card.mcap", poses(5)))
    assert convert(write_mcap(tmp_path / "card.mcap", poses(3, frame="x")), *flags)[:2] == (0, 8)


def test_bags_that_share_only_an_empty_split_are_two_recordings(convert, tmp_path):
    for number, name in enumerate("ab"):
        write_mcap(tmp_path / name / "run_0.mcap", poses(5, start=T0 + number * SECOND))
        write_mcap(tmp_path / name / "run_1.mcap", [])
        assert convert(tmp_path / name)[:2] == (0, 5 * (number + 1))


@pytest.mark.parametrize(
    ("count", "write", "change"),
    [
        (300, lambda path, m: write_mcap(path, m, compression=CompressionType.LZ4), "its bytes"),
        (300, db3, "its bytes"),
        (400, write_mcap, "it ends at 2026-05-28T20:26:43.990Z where"),
    ],
)
def test_a_copy_of_a_converted_bag_is_refused_by_name(count, write, change, convert, tmp_path):
    convert(write_mcap(tmp_path / "first.mcap", poses(300)))
    copy = write(tmp_path / "moved" / "copy.bag", poses(count))
    status, rows, errors = convert(copy)
    assert (status, rows) == (2, 300)
    assert f"converted from {tmp_path}/first.mcap, but {change}" in errors
    assert "delete those 300 rows (1 files of parquet/pose)" in errors
    assert convert(copy, "--overwrite")[:2] == (0, count)


def test_a_half_written_bag_that_is_finished_and_moved_is_not_doubled(convert, tmp_path):
    whole = write_mcap(tmp_path / "done.mcap", poses(50), chunk_size=500)
    half = tmp_path / "growing.mcap"
    half.write_bytes(whole.read_bytes()[:2500])
    status, rows, _ = convert(half)
    assert (status, 0 < rows < 50) == (3, True)
    assert convert(whole)[:2] == (2, rows)
    assert convert(whole, "--overwrite")[:2] == (0, 50)


def test_copies_in_one_command_are_read_once(convert, tmp_path):
    first = write_mcap(tmp_path / "in/run/run_0.mcap", poses(20))
    second = write_mcap(tmp_path / "in/run/run_1.mcap", poses(20, start=T0 + SECOND))
    shutil.copy(second, f"{second}.bak")
    write_mcap(tmp_path / "in/a_partial.mcap", poses(7))
    shutil.copy(first, tmp_path / "in/z_split.mcap")
    for _ in range(2):
        status, rows, errors = convert(tmp_path / "in")
        assert (status, rows, errors.count("is read once")) == (0, 40, 3)
    assert len(thadam_ros.read_bag(tmp_path / "in")["/pose"]) == 40


def test_a_bag_that_overlaps_another_and_has_more_is_a_problem(convert, tmp_path):
    for name, numbers in (("a", (0, 1)), ("b", (1, 2))):
        for number in numbers:
            write_mcap(
                tmp_path / f"in/{name}/r_{number}.mcap", poses(5, start=T0 + number * SECOND)
            )
    status, rows, errors = convert(tmp_path / "in")
    assert (status, rows, "in/b is not converted, as it shares messages" in errors) == (3, 10, True)


@pytest.mark.parametrize("damage", ["all", "start", "middle"])
def test_overwrite_keeps_the_rows_of_a_bag_that_is_now_corrupt(damage, convert, tmp_path):
    options = {"chunk_size": 5000, "compression": CompressionType.NONE}
    bag = write_mcap(tmp_path / "a.mcap", poses(1000), **options)
    convert(bag)
    before = parquet_files(tmp_path / "out")
    if damage == "all":
        bag.write_bytes(b"nothing of use")
    else:
        flip(bag, bag.read_bytes().index(poses(1000)[5 if damage == "start" else 700].data))
    assert convert(bag, "--overwrite")[0] == 3
    assert parquet_files(tmp_path / "out") == before


@pytest.mark.parametrize(
    "limit", [{"pipeline": {"min_free_disk": "900TiB"}}, {"sinks": [sink(max_disk="1KiB")]}]
)
def test_overwrite_without_room_keeps_the_old_rows(limit, convert, tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", poses(5))
    convert(bag, "--config", save(tmp_path / "p.yaml", document(POSES)))
    tight = save(tmp_path / "p.yaml", document(POSES, **limit))
    assert convert(bag, "--config", tight, "--overwrite")[:2] == (1, 5)
    assert not any((tmp_path / "out/state/staging").iterdir())


def test_overwrite_leaves_the_tables_that_it_is_not_asked_for(convert, tmp_path):
    others = poses(2, topic="/other")
    convert(write_mcap(tmp_path / "a.mcap", [*others, *poses(2)]))
    grown = write_mcap(tmp_path / "a.mcap", [*others, *poses(4)])
    assert convert(grown, "--overwrite", "--topics", "/pose")[:2] == (0, 4)
    assert len(stored(tmp_path / "out", "other")) == 2


def test_files_that_overlap_in_time_are_never_splits_of_one_bag(convert, tmp_path):
    for number in (1, 2):
        write_mcap(tmp_path / f"in/robot_{number}.mcap", poses(300, frame=str(number)))
    assert convert(tmp_path / "in")[:2] == (0, 600)
    names = {name[:7] for name in column(stored(tmp_path / "out", "pose"), "_recording")}
    assert names == {"robot_1", "robot_2"}


def test_files_that_were_converted_together_stay_so_until_overwrite(convert, tmp_path):
    for number in (1, 2):
        write_mcap(tmp_path / f"in/robot_{number}.mcap", poses(300, frame=str(number)))
    listing = "rosbag2_bagfile_information: {relative_file_paths: [robot_1.mcap, robot_2.mcap]}"
    save(tmp_path / "in/metadata.yaml", listing)
    convert(tmp_path / "in")
    (tmp_path / "in/metadata.yaml").unlink()
    for flags, recordings in (((), 1), (("--overwrite",), 2)):
        assert convert(tmp_path / "in", *flags)[:2] == (0, 600)
        assert len(set(column(stored(tmp_path / "out", "pose"), "_recording"))) == recordings


def test_a_missing_split_is_named_without_metadata(convert, tmp_path):
    for number in (0, 2):
        write_mcap(tmp_path / f"in/run_{number}.mcap", poses(5, start=T0 + number * SECOND))
    status, rows, errors = convert(tmp_path / "in")
    assert (status, rows, "in/run_1.mcap: this split is missing" in errors) == (3, 10, True)


def test_links_are_followed_once_and_one_to_nothing_is_reported(convert, tmp_path):
    write_mcap(tmp_path / "disk/run/run_0.mcap", poses(5))
    (tmp_path / "in").mkdir()
    for name, target in (("a", "disk/run"), ("again", "disk"), ("loop", "in"), ("up", ".")):
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    assert convert(tmp_path / "in")[:2] == (0, 5)
    (tmp_path / "in/unplugged").symlink_to(tmp_path / "absent")
    status, rows, errors = convert(tmp_path / "in")
    assert (status, rows, "unplugged: it is a link to nothing" in errors) == (3, 5, True)


def test_a_folder_that_cannot_be_listed_is_reported(convert, tmp_path, monkeypatch):
    write_mcap(tmp_path / "in/a.mcap", poses(5))
    (tmp_path / "in/private").mkdir()
    scandir = os.scandir

    def as_another_user(path):  # Permissions do not stop root, who runs these tests in CI.
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    status, rows, errors = convert(tmp_path / "in")
    assert (status, rows, "private: it cannot be listed" in errors) == (3, 5, True)


def test_files_that_are_gone_are_counted_and_not_made_again_unasked(convert, tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", poses(5))
    convert(bag)
    shutil.rmtree(tmp_path / "out/parquet")
    status, rows, errors = convert(bag)
    assert (status, rows, "there already" in errors) == (0, 0, False)
    assert "1 of these files have been moved or deleted; --overwrite makes them again" in errors
    assert convert(bag, "--overwrite")[:2] == (0, 5)


def test_a_users_file_in_staging_is_left_alone(convert, tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", poses(5))
    convert(bag)
    notes = save(tmp_path / "out/state/staging/notes.txt", "mine")
    assert convert(bag, "--overwrite")[:2] == (0, 5)
    assert notes.read_text() == "mine"


def test_drop_oldest_keeps_a_table_that_was_written_once(convert, tmp_path):
    datasets = [
        POSES | {"id": name, "match": {"source": "in", "topic": f"/{name}"}}
        for name in ("pose", "once")
    ]
    limit = sink(max_disk="40KiB", on_full="drop_oldest")
    config = save(tmp_path / "p.yaml", document(datasets, sinks=[limit]))
    convert(write_mcap(tmp_path / "once.mcap", poses(1, topic="/once")), "--config", config)
    mine = save(next(tmp_path.glob("out/parquet/once/*")) / "_mine.parquet", "mine")
    for number in range(12):
        bag = write_mcap(tmp_path / f"{number}.mcap", poses(10, start=T0 + number * SECOND))
        status, rows, _ = convert(bag, "--config", config)
    assert (status, 10 <= rows < 120) == (0, True)
    assert len(list(mine.parent.iterdir())) == 2
    assert sum(map(len, parquet_files(tmp_path / "out").values())) <= 40 * 1024


def test_a_bag_that_begins_alike_and_then_differs_is_no_mere_copy(convert, tmp_path):
    for name in "ab":
        later = poses(50, start=T0 + 3 * SECOND, frame=name)
        write_mcap(tmp_path / f"in/{name}.mcap", [*poses(300), *later])
    status, rows, errors = convert(tmp_path / "in")
    assert (status, rows, "same recording" in errors) == (0, 700, False)


def test_a_trimmed_copy_and_a_replacement_by_less_are_remarked_on(convert, tmp_path):
    convert(write_mcap(tmp_path / "a.mcap", poses(600)))
    assert (
        "if it is a partial copy"
        in convert(write_mcap(tmp_path / "tail.mcap", poses(600)[300:]))[2]
    )
    shorter = write_mcap(tmp_path / "a.mcap", poses(200))
    assert "600 messages were replaced by those of only 200" in convert(shorter, "--overwrite")[2]


def simulated(x_after_ten_seconds, seconds=15, jitter=0):
    later = [pose(i * SECOND // 50 + jitter, x_after_ten_seconds) for i in range(500, 50 * seconds)]
    return [*poses(500, SECOND // 50, start=1), *later]


@pytest.mark.parametrize("first_is_gone", [False, True])
@pytest.mark.parametrize(
    "second", [simulated(2), simulated(2, 20), simulated(1, 20, jitter=7)], ids=len
)
def test_runs_of_a_simulator_that_part_later_are_two(second, first_is_gone, convert, tmp_path):
    convert(first := write_mcap(tmp_path / "a.mcap", simulated(1)))
    if first_is_gone:
        first.unlink()
    assert convert(write_mcap(tmp_path / "b.mcap", second))[:2] == (0, 750 + len(second))


def test_runs_of_a_simulator_that_differ_only_on_the_way_are_two(convert, tmp_path):
    def run(name, speed):
        moves = [pose(i * SECOND // 50, speed * (500 < i < 1000), stamp=0) for i in range(1, 1501)]
        return write_mcap(tmp_path / name, moves)

    assert convert(run("a.mcap", 1.0), run("b.mcap", 2.0))[:2] == (0, 3000)
