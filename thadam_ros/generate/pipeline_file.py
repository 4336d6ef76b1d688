"""Writing proposed datasets into a pipeline file, new or already edited.

Comments at the end of the file record what was generated for each topic. While a topic's type
stays the same it is not touched again, so a dataset or a field that was deleted stays deleted.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from thadam_ros.config.document import read_options
from thadam_ros.datasets.options import MAX_FIELDS, DatasetOptions
from thadam_ros.generate.proposals import INDEX_FIELD, Proposal, ProposedField, UniqueNames
from thadam_ros.generate.yaml_edit import YamlEditor, flow
from thadam_ros.messages.view import Pointer, split_dots
from thadam_ros.model.errors import UsageError
from thadam_ros.model.topics import matches

log = logging.getLogger(__name__)

GENERATED_FILE = "pipeline.yaml"
_FIRST_ID = 1000
_MAX_ID_LENGTH = 100
_RECORD_HEADING = "# What was generated for each topic. Delete a line to have it generated again.\n"
_RECORD = re.compile(
    r'^# generated: ([0-9a-f]{8}) ([0-9]{1,7}) ("(?:[^"\\\n]|\\.)*")\n?', re.MULTILINE
)


class _Record(NamedTuple):
    """What was last generated for a topic."""

    fingerprint: str
    next_id: int
    """The id for its next new field."""


class _NewDataset(NamedTuple):
    """A dataset to add, as data and as the text of a block entry."""

    data: dict[str, Any]
    block: str


def sources_block(source: dict[str, Any]) -> str:
    """The text of a `sources` section that holds this one source."""
    lines = ["sources:", f"  - id: {source['id']}", f"    kind: {source['kind']}"]
    if config := source.get("config"):
        lines.append("    config:")
        for key, value in config.items():
            if key == "paths" and len(value) > 1:
                lines.append("      paths:")
                lines += [f"        - {flow(path)}" for path in value]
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
    records = _read_records(text)
    editor = YamlEditor(_without_records(text))
    ids = UniqueNames([*reserved, *(dataset.id for dataset in options.datasets)])
    new_datasets = []
    steps = []
    used = []
    for proposal in proposals:
        record = records.get(proposal.key)
        next_id = record.next_id if record else _FIRST_ID
        index = _index_of_dataset(options.datasets, proposal) if record else None
        if index is not None:
            _warn_of_another_clock(options.datasets[index], proposal, name)
        if record and record.fingerprint == proposal.fingerprint:
            continue
        if index is not None:
            dataset = options.datasets[index]
            next_id = max([next_id, *(field.id + 1 for field in dataset.fields)])
            added = _missing_fields(dataset, proposal, next_id)
            _warn_of_narrow_fields(dataset, proposal, name)
            editor.append(("datasets", index, "fields"), added, _entries(added))
            next_id += len(added)
            if added:
                used.append(proposal)
        elif record is None and not any(_takes(dataset, proposal) for dataset in options.datasets):
            new = _new_dataset(proposal, ids, source)
            new_datasets.append(new)
            next_id += len(proposal.fields)
            if proposal.check:
                # The placeholder puts `kind` first in the line.
                steps.append({"kind": None, "dataset": new.data["id"]} | proposal.check)
            used.append(proposal)
        records[proposal.key] = _Record(proposal.fingerprint, next_id)
    blocks = [new.block for new in new_datasets]
    editor.append(("datasets",), [new.data for new in new_datasets], blocks)
    editor.append(("transforms",), steps, _entries(steps))
    return editor.text() + _records_text(records), used


def _read_records(text: str) -> dict[str, _Record]:
    return {
        json.loads(quoted_key): _Record(fingerprint, int(next_id))
        for fingerprint, next_id, quoted_key in _RECORD.findall(text)
    }


def _without_records(text: str) -> str:
    return _RECORD.sub("", text).replace(_RECORD_HEADING, "").rstrip() + "\n"


def _records_text(records: dict[str, _Record]) -> str:
    if not records:
        return ""
    lines = [
        f"# generated: {record.fingerprint} {record.next_id} {json.dumps(key)}\n"
        for key, record in records.items()
    ]
    return "\n" + _RECORD_HEADING + "".join(lines)


def _entries(items: Sequence[dict[str, Any]]) -> list[str]:
    """Each item as a one-line entry of a block list."""
    return [f"- {flow(item)}" for item in items]


def _index_of_dataset(datasets: Sequence[DatasetOptions], proposal: Proposal) -> int | None:
    """Where the first dataset is that takes the proposal's topic by name, not by a wildcard."""
    for index, dataset in enumerate(datasets):
        if dataset.match.topic == proposal.topic and _takes(dataset, proposal):
            return index
    return None


def _new_dataset(proposal: Proposal, ids: UniqueNames, source: str) -> _NewDataset:
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", proposal.topic).lstrip("_-")[:_MAX_ID_LENGTH]
    data: dict[str, Any] = {
        "id": ids.claim(stem or "topic", proposal.topic),
        "match": {"source": source, "topic": proposal.topic},
        "decode": proposal.decode,
    }
    if proposal.explode:
        data["explode"] = {"path": proposal.explode, "index_field": INDEX_FIELD}
    data["time"] = proposal.time
    names = UniqueNames([INDEX_FIELD] if proposal.explode else [])
    fields = _numbered_fields(proposal.fields, _FIRST_ID, names)
    notes = [", ".join(proposal.types), *proposal.notes]
    return _NewDataset(data | {"fields": fields}, _block(notes, data, fields))


def _block(notes: list[str], settings: dict[str, Any], fields: list[dict[str, Any]]) -> str:
    """A dataset as a block entry, under a blank line and its notes as comments."""
    comments = [f"# {ascii(note)[1:-1]}" for note in notes if note]
    head, *rest = (f"{key}: {flow(value)}" for key, value in settings.items())
    lines = ["", *comments, f"- {head}"]
    lines += [f"  {line}" for line in rest]
    if fields:
        lines.append("  fields:")
        lines += [f"    {entry}" for entry in _entries(fields)]
    else:
        lines.append("  fields: []")
    return "\n".join(lines)


def _numbered_fields(
    fields: Sequence[ProposedField], first_id: int, names: UniqueNames
) -> list[dict[str, Any]]:
    return [_field(field, field_id, names) for field_id, field in enumerate(fields, first_id)]


def _field(field: ProposedField, field_id: int, names: UniqueNames) -> dict[str, Any]:
    name = names.claim(field.name, field.pointer + (field.by_name or ""))
    data: dict[str, Any] = {"id": field_id, "name": name, "type": str(field.type)}
    if field.pointer != f"/{name}":
        data["from"] = field.pointer
    if field.by_name is not None:
        data["by_name"] = field.by_name
    return data


def _takes(dataset: DatasetOptions, proposal: Proposal) -> bool:
    """Whether a dataset already reads the messages that `proposal` is for."""
    reads_text = dataset.decode == "json" and "std_msgs/msg/String" in proposal.types
    decodes = dataset.decode == proposal.decode or reads_text
    return decodes and matches(dataset.match.topic, proposal.topic)


def _warn_of_another_clock(dataset: DatasetOptions, proposal: Proposal, file: str) -> None:
    declared = dataset.time.domain
    found = proposal.time["domain"]
    both_use_stamps = dataset.time.field and "field" in proposal.time
    if both_use_stamps and declared in ("utc", "sim") and declared != found:
        log.warning(
            "%s: these stamps look %s, but %s declares %s; make it unknown, or keep them apart",
            proposal.topic,
            found,
            file,
            declared,
        )


def _origin(pointer: Pointer, by_name: str | None) -> object:
    """A key that is equal for fields that read the same value, however they spell it."""
    return split_dots(pointer.tokens), pointer.from_message, by_name


def _proposed_origin(field: ProposedField) -> object:
    return _origin(Pointer.parse(field.pointer), field.by_name)


def _warn_of_narrow_fields(dataset: DatasetOptions, proposal: Proposal, file: str) -> None:
    """Warn of fields that have outgrown their type. It may be the user's choice, so it stays."""
    found = {_proposed_origin(field): field.type for field in proposal.fields}
    for field in dataset.fields:
        kind = found.get(_origin(field.pointer, field.by_name))
        if kind and kind != field.type and field.type.widens_to(kind):
            log.warning(
                "%s: %s is now %s, but is stored as %s; widen it in %s, then use --overwrite",
                proposal.topic,
                field.name,
                kind,
                field.type,
                file,
            )


def _missing_fields(
    dataset: DatasetOptions, proposal: Proposal, next_id: int
) -> list[dict[str, Any]]:
    """The proposed fields that the dataset lacks, as many as it has room for."""
    exploded = str(dataset.explode.path) if dataset.explode else None
    if exploded != proposal.explode:
        return []
    known = {_origin(field.pointer, field.by_name) for field in dataset.fields}
    new = [field for field in proposal.fields if _proposed_origin(field) not in known]
    index = [dataset.explode.index_field or ""] if dataset.explode else []
    names = UniqueNames([*index, *dataset.identity, *(field.name for field in dataset.fields)])
    room = MAX_FIELDS - len(dataset.fields)
    return _numbered_fields(new[:room], next_id, names)
