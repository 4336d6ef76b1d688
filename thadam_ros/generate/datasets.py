"""Making datasets of proposals, with ids such that none that a folder has used changes meaning."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from thadam_ros.config.file import PipelineFile
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.datasets.options import DatasetOptions, FieldOptions
from thadam_ros.generate.proposals import (
    INDEX_FIELD,
    KnownTable,
    Proposal,
    ProposedField,
    UniqueNames,
    dataset_stem,
    name_part,
)
from thadam_ros.messages.codecs import TYPED
from thadam_ros.model.columns import FIRST_FIELD_ID, FieldType
from thadam_ros.model.options import checked


class DatasetIds:
    """The ids of new datasets. `past` are the folder's tables, by id."""

    def __init__(self, taken: Sequence[str], past: Mapping[str, KnownTable]) -> None:
        self._taken = set(taken)
        self._names = UniqueNames([*taken, *past])

    def claim(self, proposal: Proposal) -> str:
        """The id that its table had before, or else a new one. An unexpected one gets a note."""
        stem = dataset_stem(proposal.topic)
        if proposal.table and proposal.table.id not in self._taken:
            id = proposal.table.id
        elif proposal.type_keys:
            type_name = proposal.types[0].rpartition("/")[2]
            id = self._names.claim(f"{stem}_{name_part(type_name)}", proposal.type_keys[0])
        else:
            id = self._names.claim(stem, proposal.topic)
        self._taken.add(id)
        if proposal.type_keys:
            proposal.notes.append(f"its type has changed, so these messages go to the table {id}")
        elif id != stem:
            proposal.notes.append(f"its table is {id}, because {stem} was taken first")
        return id


class FieldIds:
    """The ids of one dataset's new fields. `past` is that dataset in the folder's history."""

    def __init__(
        self,
        past: KnownTable | None = None,
        next_id: int = FIRST_FIELD_ID,
        present: Iterable[FieldOptions] = (),
    ) -> None:
        self._past = past
        self._used = {field.id for field in present}
        self.next_id = max([next_id, past.next_id if past else 0, *(id + 1 for id in self._used)])

    def claim(self, field: ProposedField) -> tuple[int, FieldType]:
        """A field's id and type: those that it had, widened if need be, or else a new id."""
        old = self._past and self._past.column_for(field.origin, field.name)
        if old and old.id not in self._used:
            for narrow, wide in ((field.type, old.type), (old.type, field.type)):
                if narrow.widens_to(wide):
                    self._used.add(old.id)
                    return old.id, wide
        self.next_id += 1
        return self.next_id - 1, field.type


def match_data(proposal: Proposal, source: str, ros_topics: set[str]) -> dict[str, Any]:
    """A proposal's `match`. `ros_topics` are those that have a dataset for CDR."""
    match: dict[str, Any] = {"source": source, "topic": proposal.topic}
    if not proposal.topic.startswith("/"):
        match["exact"] = True
    if proposal.type_keys:
        match["types"] = proposal.type_keys
    elif proposal.decode == "json" and proposal.topic in ros_topics:
        match["types"] = ["json"]
    return match


def field_data(field: ProposedField, ids: FieldIds, names: UniqueNames) -> dict[str, Any]:
    """A proposed field as a pipeline has it."""
    field_id, kind = ids.claim(field)
    name = names.claim(field.name, field.pointer + (field.by_name or ""))
    data: dict[str, Any] = {"id": field_id, "name": name, "type": str(kind)}
    if field.pointer != f"/{name}":
        data["from"] = field.pointer
    if field.by_name is not None:
        data["by_name"] = field.by_name
    if field.as_text:
        data["as_text"] = True
    return data


def dataset_data(
    proposal: Proposal, id: str, match: dict[str, Any], ids: FieldIds
) -> dict[str, Any]:
    """A proposal as a pipeline has it."""
    data: dict[str, Any] = {"id": id, "match": match, "decode": proposal.decode}
    if proposal.explode:
        data["explode"] = {"path": proposal.explode, "index_field": INDEX_FIELD}
    names = UniqueNames([INDEX_FIELD] if proposal.explode else [])
    fields = [field_data(field, ids, names) for field in proposal.fields]
    return data | {"time": proposal.time, "fields": sorted(fields, key=itemgetter("id"))}


def step_data(proposal: Proposal, id: str) -> list[dict[str, Any]]:
    """The step that checks a proposal's rows, if it has one. The placeholder puts `kind` first."""
    return [{"kind": None, "dataset": id} | proposal.check] if proposal.check else []


def dataset_options(proposal: Proposal) -> DatasetOptions:
    """The dataset that a proposal would be in a file of its own."""
    match = {"source": "any", "topic": "#"}
    return DatasetOptions.model_validate(dataset_data(proposal, "any", match, FieldIds()))


def generated_pipeline(proposals: Sequence[Proposal], **sections: Any) -> Pipeline:
    """The pipeline that a new file for these proposals would give. Its one source is `bag`."""
    ids = DatasetIds([], {})
    ros_topics = {proposal.topic for proposal in proposals if proposal.decode == TYPED}
    data: dict[str, Any] = {"version": 1, "sources": [{"id": "bag", "kind": "rosbag2"}]}
    datasets = []
    steps = []
    for proposal in proposals:
        id = ids.claim(proposal)
        match = match_data(proposal, "bag", ros_topics)
        datasets.append(dataset_data(proposal, id, match, FieldIds()))
        steps += step_data(proposal, id)
    data |= {"datasets": datasets, "transforms": steps, **sections}
    return Pipeline.of(checked(PipelineFile, data), Path(), {})
