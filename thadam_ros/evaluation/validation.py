"""Checking a pipeline's expressions against the types that are known, and against a bag."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import Needs
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig
from thadam_ros.config.tables import TablePlan
from thadam_ros.conversion.jobs import bag_definitions
from thadam_ros.conversion.sources import SourceBag, source_bags
from thadam_ros.evaluation.computed import column_of
from thadam_ros.evaluation.conditions import Following
from thadam_ros.evaluation.foresight import tables_in
from thadam_ros.evaluation.tables import Tables
from thadam_ros.messages.codecs import TYPED, message_type
from thadam_ros.messages.definitions import Definitions
from thadam_ros.messages.libraries import DISTROS
from thadam_ros.messages.types import TF_MESSAGE
from thadam_ros.model.batch import Channel
from thadam_ros.model.columns import TRAILING_COLUMNS, schema_of
from thadam_ros.model.constants import Constants
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import Checks, KeyPath, UnreadableError
from thadam_ros.model.topics import is_tf_topic, matches
from thadam_ros.signals.arrivals import TermReader
from thadam_ros.signals.calls import Members
from thadam_ros.signals.expression import BoundExpression
from thadam_ros.signals.follower import Follower, empty_value
from thadam_ros.signals.merge import check_one_kind
from thadam_ros.signals.spans import check_can_hold, check_is_condition
from thadam_ros.signals.statistics import lacks_names, names_source, with_names
from thadam_ros.signals.syntax import Expression, Node, Signal, SignalError, is_condition
from thadam_ros.signals.terms import first_signal, is_of_one_table
from thadam_ros.tables.processor import TableProcessor
from thadam_ros.tables.raw_rows import describe_type, passing_context
from thadam_ros.tf.series import TfSeries
from thadam_ros.transforms.derive import DeriveOptions

log = logging.getLogger(__name__)

_DIAGNOSTICS = "diagnostic_msgs/msg/DiagnosticArray"
_USUAL_TYPES = {
    "/diagnostics": _DIAGNOSTICS,
    "/diagnostics_agg": _DIAGNOSTICS,
    "/rosout": "rcl_interfaces/msg/Log",
    "/clock": "rosgraph_msgs/msg/Clock",
}


def check_expressions(bag: Path | None, pipeline: Pipeline, checks: Checks) -> None:
    """Report each field, key or constant that does not exist. Only a bag can show a key."""
    if checks.problems:
        return
    expressions = pipeline.followed | pipeline.judged
    bags = source_bags(pipeline, [bag], BagConfig()) if bag else []
    for types in [_Types(pipeline, own) for own in bags] or [_Types(pipeline, None)]:
        for path, expression in expressions.items():
            with _reporting(checks, path):
                types.check(expression, path, _hold_of(pipeline, path))
        for table in pipeline.tables:
            for step in table.new_steps():
                step.check(types.constants_of(table))
    for own in () if checks.problems else bags:
        _check_keys(pipeline, own, expressions, checks)


def _hold_of(pipeline: Pipeline, path: KeyPath) -> int | None:
    """That of a trigger or a rule, if the expression at this place must be a condition."""
    section, number = path[:2]
    if not isinstance(number, int):
        return None
    if section == "expect":
        rule = pipeline.options.expect[number]
        return rule.hold if rule.never else None
    trigger = pipeline.options.triggers[number]
    if trigger.during:
        return max(trigger.hold, 1)
    return trigger.hold if trigger.condition else None


@contextmanager
def _reporting(checks: Checks, path: KeyPath) -> Iterator[None]:
    try:
        yield
    except SignalError as error:
        checks.at(*path).error(str(error))


class _Types:
    """The types of topics: those in a bag, or else those that the file or ROS itself gives them."""

    def __init__(self, pipeline: Pipeline, bag: SourceBag | None) -> None:
        self._tables = {table.id: table for table in pipeline.tables}
        self._channels: dict[str, Channel] = {}
        live = pipeline.ros_source.config if pipeline.ros_source else None
        folders = pipeline.paths(live.msg_dirs if live else ())
        self._definitions = Definitions(folders, os.environ.get("ROS_DISTRO", DISTROS[-1]))
        declared = {own.name: own.type for own in (live and live.topics) or ()}
        declared |= {t.match.topic: t.match.types[0] for t in pipeline.tables if t.match.types}
        self._declared = _USUAL_TYPES | {topic: own for topic, own in declared.items() if own}
        if bag:
            with Bag(bag.files, bag.config.reader) as opened:
                self._definitions = bag_definitions(opened, bag.config, pipeline.base)
                contents = opened.contents
                self._channels = {c.topic: c for c in (*contents.advertised, *contents.counts)}

    def _channel(self, name: str) -> Channel:
        topic = "/" + name.removeprefix("/")
        usual = TF_MESSAGE if is_tf_topic(topic) else ""
        usual = "action_msgs/msg/GoalStatusArray" if topic.endswith("/_action/status") else usual
        return self._channels.get(topic) or Channel(topic, self._declared.get(topic, usual))

    def constants_of(self, table: TablePlan) -> Constants | None:
        channel = self._channel(table.match.topic)
        with suppress(UnreadableError):
            is_typed = table.dataset.options.decode == TYPED
            if is_typed and (message := message_type(channel, self._definitions)):
                return table.dataset.constants_in(message)
        return None

    def _table_of(self, signal: Signal, is_rule: bool) -> tuple[pa.Schema, Constants | None] | None:
        if signal.frames:
            return TfSeries.schema, Constants()
        table = self._tables.get(signal.source.text)
        if table and is_rule:
            return schema_of((*table.columns, *TRAILING_COLUMNS)), self.constants_of(table)
        if table and not matches(signal.source.text, table.match.topic):
            remedy = f"begin at its topic, {table.match.topic}"
            raise signal.source.error(f"a trigger or a tag reads no table; {remedy}")
        return describe_type(self._channel(signal.source.text), self._definitions)

    def check(self, expression: Expression, path: KeyPath, hold: int | None) -> None:
        root = expression.root
        readers: dict[Node, TermReader] = {}
        for leaf in [root] if is_of_one_table(root) else Follower(root).leaves:
            if known := self._table_of(signal := first_signal(leaf), path[0] == "expect"):
                schema, constants = known
                schema = (
                    with_names(schema) if names_source(signal) and lacks_names(schema) else schema
                )
                readers[leaf] = TermReader(BoundExpression(leaf, schema), schema)
                readers[leaf].bound.check_against(constants)
        value = empty_value(root, {leaf: own.bound.empty for leaf, own in readers.items()})
        if hold:
            check_can_hold(expression, readers.values())
        if path[0] == "pipeline" and not is_condition(root):
            _check_is_one_value(expression, value.members)
        if hold is not None:
            check_one_kind({leaf: own.kind for leaf, own in readers.items()})
            check_is_condition(expression, value.members)


def _check_is_one_value(expression: Expression, members: Members) -> None:
    if "" not in members or pa.types.is_list(members[""].type):
        raise expression.error("a tag has one value, and this is several; pick one")


def _check_keys(
    pipeline: Pipeline, bag: SourceBag, expressions: dict[KeyPath, Expression], checks: Checks
) -> None:
    """Read all that they would, since any message may be the one that has a key."""
    ids = {table.id for table in pipeline.tables}
    of_topics = {
        path: own
        for path, own in expressions.items()
        if not any(signal.source.text in ids for signal in own.signals)
    }
    with tables_in(pipeline, bag, list(of_topics.values())) as tables:
        for path, expression in of_topics.items():
            with _reporting(checks, path):
                _read(tables, expression)
    derived = {own.dataset for own in pipeline.options.transforms if isinstance(own, DeriveOptions)}
    with Bag(bag.files, bag.config.reader) as opened:
        context = passing_context(bag_definitions(opened, bag.config, pipeline.base))
        for table in (own for own in pipeline.tables_of(bag.source) if own.id in derived):
            processor = TableProcessor(table, context, TableCounts(), {})
            for batch in opened.batches(needs=Needs(table.takes)):
                deque(processor.process(own) if len(own := batch.on(table.takes)) else (), 0)
            processor.check_steps()


def _read(tables: Tables, expression: Expression) -> None:
    for signal in expression.signals:
        if tables.is_silent(signal):
            name = signal.source.text
            log.warning("the bag has no messages on %s; %s", name, tables.source.nearest(name))
            return
    if is_of_one_table(expression.root):
        deque(
            column_of(tables, expression.label, expression.root).selected_samples(tables.source), 0
        )
        return
    following = Following(tables, expression.root)
    for recording in tables.recordings:
        deque(following.judge(recording), 0)
    following.check_matched()
