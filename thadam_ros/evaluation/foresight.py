"""A pipeline's expressions in a bag: where its conditions fire, and whether they all fit."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.triggers import TriggerOptions
from thadam_ros.conversion.sources import SourceBag
from thadam_ros.evaluation.computed import column_of
from thadam_ros.evaluation.conditions import Finder, Following
from thadam_ros.evaluation.tables import Settings, Tables
from thadam_ros.incidents.bag_feed import Foreseen
from thadam_ros.incidents.conditions import changes_of, conditions_of, joined_tags, truth_of
from thadam_ros.incidents.triggers import EpisodeTurn, Firing
from thadam_ros.incidents.watch import describe_unfollowed
from thadam_ros.model.arrays import to_numpy
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.times import LATEST
from thadam_ros.signals.lasting import Turn
from thadam_ros.signals.parser import parse_expression
from thadam_ros.signals.syntax import Expression, SignalError, is_condition
from thadam_ros.source.places import Places
from thadam_ros.source.selection import Selection
from thadam_ros.source.source import Source
from thadam_ros.store.attachments import TagChange
from thadam_ros.tables.raw import RawSamples
from thadam_ros.timing.timeline import intersection

log = logging.getLogger(__name__)


@contextmanager
def tables_in(
    pipeline: Pipeline, bag: SourceBag, expressions: Sequence[Expression]
) -> Iterator[Tables]:
    """What some expressions read of a bag. A topic that the bag lacks has no samples."""
    config = bag.config
    folders = list(map(str, pipeline.paths(config.msg_dirs or ())))
    everything = {"topics": None, "exclude": [], "start": None, "end": None, "msg_dirs": folders}
    selection = Selection(start=config.start, end=config.end)
    with Source(
        Places([bag.files.path]), selection, config.model_copy(update=everything), bag=bag.files
    ) as source:
        tables = Tables(source, Settings(), allows_absence=True)
        tables.load(expressions)
        yield tables


def foresee(pipeline: Pipeline, bag: SourceBag) -> Foreseen:
    """A trigger fires where `find` has a span, and a tag has the values that `export` gives."""
    triggers = [(own, parse_expression(text)) for own, text in conditions_of(pipeline)]
    tags = {key: parse_expression(text) for key, text in joined_tags(pipeline).items()}
    firings: list[tuple[int, Firing]] = []
    turns: list[tuple[int, EpisodeTurn]] = []
    changes: list[tuple[int, TagChange]] = []
    problems: list[str] = []

    @contextmanager
    def following(name: str, expression: Expression) -> Iterator[None]:
        for topic in {own.source.text for own in expression.signals if tables.is_silent(own)}:
            log.warning("%s has no messages on %s, for %s", bag.files.path, topic, name)
        try:
            yield
        except ThadamError as error:
            problems.append(describe_unfollowed(name, error.line))

    with tables_in(pipeline, bag, [*(own for _, own in triggers), *tags.values()]) as tables:
        for trigger, condition in triggers:
            with following(f"the trigger {trigger.id}", condition):
                finder = Finder(tables, condition)
                if trigger.during:
                    turns += _turns(tables, finder, trigger)
                else:
                    firings += _firings(tables, finder, trigger)
                try:
                    finder.check_matched()
                except SignalError as error:
                    log.warning("the trigger %s never had a sample: %s", trigger.id, error.line)
        for key, expression in tags.items():
            with following(f"the tag {key}", expression):
                follow = _truths if is_condition(expression.root) else _changes
                changes += follow(tables, key, expression)
    return Foreseen(firings, turns, changes, problems)


def _firings(
    tables: Tables, finder: Finder, trigger: TriggerOptions
) -> Iterator[tuple[int, Firing]]:
    hold = trigger.hold
    for recording in tables.recordings:
        timeline = tables.source.spans[recording].timeline
        for found in finder.spans(recording, hold):
            for time in (found.starts + hold)[found.ends - found.starts >= hold].tolist():
                yield timeline.pass_of(time), (trigger.id, timeline.log_time(time))


def _turns(
    tables: Tables, finder: Finder, trigger: TriggerOptions
) -> Iterator[tuple[int, EpisodeTurn]]:
    """An episode that a reset of the log clock or the selection cuts lacks its start or its end."""
    for recording in tables.recordings:
        timeline, stretches = tables.source.spans[recording]
        starts = [run.start for run in timeline.runs if run.cause == "log time"]
        passes = [(a, b - 1) for a, b in pairwise([-LATEST, *starts, LATEST])]
        for begun, ended in finder.episodes(recording, trigger.hold):
            held = [(begun.time, ended.time)]
            for first, last in intersection(intersection(passes, stretches), held):
                doubt = begun.doubt if first == begun.time else LATEST
                turns = [Turn(timeline.log_time(first), True, doubt)]
                if last == ended.time < LATEST:
                    turns.append(ended._replace(time=timeline.log_time(last)))
                yield from ((timeline.pass_of(first), (trigger.id, turn)) for turn in turns)


def _truths(tables: Tables, key: str, condition: Expression) -> Iterator[tuple[int, TagChange]]:
    following = Following(tables, condition.root)
    for recording in tables.recordings:
        timeline = tables.source.spans[recording].timeline
        for judged in following.judge(recording):
            for change in changes_of(key, truth_of(judged, judged.times)):
                steady = change.log_time
                yield timeline.pass_of(steady), change._replace(log_time=timeline.log_time(steady))


def _changes(tables: Tables, key: str, expression: Expression) -> Iterator[tuple[int, TagChange]]:
    if any(map(tables.is_silent, expression.signals)):
        return
    column = column_of(tables, expression.label, expression.root)
    for part, members in column.selected_samples(tables.source):
        timeline = tables.source.spans[part.recording].timeline
        times = part.run.log_times(part.steady_times)
        samples = RawSamples(times, to_numpy(part.rows["_position"]), members, part.rows.select([]))
        for change in changes_of(key, samples):
            yield timeline.pass_of(part.run.start), change
