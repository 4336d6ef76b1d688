"""The tables that every source has in SQL, beside its datasets."""

from __future__ import annotations

import os

import pyarrow as pa

from thadam_ros.analysis.source import Source
from thadam_ros.analysis.tagged import intersection, tags_table
from thadam_ros.model.columns import TIMESTAMP
from thadam_ros.store.incidents import read_incidents

_RECORDINGS = pa.schema(
    [
        ("_recording", pa.string()),
        ("path", pa.string()),
        ("node_id", pa.string()),
        ("start", TIMESTAMP),
        ("end", TIMESTAMP),
        ("messages", pa.int64()),
    ]
)
_INCIDENTS = pa.schema(
    [
        ("trigger", pa.string()),
        ("fired", TIMESTAMP),
        ("start", TIMESTAMP),
        ("end", TIMESTAMP),
        ("path", pa.string()),
        ("complete", pa.bool_()),
        ("_recording", pa.string()),
    ]
)


def built_in_tables(source: Source) -> dict[str, pa.Table]:
    """Each by its name, with the rows of the selected recordings."""
    recordings = [
        vars(info) | {"_recording": info.name, "path": _text(info.path)}
        for info in source.recordings
    ]
    return {
        "recordings": pa.Table.from_pylist(recordings, _RECORDINGS),
        "tags": _tags(source),
        "incidents": _incidents(source),
    }


def _text(path: object) -> str | None:
    return None if path is None else os.fsencode(str(path)).decode(errors="replace")


def _tags(source: Source) -> pa.Table:
    """All of a recording's, since a tag that was set before the selection holds within it."""
    tags = tags_table(source.roots)
    if not source.selection.limits_recordings:
        return tags
    selected = {name[-8:] for name in source.spans}
    return tags.filter(
        pa.array([name[-8:] in selected for name in tags["_recording"].to_pylist()], pa.bool_())
    )


def _incidents(source: Source) -> pa.Table:
    takes_all = not (source.selection.limits_recordings or source.selection.limits_time)
    rows = []
    for root in source.roots:
        for path, incident in read_incidents(root, source.problems.append).items():
            span = source.spans.get(incident.recording)
            if takes_all or (span and intersection(span.stretches, [(incident.fired,) * 2])):
                place = {"path": _text(path.absolute()), "_recording": incident.recording}
                rows.append(vars(incident) | place)
    return pa.Table.from_pylist(rows, _INCIDENTS)
