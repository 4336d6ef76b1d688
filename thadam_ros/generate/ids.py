"""Giving out dataset and field ids, so that none that a folder has used changes its meaning."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from thadam_ros.datasets.options import FieldOptions
from thadam_ros.generate.known import KnownTable
from thadam_ros.generate.proposals import (
    Proposal,
    ProposedField,
    UniqueNames,
    dataset_stem,
    name_part,
)
from thadam_ros.model.columns import FieldType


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
        self, past: KnownTable | None, next_id: int, present: Iterable[FieldOptions]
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
