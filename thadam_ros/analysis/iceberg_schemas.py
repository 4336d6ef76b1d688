"""Fitting our schemas into an Iceberg table's, which other data folders may share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thadam_ros.model.errors import ThadamError

_WIDENINGS = (("int", "long"), ("float", "double"))
"""Iceberg widens these, and nothing else that we write."""


def joint_schema(table: Any, ours: Sequence[Any]) -> Any:
    """Our newest schema, and the table's columns from other folders. Raises if they clash."""
    from pyiceberg.schema import Schema

    current = table.schema()
    newest = ours[-1]
    our_columns = {(field.field_id, field.name) for schema in ours for field in schema.fields}
    our_ids = {id for id, _ in our_columns}
    ever = {(f.field_id, f.name) for schema in table.schemas().values() for f in schema.fields}
    shared_ids = {id for id, _ in our_columns & ever}
    foreign = []
    for field in current.fields:
        if field.field_id in our_ids - shared_ids:
            name = next(name for id, name in sorted(our_columns) if id == field.field_id)
            raise _clash(f"id {field.field_id} is {field.name} there and {name} here")
        if field.field_id not in our_ids:
            if field.name in newest.column_names:
                raise _clash(f"{field.name} has another id there than here")
            foreign.append(field)
    for older in (current, *ours):
        _check_follows(older, newest)
    return Schema(*newest.fields, *foreign)


def _clash(what: str) -> ThadamError:
    return ThadamError(
        f"{what}, so values would appear under the wrong column; "
        "convert with one pipeline file for all folders, or use another namespace"
    )


def make_current(transaction: Any, schema: Any) -> None:
    """Have the table use this schema, with our field IDs."""
    from pyiceberg.table.update import AddSchemaUpdate, SetCurrentSchemaUpdate

    metadata = transaction.table_metadata
    same = [
        known.schema_id for known in metadata.schemas if known.as_struct() == schema.as_struct()
    ]
    if metadata.current_schema_id in same:
        return
    updates = []
    if same:
        schema_id = same[0]
    else:
        schema_id = max(known.schema_id for known in metadata.schemas) + 1
        updates.append(AddSchemaUpdate(schema=schema.model_copy(update={"schema_id": schema_id})))
    transaction._apply((*updates, SetCurrentSchemaUpdate(schema_id=schema_id)))


def _check_follows(old: Any, new: Any) -> None:
    """Raise if Iceberg could not read files of the `old` schema with the `new` one."""
    for field_id in set(old.field_ids) & set(new.field_ids):
        before = old.find_type(field_id)
        after = new.find_type(field_id)
        has_changed = (before.is_primitive or after.is_primitive) and before != after
        if has_changed and (str(before), str(after)) not in _WIDENINGS:
            name = new.find_column_name(field_id)
            raise ThadamError(
                f"Iceberg cannot read {name} as {after} where it was {before}; "
                "give the column a new id, or use another namespace"
            )
