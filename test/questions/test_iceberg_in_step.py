"""An Iceberg table stays true to its folders as they are reached, rewritten and joined."""

import pytest
from pyiceberg import catalog as catalogs

import thadam_ros
from support import SECOND, T0
from support.folders import write_readings


@pytest.fixture
def lake(tmp_path, monkeypatch):
    settings = {"uri": f"sqlite:///{tmp_path}/lake.db", "warehouse": f"file://{tmp_path}/lake"}
    catalog = catalogs.load_catalog("lake", **settings)
    monkeypatch.setattr(catalogs, "load_catalog", lambda name: catalog)
    return catalog


@pytest.fixture
def register(thadam, lake):
    return lambda folder: thadam("iceberg", folder, "--catalog", "lake", "--namespace", "robots")


def scan(lake, *condition):
    return lake.load_table("robots.power").scan(*condition).to_arrow().to_pylist()


def test_a_folder_is_registered_once_by_whatever_path(tmp_path, lake, register):
    thadam_ros.convert(
        write_readings(tmp_path / "a.mcap", [{"v": 1}], T0), tmp_path / "out", portable=True
    )
    (tmp_path / "link").symlink_to(tmp_path / "out")
    for path in ("out", "out/../out", "link"):
        assert register(tmp_path / path)[0] == 0
    assert len(scan(lake)) == 1


def test_files_that_overwrite_made_again_get_new_statistics(tmp_path, lake, register):
    bag = write_readings(tmp_path / "a.mcap", [{"v": v} for v in range(3000)], T0)
    for span in ({"end": T0 + 49}, {"start": T0 + 2950}):
        thadam_ros.convert(bag, tmp_path / "out", portable=True, overwrite=True, **span)
        assert register(tmp_path / "out")[0] == 0
    late = scan(lake, "_log_time > '2026-05-28T20:26:40.000001+00:00'")
    assert [row["v"] for row in late] == list(range(2950, 3000))


@pytest.mark.parametrize(
    ("second", "status"), [({"temperature": 20, "voltage": 47}, 3), ({"voltage": 47}, 0)]
)
def test_a_second_folder_joins_only_if_its_ids_agree(second, status, tmp_path, lake, register):
    statuses = []
    for number, row in enumerate([{"voltage": 48, "current": 2}, second]):
        bag = write_readings(tmp_path / f"{number}.mcap", [row], T0 + number * SECOND)
        thadam_ros.convert(bag, tmp_path / f"out{number}", portable=True)
        statuses.append(register(tmp_path / f"out{number}")[0])
    assert statuses == [0, status]
    rows = {(row["voltage"], row["current"]) for row in scan(lake)}
    assert rows == ({(48, 2)} if status else {(48, 2), (47, None)})


def test_a_moved_folder_is_followed_and_a_copy_is_refused(tmp_path, lake, register):
    bag = write_readings(tmp_path / "a.mcap", [{"v": 1}], T0)
    for name in ("out", "copy"):
        thadam_ros.convert(bag, tmp_path / name, portable=True)
    register(tmp_path / "out")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert [register(path)[0] for path in (moved, tmp_path / "copy")] == [0, 3]
    assert len(scan(lake)) == 1
