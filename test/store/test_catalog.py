"""What the catalog knows of recordings, files and runs of the node."""

import time

import thadam_ros
from support import SECOND, T0
from support.bags import poses, write_mcap
from support.capture import capturing, live, put
from support.pipelines import assert_files_listed, sink
from thadam_ros.model.batch import RECORD_BITS
from thadam_ros.store.catalog import Catalog


def test_a_recording_has_its_span_and_checkpoints_only_for_the_tables_that_it_feeds(tmp_path):
    for number, name in enumerate("ab"):
        messages = poses(3, SECOND, T0 + 10 * number * SECOND, topic=f"/{name}")
        write_mcap(tmp_path / "bags" / f"{name}.mcap", messages)
    thadam_ros.convert(tmp_path / "bags", tmp_path / "generated")
    config = tmp_path / "generated/pipeline.yaml"
    thadam_ros.convert(tmp_path / "bags", tmp_path / "configured", config=config)

    for root in (tmp_path / "generated", tmp_path / "configured"):
        with Catalog(root, writable=False) as catalog:
            recordings = catalog.recordings()
            fed = {(recordings[key.epoch].title, key.dataset) for key in catalog.checkpoints()}
        assert fed == {("a", "a"), ("b", "b")}
        assert {(r.path, len(r.splits), r.topics, r.start, r.end) for r in recordings.values()} == {
            (tmp_path / "bags/a.mcap", 1, frozenset({"/a"}), T0, T0 + 2 * SECOND),
            (tmp_path / "bags/b.mcap", 1, frozenset({"/b"}), T0 + 10 * SECOND, T0 + 12 * SECOND),
        }
        assert_files_listed(root)


def test_each_run_of_the_node_is_recorded_with_how_it_ended(tmp_path):
    began = time.time_ns()
    with capturing(live(), tmp_path) as capture:
        put(capture, [0])
    with capturing(live(), tmp_path, crash=True) as capture:
        put(capture, [1])
    with capturing(live(sinks=[sink(max_disk=1)]), tmp_path) as capture:
        put(capture, [2])
    with capturing(live(), tmp_path) as capture:
        runs = capture.folder.catalog.node_runs(capture.builder.live.recording.epoch)
    assert [run.state.value for run in runs] == ["stopped", "crashed", "failed", "running"]
    assert [run.first_position >> RECORD_BITS for run in runs] == [0, 1, 2, 3]
    times = [began, *(moment for run in runs for moment in (run.start, run.end)), time.time_ns()]
    assert times == sorted(times)
    with Catalog(tmp_path, writable=False) as catalog:
        (recording,) = catalog.recordings().values()
    assert (recording.path, recording.start, recording.end) == (None, T0, T0 + 2 * SECOND)


def test_files_that_make_room_leave_the_list(tmp_path):
    with capturing(
        live(sinks=[sink(max_disk="20KiB", on_full="drop_oldest")]), tmp_path
    ) as capture:
        for value in range(10):
            put(capture, [value])
            capture.flush()
    assert len(list(tmp_path.glob("parquet/d/*/*"))) < 10
    assert_files_listed(tmp_path)
