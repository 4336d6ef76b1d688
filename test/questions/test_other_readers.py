"""Our default files in older and other readers, and our questions in an older DuckDB."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import thadam_ros
from support import ROOT, SECOND, T0, require
from support.bags import pose, poses, write_mcap
from thadam_ros.model.errors import ThadamError

OLD_LIBRARIES = ROOT / ".venv/old"
"""`make test` installs Polars 0.20 and DuckDB 1 there."""
READ = """
import json, sys
def read(path, names):
    if sys.argv[1] == "fastparquet":
        import fastparquet
        frame = fastparquet.ParquetFile(path).to_pandas(names)
        pairs = {n: zip(frame[n].values.astype("int64").tolist(), frame[n].isna()) for n in names}
        return {name: [None if gap else v for v, gap in own] for name, own in pairs.items()}
    import polars
    return polars.read_parquet(path, columns=names).select(names).cast(polars.Int64).to_dict(as_series=False)
print(json.dumps([read(path, names) for path, names in json.load(sys.stdin)]))
"""
READERS = pytest.mark.parametrize("reader", ["fastparquet", "old polars", "polars"])


def run(*arguments, old, stdin=""):
    environment = dict(os.environ)
    if old:
        require(OLD_LIBRARIES.is_dir(), "the older libraries are not installed")
        environment["PYTHONPATH"] = f"{OLD_LIBRARIES}:{environment['PYTHONPATH']}"
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=environment, text=True, input=stdin)


def assert_read_alike(root, reader):
    wanted = {}
    for path in root.glob("**/ingest_date=*/*.parquet"):
        table = pq.ParquetFile(path).read()
        names = [own.name for own in table.schema if pa.types.is_timestamp(own.type)]
        wanted[str(path)] = {
            n: table[n].cast(pa.int64()).to_pylist() for n in (*names, "_position")
        }
    asked = json.dumps([(path, list(columns)) for path, columns in wanted.items()])
    found = json.loads(run("-c", READ, reader, old=reader == "old polars", stdin=asked))
    assert wanted
    assert [path for path, own in zip(wanted, found, strict=True) if own != wanted[path]] == []


@READERS
def test_times_and_positions_are_read_as_pyarrow_reads_them(reader, tmp_path):
    uneven = [pose(T0 + i**3 * 1009 + (i > 500) * 90 * SECOND) for i in range(900)]
    thadam_ros.convert(write_mcap(tmp_path / "a.mcap", uneven), tmp_path / "out")
    assert_read_alike(tmp_path / "out", reader)
    times = pq.read_metadata(next(tmp_path.glob("out/**/*.parquet"))).row_group(0).column(0)
    assert (times.is_stats_set, "DELTA" in str(times.encodings)) == (True, False)


@pytest.fixture(scope="module")
def real_bags(shared, tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    for name in json.loads((shared / "bags/manifest.json").read_text()):
        with suppress(ThadamError):  # A few have no topic that can be decoded.
            thadam_ros.convert(shared / "bags" / name, root / name)
    return root


@READERS
def test_so_are_those_of_real_bags(reader, real_bags):
    assert_read_alike(real_bags, reader)


@pytest.mark.parametrize("old", [True, False])
def test_a_selection_has_the_row_at_its_boundary(old, tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", poses(11, SECOND, T0 + 123_456_789))
    ask = ("-m", "thadam_ros", "sql", bag, "SELECT count(*) FROM pose")
    options = (("--start", "4s"), ("--last", "3s"))
    assert [run(*ask, *option, old=old).split()[-1] for option in options] == ["7", "4"]
