"""No move that fails holds up other work, or goes unreported."""

import shutil

from support import SECOND, T0
from support.capture import capturing, health_of, live, put
from support.disks import immutable, overlay
from support.incidents import incidents
from support.pipelines import assert_files_listed, column, sink, stored
from thadam_ros.store.exchange import DayDraft
from thadam_ros.store.status import OK, WARN

MANUAL = {"id": "manual", "before": "0s", "after": "0s", "cooldown": "0s"}


def fill(root, values=range(4), **sections):
    with capturing(live(triggers=[MANUAL], **sections), root) as capture:
        for value in values:
            put(capture, [value])
            capture.fire("manual", T0 + value * SECOND, T0 + value * SECOND)
            capture.flush()
    return root


def test_days_in_an_images_layer_are_not_compacted_and_hold_nothing_up(tmp_path, thadam):
    with overlay(root := tmp_path / "data", fill(tmp_path / "image")):
        status, _, errors = thadam("compact", root)
        assert (status, "compact.refused" in errors) == (3, True)
        assert thadam("upload", root, f"file://{tmp_path}/copy")[0] == 0
        assert column(stored(tmp_path / "copy"), "v") == [0, 1, 2, 3]
        assert_files_listed(root)


def test_a_merge_that_was_committed_there_is_finished(tmp_path, thadam, monkeypatch):
    """Release 0.2 committed it without looking."""
    monkeypatch.setattr(DayDraft, "can_replace", lambda *_: True, raising=False)
    with overlay(root := tmp_path / "data", fill(tmp_path / "image")):
        assert thadam("compact", root)[0] == 0
        assert (len(list(root.glob("parquet/d/*/*"))), column(stored(root), "v")) == (
            1,
            [0, 1, 2, 3],
        )
        assert_files_listed(root)


def test_incidents_in_an_images_layer_are_deleted(tmp_path):
    with overlay(root := tmp_path / "data", fill(tmp_path / "image")):
        with capturing(live(triggers=[MANUAL], incidents={"max_disk": 1}), root) as capture:
            capture.step()
            assert health_of(capture)[0] == OK
        assert len(list(root.glob("incidents/*"))) == len(incidents(root)) == 1


def test_a_stuck_move_is_a_warning_and_all_else_goes_on(ext4, tmp_path, thadam, elapse):
    root = fill(ext4.path)
    url = f"file://{tmp_path}/copy"
    content = live(triggers=[MANUAL], incidents={"max_disk": 1}, sinks=[sink(keep_for="1d")])
    with immutable(root / "incidents"):
        with capturing(content, root) as capture:
            capture.step()
            level, message = health_of(capture)
            assert (level, "cannot be deleted" in message) == (WARN, True)
            elapse(2 * 86400 * SECOND)
            put(capture, [4])
            capture.flush()
            capture.step()
        assert column(stored(root), "v") == [4]
        for command in (("recover", root), ("upload", root, url), ("sql", root, "SELECT 1")):
            status, _, errors = thadam(*command)
            assert (status, "move.stuck" in errors) == (3, True)
        assert column(stored(tmp_path / "copy"), "v") == [4]
    shutil.rmtree(tmp_path / "copy")
    assert (thadam("recover", root)[0], len(incidents(root))) == (0, 1)


def test_the_warning_ends_once_the_move_can_be_made(ext4):
    with capturing(live(), root := fill(ext4.path)) as capture:
        with immutable(next(root.glob("parquet/d/*"))):
            put(capture, [4])
            assert "cannot be put in place" in capture.flush()[0]
            assert health_of(capture)[0] == WARN
        capture.step()
        assert (health_of(capture)[0], column(stored(root), "v")) == (OK, [0, 1, 2, 3, 4])


def test_removing_a_recording_whose_merge_is_stuck_takes_its_old_files(ext4, thadam):
    root = fill(ext4.path)
    with immutable(root / "parquet/d"):
        assert thadam("compact", root)[0] == 3
        assert thadam("remove", root, "test", "--yes")[0] == 0
    assert stored(root) == []
