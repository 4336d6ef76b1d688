"""The dataset that a topic gets when nobody has written one: every leaf, and the usual checks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from thadam_ros.datasets.options import MAX_FIELDS
from thadam_ros.generate.json_shapes import json_leaves
from thadam_ros.generate.sampling import EXPLODED, JOINT_STATE, TopicSample
from thadam_ros.messages.paths import Leaf, leaves_of
from thadam_ros.messages.types import SEQUENCE, MessageType
from thadam_ros.messages.view import Pointer
from thadam_ros.model.columns import MAX_LIST_DEPTH, PARTITION, FieldType
from thadam_ros.model.options import digest
from thadam_ros.model.times import DAY, SECOND
from thadam_ros.model.topics import check_filter, has_wildcard
from thadam_ros.transforms.pose import column_layouts

INDEX_FIELD = "index"
_YEAR_2000 = 946_684_800 * SECOND
_BULKY = re.compile(r"Image|PointCloud2|Video|EventPacket|AudioData|Octomap|MeshFile")
_BULKY_BYTES = 256 * 1024
_POSE_PREFIXES = {
    "geometry_msgs/msg/PoseStamped": "pose",
    "geometry_msgs/msg/PoseWithCovarianceStamped": "pose.pose",
    "nav_msgs/msg/Odometry": "pose.pose",
    "geometry_msgs/msg/TransformStamped": "transform",
    "tf2_msgs/msg/TFMessage": "transform",
}


@dataclass(frozen=True)
class GenerationOptions:
    with_blobs: bool = False
    joints_by_name: bool = False
    sim_time: bool = False


@dataclass(frozen=True)
class ProposedField:
    name: str
    type: FieldType
    pointer: str
    by_name: str | None = None


@dataclass
class Proposal:
    topic: str
    types: list[str]
    decode: str
    time: dict[str, str]
    explode: str | None = None
    fields: list[ProposedField] = field(default_factory=list)
    check: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return self.topic if self.decode == "ros2" else f"{self.topic} as JSON"

    @property
    def fingerprint(self) -> str:
        return digest([(f.pointer, str(f.type), f.by_name) for f in self.fields])[:8]


def is_bulky(type_name: str) -> bool:
    """Whether a type is an image, a point cloud or the like."""
    return bool(_BULKY.search(type_name.rpartition("/")[2]))


def propose(
    samples: Iterable[TopicSample], choices: GenerationOptions
) -> tuple[list[Proposal], list[str]]:
    """A proposal for each topic and encoding that can be read, and a line for each that cannot."""
    proposals, problems = [], []

    def kind(sample: TopicSample) -> tuple[str, bool, str]:
        """Of a topic's datasets, the one with a message type comes first and gets its name."""
        return sample.channel.topic, sample.message is None, sample.decode

    for (topic, *_), group in groupby(sorted(samples, key=kind), key=kind):
        own, readable = list(group), []
        for sample in own:
            if problem := sample.problem or _unusable_name(topic):
                problems.append(f"{topic} ({sample.channel.type_name}) is left out: {problem}")
            else:
                readable.append(sample)
        if readable:
            proposals.append(_proposal(topic, readable, choices))
    return proposals, list(dict.fromkeys(problems))


def _unusable_name(topic: str) -> str | None:
    try:
        check_filter(topic)
    except ValueError:
        return "its name is no topic filter; write a dataset whose filter covers it"
    if "\0" in topic:
        return "its name holds a NUL character"
    return "its name is a wildcard" if has_wildcard(topic) else None


def _proposal(topic: str, samples: list[TopicSample], choices: GenerationOptions) -> Proposal:
    types = list(dict.fromkeys(sample.channel.type_name for sample in samples))
    first = samples[0].message
    alone = first is not None and all(s.message and s.message.name == first.name for s in samples)
    exploded = _exploded(first) if first and alone else None
    time = _time_rule(samples, exploded is not None, choices)
    proposal = Proposal(topic, types, samples[0].decode, time)
    proposal.explode = exploded and f"/{exploded}"

    found: dict[tuple[str, str | None], ProposedField] = {}
    for sample in samples:
        for new in _fields(sample, exploded, choices, proposal.notes):
            old = found.setdefault((new.pointer, new.by_name), new)
            if old.type.widens_to(new.type):
                found[new.pointer, new.by_name] = new
    for new in found.values():
        if new.type.depth > MAX_LIST_DEPTH:
            proposal.notes.append(
                f"{new.name} is left out: it is more than {MAX_LIST_DEPTH} lists deep"
            )
        else:
            proposal.fields.append(new)
    if len(proposal.fields) > MAX_FIELDS:
        del proposal.fields[MAX_FIELDS:]
        proposal.notes.append(f"only its first {MAX_FIELDS:,} fields are kept")
    if first and alone:
        proposal.check = _check(first.name, {f.name: f.type for f in proposal.fields})
    proposal.notes = list(dict.fromkeys(proposal.notes))
    return proposal


def _exploded(message: MessageType) -> str | None:
    member = message.by_name.get(EXPLODED.get(message.name, ""))
    return member.name if member and member.length and not isinstance(member.type, str) else None


def _fields(
    sample: TopicSample, exploded: str | None, choices: GenerationOptions, notes: list[str]
) -> Iterator[ProposedField]:
    if sample.message is None:
        for tokens, base, depth in json_leaves(sample.channel, list(sample.documents.values())):
            name = ".".join(name_part(token) for token in tokens if token != "*") or "value"
            if base is None:
                notes.append(f"{name} is left out: only nulls and empty lists were seen in it")
            elif base == "bytes" and not choices.with_blobs and is_bulky(sample.channel.type_name):
                notes.append(_blob_note(name))
            else:
                yield ProposedField(name, FieldType(base, depth), str(Pointer(tokens)))
        return
    for leaf in leaves_of(sample.message):
        if not choices.with_blobs and _is_blob(leaf, sample):
            notes.append(_blob_note(leaf.name))
        elif exploded and leaf.tokens[0] == exploded:
            inner = Leaf(leaf.tokens[2:], leaf.type.element, leaf.member, leaf.owner)
            yield ProposedField(_ros_name(inner), inner.type, inner.pointer)
        else:
            yield ProposedField(_ros_name(leaf), leaf.type, "^" * bool(exploded) + leaf.pointer)
    if choices.joints_by_name and sample.message.name == JOINT_STATE:
        for joint in sample.joints:
            for array in ("position", "velocity", "effort"):
                name = f"{array}.{name_part(joint)}"
                yield ProposedField(name, FieldType("f64"), f"/{array}", joint)


def _ros_name(leaf: Leaf) -> str:
    return ".".join(map(name_part, leaf.name.split(".")))


def _blob_note(name: str) -> str:
    return f"the bytes of {name} are left out; --with-blobs keeps them"


def _is_blob(leaf: Leaf, sample: TopicSample) -> bool:
    is_bytes = leaf.member.length == SEQUENCE and leaf.member.type in ("uint8", "byte", "char")
    return is_bytes and (is_bulky(leaf.owner) or sample.largest >= _BULKY_BYTES)


def _time_rule(
    samples: list[TopicSample], exploded: bool, choices: GenerationOptions
) -> dict[str, str]:
    judged = next((sample for sample in samples if sample.stamp), None)
    unseen = next((s for s in samples if s.stamp_path and s.log_time is None), None)
    if (sample := judged or unseen) is None:
        early = any(s.log_time is not None and s.log_time < _YEAR_2000 for s in samples)
        is_sim = choices.sim_time or early
        return {"attr": "mcap.log_time", "unit": "ns", "domain": "sim" if is_sim else "utc"}
    # Bags that disagree share no clock.
    domains = {_domain(*other.stamp, choices) for other in samples if other.stamp} or {"utc"}
    domain = domains.pop() if len(domains) == 1 else "unknown"
    outside = exploded and sample.stamp_path == ("header", "stamp")
    return {"field": "^" * outside + "/header.stamp", "unit": "ns", "domain": domain}


def _domain(stamp: int, log_time: int, choices: GenerationOptions) -> str:
    if abs(stamp - log_time) <= DAY:
        return "sim" if choices.sim_time else "utc"
    return "sim" if stamp < _YEAR_2000 else "unknown"


def _check(type_name: str, fields: dict[str, FieldType]) -> dict[str, Any] | None:
    """A bag's own definition of a standard type may lack the fields that its check needs."""
    if type_name == JOINT_STATE:
        arrays = [fields.get(name) for name in ("name", "position", "velocity", "effort")]
        if arrays == [FieldType("str", 1), *[FieldType("f64", 1)] * 3]:
            return {"kind": "joint_state", "allow_nan": ["velocity", "effort"]}
    elif prefix := _POSE_PREFIXES.get(type_name):
        of_pose, of_transform = column_layouts(prefix)
        names = of_transform if prefix == "transform" else of_pose
        needed = dict.fromkeys(names, FieldType("f64")) | {"header.frame_id": FieldType("str")}
        if needed.items() <= fields.items():
            return {"kind": "pose"} | ({} if prefix == "pose" else {"prefix": prefix})
    return None


def name_part(text: str) -> str:
    """`text` as one part of a column's name."""
    part = re.sub(r"[^A-Za-z0-9_]+", "_", text)
    return part if part[:1].isalpha() else f"x{part}"


class Names:
    """Hands out names that differ by more than letter case, or than `.` against `_`."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {self._folded(name) for name in (*taken, PARTITION)}

    def claim(self, name: str, origin: str) -> str:
        """`name`, or if that is taken, `name` with a suffix that depends on `origin` alone."""
        while self._folded(name) in self._taken:
            name += "_" + digest(origin)[:4]
        self._taken.add(self._folded(name))
        return name

    @staticmethod
    def _folded(name: str) -> str:
        return name.lower().replace(".", "_")
