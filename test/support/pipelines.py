"""Running small pipelines, and reading what they wrote."""

import json
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from demo.messages import definition
from support import SECOND, T0
from support.bags import Message, json_message
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.datasets.dataset import DatasetContext
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import Channel, MessageBatch, RecordingId
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import ConfigError
from thadam_ros.store.catalog import Catalog
from thadam_ros.tables.processor import TableProcessor
from thadam_ros.tables.table_set import Router


def fields(start=1000, /, **types):
    """`x="f64"` or `x={"type": "f64", ...}`; a double underscore in a name is a dot."""
    return [
        {
            "id": id,
            "name": name.replace("__", "."),
            **(kind if isinstance(kind, dict) else {"type": kind}),
        }
        for id, (name, kind) in enumerate(types.items(), start)
    ]


def dataset(columns, topic="#", id="d", decode="json", **keys):
    return {
        "id": id,
        "match": {"source": "in", "topic": topic},
        "decode": decode,
        "fields": columns,
        **keys,
    }


def document(datasets, steps=(), kind="rosbag2", source=None, **sections):
    datasets = datasets if isinstance(datasets, list) else [datasets]
    return {
        "version": 1,
        "pipeline": {"node_id": "test", "min_free_disk": "1MiB", **sections.pop("pipeline", {})},
        "sources": [{"id": "in", "kind": kind, "config": source or {}}],
        "datasets": datasets,
        "transforms": [{"dataset": datasets[0]["id"], **step} for step in steps],
        **sections,
    }


def sink(id="parquet", **config):
    return {"id": id, "kind": "parquet", "config": config}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data):
        return True


def text_of(content):
    return (
        content if isinstance(content, str) else yaml.dump(content, Dumper=_Dumper, sort_keys=False)
    )


def save(path, content):
    path.write_text(text_of(content))
    return path


def parse(content, base=Path()):
    return Pipeline.parse(text_of(content), base / "p.yaml", for_capture=True)


def mistakes(content, base=Path()):
    with pytest.raises(ConfigError) as raised:
        parse(content, base)
    return str(raised.value)


def plain(table):
    """Rows as dicts, with times as nanoseconds."""

    def integers(kind):
        if pa.types.is_list(kind):
            return pa.list_(integers(kind.value_type))
        return pa.int64() if pa.types.is_timestamp(kind) else kind

    return table.cast(pa.schema([(f.name, integers(f.type)) for f in table.schema])).to_pylist()


def stored(data_dir, name="d", sink="parquet"):
    files = sorted((data_dir / sink / name).glob("*/*.parquet"))
    return [row for path in files for row in plain(pq.ParquetFile(path).read())]


def column(rows, name):
    return [row[name] for row in rows]


def same(a, b, tolerance=0.0):
    """Equality in which NaN equals NaN."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key], tolerance) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(same(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if isinstance(a, float) and isinstance(b, (int, float)):
        return (a != a and b != b) or math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance)
    return a == b


def batch_of(messages, first=0):
    kinds = list(dict.fromkeys(m[:2] for m in messages))
    channels = [
        Channel(topic, kind, "json")
        if kind == "json"
        else Channel(topic, kind, "cdr", "ros2msg", definition(kind).encode())
        for topic, kind in kinds
    ]
    picks, places = [kinds.index(m[:2]) for m in messages], np.arange(first, first + len(messages))
    return MessageBatch.of(
        channels, picks, [m.data for m in messages], [m.time for m in messages], places
    )


class Outcome:
    """The first table of a pipeline, run in memory. Its state is saved and loaded at `restarts`.

    A message that is not a `Message` is a JSON value, logged one second after the last.
    """

    def __init__(self, content, messages, cuts=(), restarts=(), base=Path()):
        self.table = table = parse(content, base).tables[0]
        self.warnings, self.tally, produced = [], TableCounts(), []
        context = DatasetContext(
            RecordingId("r", bytes(16)), "test", Definitions(), self.warnings.append
        )
        stages, router = (
            TableProcessor(table, context, self.tally, {}),
            Router([table], lambda *_: True),
        )
        messages = [
            m if isinstance(m, Message) else json_message("/t", T0 + i * SECOND, m)
            for i, m in enumerate(messages)
        ]
        bounds = sorted({0, *cuts, *restarts, len(messages)})
        for start, end in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
            if start in restarts:
                self.tally = TableCounts.from_plain(json.loads(json.dumps(self.tally.plain())))
                stages = TableProcessor(table, context, self.tally, stages.save())
            for batch in router.split(batch_of(messages[start:end], start)).values():
                produced += stages.process(batch)
        produced += stages.finish()
        self.arrow = table.layout.for_reading([rows for part in produced for rows in part.rows])
        self.arrow.validate(full=True)
        self.rows = plain(self.arrow)
        rejects = [r for part in produced for r in part.rejects]
        self.rejects = dict(sorted((int(p), r.code) for r in rejects for p in r.position))
        assert_adds_up(self.tally.plain())

    def __getitem__(self, name):
        return column(self.rows, name)


def assert_adds_up(c):
    assert c["matched"] == c["accepted"] + c["duplicate"] + c["rejected"] + c["skipped"]
    assert c["rows"] + c["window_rows"] == sum(
        c[k] for k in ("written", "filtered", "rows_rejected", "aggregated", "late")
    )


def assert_files_listed(root):
    """The catalog lists just the files that are there, as pyarrow itself measures them."""
    with Catalog(root, writable=False) as catalog:
        assert catalog.lists_all_files()
        listed = {file.path: file for key in catalog.checkpoints() for file in catalog.files(key)}
    on_disk = {str(path.relative_to(root)): path for path in root.glob("**/ingest_date=*/*")}
    assert listed.keys() == on_disk.keys()
    for name, path in on_disk.items():
        table = pq.ParquetFile(path).read()
        scale = 1000 if table.schema.field("_log_time").type.unit == "us" else 1
        times = column(plain(table), "_log_time")
        positions = table["_position"].to_pylist()
        file = listed[name]
        assert (file.rows, file.size) == (len(table), path.stat().st_size)
        assert (file.start // scale, file.end // scale) == (min(times), max(times))
        assert (file.first_position, file.last_position) == (min(positions), max(positions))
        assert table["_recording"][0].as_py().endswith(file.key.epoch[:8])
