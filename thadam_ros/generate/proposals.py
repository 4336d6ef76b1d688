"""The dataset that a topic gets when nobody has written one, and the tables it must fit in with.

It has every leaf, and the usual checks.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from thadam_ros.datasets.fields import DOMAINS, guess_domains
from thadam_ros.datasets.options import MAX_FIELDS, DatasetOptions, origin_of
from thadam_ros.generate.json_shapes import ANY, Shape, json_leaves
from thadam_ros.generate.sampling import EXPLODED, JOINT_STATE, TopicSample
from thadam_ros.messages.codecs import TYPED
from thadam_ros.messages.paths import Leaf, leaves_of
from thadam_ros.messages.types import BYTES, SEQUENCE, TF_MESSAGE, MessageType, is_bulky
from thadam_ros.messages.view import HEADER_STAMP, Pointer
from thadam_ros.model.batch import Channel
from thadam_ros.model.columns import (
    DERIVED_IDS,
    FIRST_FIELD_ID,
    MAX_LIST_DEPTH,
    PARTITION,
    Column,
    FieldType,
)
from thadam_ros.model.options import digest
from thadam_ros.model.topics import matches_any
from thadam_ros.store.catalog import reading_catalog
from thadam_ros.store.history import Feed, SchemaVersion, origin_key
from thadam_ros.transforms.pose import column_layouts

History = Mapping[str, Sequence[SchemaVersion]]
"""Each table's schema versions, by its name."""
INDEX_FIELD = "index"
_MAX_ID_LENGTH = 100
_BULKY_BYTES = 256 * 1024
_JOINT_ARRAYS = ("position", "velocity", "effort")
_FINGERPRINT_DIGITS = 8
_SUFFIX_DIGITS = 4
_POSE_PREFIXES = {
    "geometry_msgs/msg/PoseStamped": "pose",
    "geometry_msgs/msg/PoseWithCovarianceStamped": "pose.pose",
    "nav_msgs/msg/Odometry": "pose.pose",
    "geometry_msgs/msg/TransformStamped": "transform",
    TF_MESSAGE: "transform",
}


@dataclass
class KnownTable:
    """A dataset that exists. One that is only in a folder's history may still be widened."""

    id: str
    feed: Feed | None
    columns: dict[str, Column]
    """By their `origin_key`."""
    next_id: int = 0
    is_in_file: bool = False
    explode: str | None = None
    fingerprints: Sequence[str] = field(default_factory=list)
    """Of the types that it was generated for. If their fields differ now, the user chose so."""
    stamp: str | None = None
    """The pointer to its event time."""

    def column_for(self, origin: str, name: str) -> Column | None:
        """The column that holds a field. Release 0.1's are known by name alone."""
        return self.columns.get(origin_key(origin)) or self.columns.get(origin_key(None, name))


def tables_in_history(history: History) -> list[KnownTable]:
    """A table for each dataset that a data folder has had."""
    tables: dict[str, KnownTable] = {}
    for name, versions in history.items():
        id = name.partition("/")[2]
        table = tables.setdefault(id, KnownTable(id, None, {}))
        for version in versions:
            table.feed = version.feed or table.feed
            own = [c for c in version.columns if FIRST_FIELD_ID <= c.id < DERIVED_IDS.start]
            ids = {column.id for column in own}
            table.columns = {key: c for key, c in table.columns.items() if c.id not in ids}
            table.columns |= {origin_key(column.origin, column.name): column for column in own}
            table.next_id = max([table.next_id, *(id + 1 for id in ids)])
    return list(tables.values())


def table_in_file(dataset: DatasetOptions, fingerprints: Sequence[str]) -> KnownTable:
    """A dataset of the pipeline file."""
    feed = Feed(dataset.match.topic, dataset.decode, dataset.match.types or [])
    columns = {origin_key(f.origin): Column(f.id, f.name, f.type) for f in dataset.fields}
    explode = str(dataset.explode.path) if dataset.explode else None
    stamp = str(dataset.time.field) if dataset.time.field else None
    return KnownTable(dataset.id, feed, columns, 0, True, explode, fingerprints, stamp)


def read_history(data_dir: Path) -> History:
    """The history of a data folder, which need not exist yet."""
    with reading_catalog(data_dir) as catalog:
        return catalog.schemas() if catalog else {}


@dataclass(frozen=True)
class GenerationOptions:
    """What the user can choose about generated datasets."""

    with_blobs: bool = False
    joints_by_name: bool = False
    blob_topics: Sequence[str] = ()
    """Topics that keep their images and the like, even without `with_blobs`."""
    blob_remedy: str = "--with-blobs keeps them"


@dataclass(frozen=True)
class ProposedField:
    """A field of a proposed dataset, before it has an id or a name that is unique."""

    name: str
    type: FieldType
    pointer: str
    by_name: str | None = None
    as_text: bool = False

    @property
    def origin(self) -> str:
        """Text that is equal for fields that read the same value."""
        return origin_of(Pointer.parse(self.pointer), self.by_name)


@dataclass
class Proposal:
    """A dataset for one topic and encoding, before it is written into a pipeline file."""

    topic: str
    types: list[str]
    decode: str
    time: dict[str, str]
    explode: str | None = None
    fields: list[ProposedField] = field(default_factory=list)
    check: dict[str, Any] | None = None
    checked: Collection[str] = ()
    """The columns that its `check` reads."""
    notes: list[str] = field(default_factory=list)
    domains: set[str] = field(default_factory=set)
    """The clocks that its first stamps appear to be on."""
    is_settled: bool = False
    """Whether it comes only from converted recordings, and so must change no existing dataset."""
    type_keys: list[str] = field(default_factory=list)
    """Its `match.types`, if the topic's first dataset cannot hold these messages."""
    table: KnownTable | None = None
    parts: list[str] = field(default_factory=list)
    """The fingerprint of each type that went into it."""

    @property
    def key(self) -> str:
        """What the pipeline file's record of generated topics knows it by."""
        if self.type_keys:
            return f"{self.topic} as {self.type_keys[0]}"
        return self.topic if self.decode == TYPED else f"{self.topic} as JSON"

    @property
    def fingerprint(self) -> str:
        """A short hash of its fields, which shows when a topic's type has changed."""
        described = [(entry.pointer, str(entry.type), entry.by_name) for entry in self.fields]
        return digest(described)[:_FINGERPRINT_DIGITS]


def dataset_stem(topic: str) -> str:
    """The id of a topic's dataset, unless another has it."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", topic).lstrip("_-")[:_MAX_ID_LENGTH] or "topic"


def proposal_for(topic: str, samples: list[TopicSample], options: GenerationOptions) -> Proposal:
    """One dataset for all these samples of a topic."""
    is_plain = not (options.with_blobs or options.joints_by_name)
    if matches_any(options.blob_topics, topic):
        options = replace(options, with_blobs=True)
    message = _only_message_type(samples)
    exploded = _exploded(message) if message else None
    notes: list[str] = []
    merged = _merged_fields(samples, exploded, options, notes)
    fields = _within_limits(merged, notes, is_json=not samples[0].message)
    check, checked = _check_step(message.name if message else "", fields)
    return Proposal(
        topic=topic,
        types=list(dict.fromkeys(sample.channel.type_name for sample in samples)),
        decode=samples[0].decode,
        time=_time_rule(samples, exploded is not None),
        explode=f"/{exploded}" if exploded else None,
        fields=fields,
        check=check,
        checked=checked,
        notes=list(dict.fromkeys(notes)),
        domains={_domain(*sample.stamp) for sample in samples if sample.stamp},
        is_settled=is_plain and all(sample.is_converted for sample in samples),
    )


def _only_message_type(samples: list[TopicSample]) -> MessageType | None:
    """The ROS type that all the samples have, if there is one."""
    first = samples[0].message
    if first and all(sample.message and sample.message.name == first.name for sample in samples):
        return first
    return None


def _merged_fields(
    samples: list[TopicSample], exploded: str | None, options: GenerationOptions, notes: list[str]
) -> list[ProposedField]:
    """The fields of all the samples. Of two that read the same value, the wider is kept."""
    found: dict[tuple[str, str | None], ProposedField] = {}
    shape = Shape.merged([sample.shape for sample in samples])
    for sample in samples:
        if sample.message is None:
            fields = _json_fields(sample.channel, shape, options, notes)
        else:
            fields = _ros_fields(sample, sample.message, exploded, options, notes)
        for new in fields:
            origin = (new.pointer, new.by_name)
            old = found.setdefault(origin, new)
            if new.as_text or (old.type.widens_to(new.type) and not old.as_text):
                found[origin] = new
    if samples[0].message:
        return list(found.values())
    # One bag's schema may have an object where another's has a plain value.
    parents = {pointer.rpartition("/")[0] for pointer, _ in found if pointer}
    return [_as_text(entry) if entry.pointer in parents else entry for entry in found.values()]


def _as_text(entry: ProposedField) -> ProposedField:
    return replace(entry, type=FieldType("str", entry.pointer.split("/").count("*")), as_text=True)


def _within_limits(
    fields: list[ProposedField], notes: list[str], is_json: bool
) -> list[ProposedField]:
    """The fields that a dataset can hold. What is left out gets a note. JSON keeps it as text."""
    kept = []
    for entry in fields:
        if entry.type.depth > MAX_LIST_DEPTH:
            notes.append(f"{entry.name} is left out: it is more than {MAX_LIST_DEPTH} lists deep")
        else:
            kept.append(entry)
    if len(kept) > MAX_FIELDS:
        notes.append(f"only its first {MAX_FIELDS:,} fields are kept")
    if is_json and len(kept[:MAX_FIELDS]) < len(fields):
        notes.append("so each message is also kept whole, as text")
        whole = _as_text(ProposedField("value", FieldType("str"), str(Pointer(()))))
        others = [entry for entry in kept if entry.pointer != whole.pointer]
        return [*others[: MAX_FIELDS - 1], whole]
    return kept[:MAX_FIELDS]


def _exploded(message: MessageType) -> str | None:
    """The array of this type whose elements each get a row, if it has one."""
    member = message.by_name.get(EXPLODED.get(message.name, ""))
    if member and member.length and not isinstance(member.type, str):
        return member.name
    return None


def _json_fields(
    channel: Channel, shape: Shape, options: GenerationOptions, notes: list[str]
) -> Iterator[ProposedField]:
    for tokens, base, depth in json_leaves(channel, shape):
        parts = [name_part(token) for token in tokens if token != "*"]
        name = ".".join(parts) if parts else "value"
        if base is None:
            notes.append(f"{name} is left out: only nulls and empty lists were seen in it")
        elif base == "bytes" and not options.with_blobs and is_bulky(channel.type_name):
            notes.append(_blob_note(name, options))
        elif base == ANY:
            notes.append(f"{name} is kept as text, since not all of it fits a column")
            yield _as_text(ProposedField(name, FieldType("str"), str(Pointer(tokens))))
        else:
            yield ProposedField(name, FieldType(base, depth), str(Pointer(tokens)))


def _ros_fields(
    sample: TopicSample,
    message: MessageType,
    exploded: str | None,
    options: GenerationOptions,
    notes: list[str],
) -> Iterator[ProposedField]:
    for leaf in leaves_of(message):
        if not options.with_blobs and _is_blob(leaf, sample):
            notes.append(_blob_note(leaf.name, options))
        elif not exploded:
            yield ProposedField(_ros_name(leaf), leaf.type, leaf.pointer)
        elif leaf.tokens[0] == exploded:
            inner = Leaf(leaf.tokens[2:], leaf.type.element, leaf.member, leaf.owner)
            yield ProposedField(_ros_name(inner), inner.type, inner.pointer)
        else:
            yield ProposedField(_ros_name(leaf), leaf.type, f"^{leaf.pointer}")
    if options.joints_by_name and message.name == JOINT_STATE:
        for joint in sample.joints:
            for array in _JOINT_ARRAYS:
                name = f"{array}.{name_part(joint)}"
                yield ProposedField(name, FieldType("f64"), f"/{array}", joint)


def _ros_name(leaf: Leaf) -> str:
    return ".".join(map(name_part, leaf.name.split(".")))


def _blob_note(name: str, options: GenerationOptions) -> str:
    return f"the bytes of {name} are left out; {options.blob_remedy}"


def _is_blob(leaf: Leaf, sample: TopicSample) -> bool:
    is_bytes = leaf.member.length == SEQUENCE and leaf.member.type in ("uint8", "byte", "char")
    is_bytes |= leaf.member.type == BYTES
    return is_bytes and (is_bulky(leaf.owner) or sample.largest >= _BULKY_BYTES)


def _time_rule(samples: list[TopicSample], exploded: bool) -> dict[str, str]:
    """The dataset's `time`: the message's stamp if it is in use or may be, and else log time."""
    stamped = [sample for sample in samples if sample.stamp]
    unseen = [sample for sample in samples if sample.stamp_path and sample.log_time is None]
    if not stamped and not unseen:
        return {"attr": "mcap.log_time", "unit": "ns", "domain": "auto"}
    path = (stamped or unseen)[0].stamp_path or HEADER_STAMP
    is_in_element = path[1:2] == ("0",)
    own = path[2:] if is_in_element else path
    pointer = Pointer((".".join(own),), from_message=exploded and not is_in_element)
    return {"field": str(pointer), "unit": "ns", "domain": "auto"}


def _domain(stamp: int, log_time: int) -> str:
    return DOMAINS[int(guess_domains(np.array([stamp]), np.array([log_time]))[0])]


def _check_step(
    type_name: str, fields: list[ProposedField]
) -> tuple[dict[str, Any] | None, Collection[str]]:
    """The step that checks a standard type, if it has one, and the columns that it reads.

    A bag's own definition of a standard type may lack the fields that its check needs.
    """
    step: dict[str, Any]
    if type_name == JOINT_STATE:
        needed = dict.fromkeys(_JOINT_ARRAYS, FieldType("f64", 1)) | {"name": FieldType("str", 1)}
        step = {"kind": "joint_state", "allow_nan": ["velocity", "effort"]}
    elif prefix := _POSE_PREFIXES.get(type_name):
        of_pose, of_transform = column_layouts(prefix)
        names = of_transform if prefix == "transform" else of_pose
        needed = dict.fromkeys(names, FieldType("f64")) | {"header.frame_id": FieldType("str")}
        step = {"kind": "pose"}
        if prefix != "pose":
            step["prefix"] = prefix
    else:
        return None, ()
    types = {entry.name: entry.type for entry in fields}
    return (step, tuple(needed)) if needed.items() <= types.items() else (None, ())


def name_part(text: str) -> str:
    """`text` as one part of a column's name."""
    part = re.sub(r"[^A-Za-z0-9_]+", "_", text)
    return part if part[:1].isalpha() else f"x{part}"


class UniqueNames:
    """Hands out names that differ by more than letter case, or than `.` against `_`."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {self._folded(name) for name in (*taken, PARTITION)}

    def claim(self, name: str, origin: str) -> str:
        """`name`, or if that is taken, `name` with a suffix that depends on `origin` alone."""
        while self._folded(name) in self._taken:
            name += "_" + digest(origin)[:_SUFFIX_DIGITS]
        self._taken.add(self._folded(name))
        return name

    @staticmethod
    def _folded(name: str) -> str:
        return name.lower().replace(".", "_")
