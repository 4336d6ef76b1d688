"""Writing proposed datasets into a pipeline file, new or already edited.

Comments at the end of the file record what was generated for each topic. While a topic's type
stays the same it is not touched again, so a dataset or a field that was deleted stays deleted.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from thadam_ros.config.document import read_options
from thadam_ros.datasets.options import MAX_FIELDS, DatasetOptions
from thadam_ros.generate.proposals import INDEX_FIELD, Names, Proposal, ProposedField
from thadam_ros.generate.yaml_edit import Editor, flow
from thadam_ros.messages.view import Pointer, split_dots
from thadam_ros.model.errors import UsageError
from thadam_ros.model.topics import matches

log = logging.getLogger(__name__)

GENERATED_FILE = "pipeline.yaml"
_FIRST_ID = 1000
_RECORD_HEADING = "# What was generated for each topic. Delete a line to have it generated again.\n"
_RECORD = re.compile(
    r'^# generated: ([0-9a-f]{8}) ([0-9]{1,7}) ("(?:[^"\\\n]|\\.)*")\n?', re.MULTILINE
)


def sources_block(source: dict[str, Any]) -> str:
    lines = ["sources:", f"  - id: {source['id']}", f"    kind: {source['kind']}"]
    if config := source.get("config"):
        lines.append("    config:")
    for key, value in config.items() if config else ():
        if key == "paths" and len(value) > 1:
            lines += ["      paths:", *(f"        - {flow(path)}" for path in value)]
        else:
            lines.append(f"      {key}: {flow(value)}")
    return "\n".join(lines) + "\n"


def new_file(general: dict[str, Any], source: dict[str, Any]) -> str:
    """A pipeline with no datasets yet."""
    return (
        "# Written by thadam_ros, and yours to edit: delete what you do not need, rename fields,\n"
        "# add transforms. Keep each field's id. `thadam validate` checks the result.\n"
        f"version: 1\npipeline: {flow(general)}\n\n{sources_block(source)}\ndatasets: []\n"
    )


def add_datasets(
    text: str, name: str, proposals: Sequence[Proposal], reserved: Sequence[str] = ()
) -> tuple[str, list[Proposal]]:
    """`text` with what is new in `proposals`, and the proposals that added to it.

    `name` is the file's, for errors. No new dataset takes an id in `reserved`.
    """
    options = read_options(text, name)
    source = next((source.id for source in options.sources if source.kind != "mqtt"), None)
    if source is None:
        raise UsageError(f"{name} has no ROS source to add datasets to; add one")
    records = {json.loads(topic): (mark, int(id)) for mark, id, topic in _RECORD.findall(text)}
    editor = Editor(_RECORD.sub("", text).replace(_RECORD_HEADING, "").rstrip() + "\n")
    ids = Names([*reserved, *(dataset.id for dataset in options.datasets)])
    datasets, checks, used = [], [], []
    for proposal in proposals:
        mark, next_id = records.get(proposal.key, (None, _FIRST_ID))
        own = [(i, d) for i, d in enumerate(options.datasets) if _takes(d, proposal)]
        exact = [(i, d) for i, d in own if d.match.topic == proposal.topic]
        if mark and exact:
            _warn_of_another_clock(exact[0][1], proposal, name)
        if mark == proposal.fingerprint:
            continue
        if mark is None and not own:
            datasets.append(_dataset(proposal, ids, source))
            next_id += len(proposal.fields)
            if proposal.check:
                checks.append({"kind": None, "dataset": datasets[-1][0]["id"]} | proposal.check)
            used.append(proposal)
        elif mark and exact:
            index, dataset = exact[0]
            next_id = max([next_id, *(field.id + 1 for field in dataset.fields)])
            added = _missing_fields(dataset, proposal, next_id)
            _warn_of_narrow_fields(dataset, proposal, name)
            editor.append(("datasets", index, "fields"), added, [f"- {flow(f)}" for f in added])
            next_id += len(added)
            used += [proposal] * bool(added)
        records[proposal.key] = proposal.fingerprint, next_id
    editor.append(("datasets",), [data for data, _ in datasets], [block for _, block in datasets])
    editor.append(("transforms",), checks, [f"- {flow(check)}" for check in checks])
    lines = [
        f"# generated: {mark} {id} {json.dumps(topic)}\n" for topic, (mark, id) in records.items()
    ]
    return editor.text() + ("\n" + _RECORD_HEADING + "".join(lines) if lines else ""), used


def _dataset(proposal: Proposal, ids: Names, source: str) -> tuple[dict[str, Any], str]:
    """A dataset as data, and as the text of a block entry."""
    base = re.sub(r"[^A-Za-z0-9_-]", "_", proposal.topic).lstrip("_-")[:100] or "topic"
    data: dict[str, Any] = {
        "id": ids.claim(base, proposal.topic),
        "match": {"source": source, "topic": proposal.topic},
        "decode": proposal.decode,
    }
    if proposal.explode:
        data["explode"] = {"path": proposal.explode, "index_field": INDEX_FIELD}
    data["time"] = proposal.time
    names = Names([INDEX_FIELD] if proposal.explode else [])
    fields = [_field(field, id, names) for id, field in enumerate(proposal.fields, _FIRST_ID)]
    comments = [
        f"# {ascii(note)[1:-1]}" for note in (", ".join(proposal.types), *proposal.notes) if note
    ]
    head, *rest = (f"{key}: {flow(value)}" for key, value in data.items())
    lines = ["", *comments, f"- {head}", *(f"  {line}" for line in rest)]
    lines += (
        ["  fields:", *(f"    - {flow(field)}" for field in fields)] if fields else ["  fields: []"]
    )
    return data | {"fields": fields}, "\n".join(lines)


def _field(field: ProposedField, id: int, names: Names) -> dict[str, Any]:
    name = names.claim(field.name, field.pointer + (field.by_name or ""))
    data: dict[str, Any] = {"id": id, "name": name, "type": str(field.type)}
    if field.pointer != f"/{name}":
        data["from"] = field.pointer
    return data if field.by_name is None else data | {"by_name": field.by_name}


def _takes(dataset: DatasetOptions, proposal: Proposal) -> bool:
    reads_text = dataset.decode == "json" and "std_msgs/msg/String" in proposal.types
    return (dataset.decode == proposal.decode or reads_text) and matches(
        dataset.match.topic, proposal.topic
    )


def _warn_of_another_clock(dataset: DatasetOptions, proposal: Proposal, file: str) -> None:
    declared, found = dataset.time.domain, proposal.time["domain"]
    if dataset.time.field and "field" in proposal.time and declared in {"utc", "sim"} - {found}:
        log.warning(
            "%s: these stamps look %s, but %s declares %s; make it unknown, or keep them apart",
            *(proposal.topic, found, file, declared),
        )


def _place(pointer: Pointer, by_name: str | None) -> object:
    return split_dots(pointer.tokens), pointer.from_message, by_name


def _warn_of_narrow_fields(dataset: DatasetOptions, proposal: Proposal, file: str) -> None:
    """A declared type may be the user's own choice, so it is theirs to change."""
    found = {_place(Pointer.parse(f.pointer), f.by_name): f.type for f in proposal.fields}
    for field in dataset.fields:
        kind = found.get(_place(field.pointer, field.by_name))
        if kind and kind != field.type and field.type.widens_to(kind):
            log.warning(
                "%s: %s is now %s, but is stored as %s; widen it in %s, then use --overwrite",
                *(proposal.topic, field.name, kind, field.type, file),
            )


def _missing_fields(
    dataset: DatasetOptions, proposal: Proposal, next_id: int
) -> list[dict[str, Any]]:
    if (dataset.explode and str(dataset.explode.path)) != proposal.explode:
        return []
    known = {_place(field.pointer, field.by_name) for field in dataset.fields}
    new = [f for f in proposal.fields if _place(Pointer.parse(f.pointer), f.by_name) not in known]
    index = [dataset.explode.index_field or ""] if dataset.explode else []
    names = Names([*index, *dataset.identity, *(field.name for field in dataset.fields)])
    room = MAX_FIELDS - len(dataset.fields)
    return [_field(field, id, names) for id, field in enumerate(new[:room], next_id)]
