"""Writing proposed datasets into a pipeline file, new or already edited.

Comments at the end of the file record what was generated for each topic. A type that has been
seen before changes nothing, so a dataset or a field that was deleted stays deleted.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from thadam_ros.config.document import read_options
from thadam_ros.datasets.options import MAX_FIELDS, DatasetOptions
from thadam_ros.generate.datasets import (
    DatasetIds,
    FieldIds,
    dataset_data,
    field_data,
    match_data,
    step_data,
)
from thadam_ros.generate.proposals import (
    History,
    KnownTable,
    Proposal,
    UniqueNames,
    table_in_file,
    tables_in_history,
)
from thadam_ros.generate.yaml_edit import YamlEditor, flow
from thadam_ros.messages.codecs import TYPED
from thadam_ros.model.columns import FIRST_FIELD_ID
from thadam_ros.model.errors import UsageError

log = logging.getLogger(__name__)

GENERATED_FILE = "pipeline.yaml"
_RECORD_HEADING = "# What was generated for each topic. Delete a line to have it generated again.\n"
_RECORD = re.compile(
    r'^# generated: ([0-9a-f]{8}) ([0-9]{1,7}) ("(?:[^"\\\n]|\\.)*")\n?', re.MULTILINE
)


class _Record(NamedTuple):
    """What has been generated for a topic."""

    fingerprints: tuple[str, ...]
    next_id: int
    """The id for its next new field."""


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


def known_tables(text: str, name: str, history: History) -> list[KnownTable]:
    """The datasets that were generated into a file, and then those that only a folder has had."""
    records = _read_records(text)
    seen: dict[str, list[str]] = {}
    for key, record in records.items():
        seen.setdefault(key.partition(" as ")[0], []).extend(record.fingerprints)
    tables = []
    for dataset in read_options(text, name).datasets:
        match = dataset.match
        key = f"{match.topic} as {match.types[0]}" if match.types else match.topic
        if match.topic in seen:
            tables.append(
                table_in_file(dataset, records[key].fingerprints if key in records else ())
            )
    in_file = {table.id for table in tables}
    return tables + [table for table in tables_in_history(history) if table.id not in in_file]


def add_datasets(
    text: str,
    name: str,
    proposals: Sequence[Proposal],
    history: History,
    reserved: Sequence[str] = (),
) -> tuple[str, list[Proposal]]:
    """`text` with what is new in `proposals`, and the proposals that added to it.

    `name` is the file's, for errors. No new dataset takes an id in `reserved`, and ids that are in
    the folder's `history` keep their meaning.
    """
    options = read_options(text, name)
    source = next((source.id for source in options.sources if source.kind != "mqtt"), None)
    if source is None:
        raise UsageError(f"{name} has no ROS source to add datasets to; add one")
    records = _read_records(text)
    editor = YamlEditor(_without_records(text))
    past = {table.id: table for table in tables_in_history(history)}
    ids = DatasetIds([*reserved, *(dataset.id for dataset in options.datasets)], past)
    ros_topics = {dataset.match.topic for dataset in options.datasets if dataset.decode == TYPED}
    ros_topics |= {proposal.topic for proposal in proposals if proposal.decode == TYPED}
    new_datasets = []
    blocks = []
    steps = []
    used = []
    for proposal in proposals:
        record = records.get(proposal.key)
        next_id = record.next_id if record else FIRST_FIELD_ID
        index = _index_of_dataset(options.datasets, proposal) if record else None
        if record and index is not None:
            dataset = options.datasets[index]
            _warn_of_another_clock(dataset, proposal, name)
            if proposal.is_settled:
                continue
            fields = FieldIds(past.get(dataset.id), next_id, dataset.fields)
            is_new = proposal.fingerprint not in record.fingerprints
            if _extend(editor, index, dataset, proposal, fields if is_new else None, name):
                used.append(proposal)
            next_id = fields.next_id
        elif record is None and not any(_takes(dataset, proposal) for dataset in options.datasets):
            id = ids.claim(proposal)
            fields = FieldIds(past.get(id), next_id, ())
            match = match_data(proposal, source, ros_topics)
            new_datasets.append(dataset_data(proposal, id, match, fields))
            blocks.append(_block(proposal, new_datasets[-1]))
            next_id = fields.next_id
            steps += step_data(proposal, id)
            used.append(proposal)
        seen = (*(record.fingerprints if record else ()), *proposal.parts, proposal.fingerprint)
        records[proposal.key] = _Record(tuple(dict.fromkeys(seen)), next_id)
    editor.append(("datasets",), new_datasets, blocks)
    editor.append(("transforms",), steps, _entries(steps))
    return editor.text() + _records_text(records), used


def _extend(
    editor: YamlEditor,
    index: int,
    dataset: DatasetOptions,
    proposal: Proposal,
    fields: FieldIds | None,
    file: str,
) -> bool:
    """Add to a dataset the types that it lacks and, given `fields`, the fields. True if any."""
    keys = [key for key in proposal.type_keys if key not in (dataset.match.types or ())]
    editor.append(("datasets", index, "match", "types"), keys, _entries(keys))
    added = []
    if fields:
        added = _missing_fields(dataset, proposal, fields)
        _warn_of_narrow_fields(dataset, proposal, file)
        editor.append(("datasets", index, "fields"), added, _entries(added))
    return bool(keys or added)


def _read_records(text: str) -> dict[str, _Record]:
    records: dict[str, _Record] = {}
    for fingerprint, next_id, quoted_key in _RECORD.findall(text):
        key = json.loads(quoted_key)
        earlier = records[key].fingerprints if key in records else ()
        records[key] = _Record((*earlier, fingerprint), int(next_id))
    return records


def _without_records(text: str) -> str:
    return _RECORD.sub("", text).replace(_RECORD_HEADING, "").rstrip() + "\n"


def _records_text(records: dict[str, _Record]) -> str:
    if not records:
        return ""
    lines = [
        f"# generated: {fingerprint} {record.next_id} {json.dumps(key)}\n"
        for key, record in records.items()
        for fingerprint in record.fingerprints
    ]
    return "\n" + _RECORD_HEADING + "".join(lines)


def _entries(items: Sequence[Any]) -> list[str]:
    """Each item as a one-line entry of a block list."""
    return [f"- {flow(item)}" for item in items]


def _index_of_dataset(datasets: Sequence[DatasetOptions], proposal: Proposal) -> int | None:
    """Where the first dataset is that takes the proposal's topic by name, not by a wildcard."""
    for index, dataset in enumerate(datasets):
        if dataset.match.topic == proposal.topic and _takes(dataset, proposal):
            return index
    return None


def _block(proposal: Proposal, dataset: dict[str, Any]) -> str:
    """A dataset as a block entry, under a blank line and its notes as comments."""
    notes = [", ".join(proposal.types), *proposal.notes]
    comments = [f"# {ascii(note)[1:-1]}" for note in notes if note]
    head, *rest = (f"{key}: {flow(value)}" for key, value in dataset.items() if key != "fields")
    lines = ["", *comments, f"- {head}"]
    lines += [f"  {line}" for line in rest]
    if fields := dataset["fields"]:
        lines.append("  fields:")
        lines += [f"    {entry}" for entry in _entries(fields)]
    else:
        lines.append("  fields: []")
    return "\n".join(lines)


def _takes(dataset: DatasetOptions, proposal: Proposal) -> bool:
    """Whether a dataset already reads the messages that `proposal` is for."""
    types = dataset.match.types or []
    if proposal.decode == TYPED and (types or proposal.type_keys):
        is_listed = not set(types).isdisjoint(proposal.type_keys)
        return is_listed and dataset.match.accepts(proposal.topic)
    reads_text = dataset.decode == "json" and "std_msgs/msg/String" in proposal.types
    decodes = dataset.decode == proposal.decode or reads_text
    return decodes and dataset.match.accepts(proposal.topic)


def _warn_of_another_clock(dataset: DatasetOptions, proposal: Proposal, file: str) -> None:
    declared = dataset.time.domain
    found = " and ".join(sorted(proposal.domains - {declared}))
    if found and dataset.time.field and declared in ("utc", "sim"):
        log.warning(
            "%s: these stamps look %s, but %s declares %s; make it auto, or keep them apart",
            proposal.topic,
            found,
            file,
            declared,
        )


def _warn_of_narrow_fields(dataset: DatasetOptions, proposal: Proposal, file: str) -> None:
    """Warn of fields that have outgrown their type. It may be the user's choice, so it stays."""
    found = {field.origin: field.type for field in proposal.fields}
    for field in dataset.fields:
        kind = found.get(field.origin)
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
    dataset: DatasetOptions, proposal: Proposal, ids: FieldIds
) -> list[dict[str, Any]]:
    """The proposed fields that the dataset lacks, as many as it has room for."""
    exploded = str(dataset.explode.path) if dataset.explode else None
    if exploded != proposal.explode:
        return []
    known = {field.origin for field in dataset.fields}
    new = [field for field in proposal.fields if field.origin not in known]
    index = [dataset.explode.index_field or ""] if dataset.explode else []
    names = UniqueNames([*index, *dataset.identity, *(field.name for field in dataset.fields)])
    room = MAX_FIELDS - len(dataset.fields)
    return [field_data(field, ids, names) for field in new[:room]]
