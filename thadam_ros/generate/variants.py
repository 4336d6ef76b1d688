"""Giving each topic its datasets: one, or more if its type has changed past what one can hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from thadam_ros.generate.proposals import (
    GenerationOptions,
    KnownTable,
    Proposal,
    dataset_stem,
    proposal_for,
)
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.messages.codecs import TYPED, type_key
from thadam_ros.model.errors import Code, Problem
from thadam_ros.model.topics import check_filter, has_wildcard


@dataclass
class _Variant:
    """The samples of one topic that go into one table."""

    table: KnownTable | None
    type_keys: list[str]
    """Empty for the topic's first table, which takes whatever the others do not."""
    samples: list[TopicSample] = field(default_factory=list)
    proposals: list[Proposal] = field(default_factory=list)

    def can_hold(self, new: Proposal) -> bool:
        table = self.table
        if table and new.fingerprint in table.fingerprints:
            return True
        if table and table.is_in_file and table.explode != new.explode:
            return False
        if any(other.explode != new.explode for other in self.proposals):
            return False
        stamps = [
            table.stamp if table else None,
            *(own.time.get("field") for own in self.proposals),
        ]
        if _mixes_headers(new.time.get("field"), stamps):
            return False
        others = {entry.origin: entry.type for other in self.proposals for entry in other.fields}
        for entry in new.fields:
            column = table and table.column_for(entry.origin, entry.name)
            held = column.type if column else others.get(entry.origin, entry.type)
            may_widen = not (table and table.is_in_file and column)
            if not (entry.type.widens_to(held) or (may_widen and held.widens_to(entry.type))):
                return False
        return True


def _mixes_headers(new: str | None, others: Sequence[str | None]) -> bool:
    """Whether these event times have both Foxglove's stamp and ROS's, which no dataset can read."""
    return new is not None and {"/timestamp", "/header.stamp"} <= {new, *others}


def propose(
    samples: Iterable[TopicSample], options: GenerationOptions, known: Sequence[KnownTable] = ()
) -> tuple[list[Proposal], list[Problem]]:
    """A proposal for each table that the samples need, and a problem for each unreadable one."""
    proposals = []
    problems = []
    for (topic, _, decode), group in groupby(sorted(samples, key=_dataset_key), key=_dataset_key):
        readable = []
        for sample in group:
            if problem := why_left_out(sample):
                problems.append(problem)
            else:
                readable.append(sample)
        tables = [table for table in known if _is_for(table, topic, decode)]
        for variant in _variants(readable, tables, options):
            is_alone = len(variant.samples) == len(variant.proposals) == 1
            proposal = (
                variant.proposals[0] if is_alone else proposal_for(topic, variant.samples, options)
            )
            proposal.type_keys = variant.type_keys
            proposal.table = variant.table
            proposal.parts = [part.fingerprint for part in variant.proposals]
            proposals.append(proposal)
    return proposals, list(dict.fromkeys(problems))


def why_left_out(sample: TopicSample) -> Problem | None:
    """Why a channel can have no generated dataset, if it cannot."""
    channel = sample.channel
    why = sample.problem or _unusable_name(channel.topic)
    message = f"{channel.topic} ({channel.type_name}) is left out: {why}"
    return Problem(Code.LEFT_OUT, message, channel.topic) if why else None


def _dataset_key(sample: TopicSample) -> tuple[str, bool, str]:
    """A key that is equal for the samples of one topic and encoding.

    Of a topic's datasets, the one with a message type sorts first, and so gets the topic's name.
    """
    return sample.channel.topic, sample.message is None, sample.decode


def _unusable_name(topic: str) -> str | None:
    try:
        check_filter(topic)
    except ValueError:
        return "its name is no topic filter; write a dataset whose filter covers it"
    if "\0" in topic:
        return "its name holds a NUL character"
    return "its name is a wildcard" if has_wildcard(topic) else None


def _is_for(table: KnownTable, topic: str, decode: str) -> bool:
    if table.feed is None:
        return table.id == dataset_stem(topic)
    return (table.feed.topic, table.feed.decode) == (topic, decode)


def _variants(
    samples: Sequence[TopicSample], tables: Sequence[KnownTable], options: GenerationOptions
) -> list[_Variant]:
    first = _Variant(None, [])
    variants = [first]
    for table in tables:
        if table.feed and table.feed.types and table.feed.decode == TYPED:
            variants.append(_Variant(table, list(table.feed.types)))
        elif first.table is None:
            first.table = table
    for sample in samples:
        if sample.message is None:
            first.samples.append(sample)
            continue
        own = proposal_for(sample.channel.topic, [sample], options)
        variant = _variant_for(sample, own, variants)
        variant.samples.append(sample)
        if own.fingerprint not in (other.fingerprint for other in variant.proposals):
            variant.proposals.append(own)
    return [variant for variant in variants if variant.samples]


def _variant_for(sample: TopicSample, own: Proposal, variants: list[_Variant]) -> _Variant:
    """The variant that lists the sample's type, or the first that can hold it, or a new one."""
    key = type_key(sample.channel)
    for variant in variants:
        if key in variant.type_keys or sample.channel.type_name in variant.type_keys:
            return variant
    if sample.is_converted or variants[0].can_hold(own):
        return variants[0]
    for variant in variants[1:]:
        if variant.can_hold(own):
            variant.type_keys.append(key)
            return variant
    variants.append(_Variant(None, [key]))
    return variants[-1]
