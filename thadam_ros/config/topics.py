"""Which ROS topics a pipeline wants, and for what."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from thadam_ros.bags.latched import is_latched
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig, LiveConfig, LiveTopic, MqttSource
from thadam_ros.messages.types import is_bulky
from thadam_ros.model.batch import Channel
from thadam_ros.model.topics import PARAMETERS_TOPIC, has_wildcard, matches, matches_any
from thadam_ros.signals.mixing import names_own_status
from thadam_ros.signals.statistics import sources_of
from thadam_ros.signals.syntax import Expression, Signal
from thadam_ros.wal.received import Route

log = logging.getLogger(__name__)

_EVERYTHING = ("#", "/#")
LOG_TOPIC = "/rosout"
"""It is latched, but holds no state that later messages depend on."""
DIAGNOSTICS = "/diagnostics"


class TopicSelection:
    """The topics of one source. With no pipeline, they are just those that its config selects."""

    def __init__(
        self, config: LiveConfig, pipeline: Pipeline | None = None, source: str = ""
    ) -> None:
        self._config = config
        tables = pipeline.tables_of(source) if pipeline else []
        tables = [table for table in tables if table.match.topic != PARAMETERS_TOPIC]
        self._matched = [table.match.topic for table in tables]
        listed = [topic.name for topic in config.topics or ()]
        self._for_tables = _exact([*listed, *self._matched])
        if listed:
            self._filters = listed
        elif config.auto_datasets:
            self._filters = ["#"]
        else:
            self._filters = self._matched
        triggers = pipeline.options.triggers if pipeline else []
        self._for_incidents = [name for trigger in triggers for name in trigger.topics or ()]
        self._followed = _followed_topics(pipeline) if pipeline else []
        self._timed = _timed_topics(pipeline) if pipeline else []
        declared = [t.match.topic for t in tables if pipeline and t.id not in pipeline.generated]
        of_tables = [name for name in _exact([*listed, *declared]) if config.selects(_rooted(name))]
        others = [*_exact(self._for_incidents), *self._followed, *self._timed]
        of_ros = [name for name in others if pipeline and not _is_of_mqtt(name, pipeline)]
        self.named = list(dict.fromkeys(map(_rooted, [*of_tables, *of_ros])))
        """The topics that the user has asked for by their own names, and not by wildcards."""
        signals = _signals((pipeline.followed | pipeline.judged).values()) if pipeline else []
        is_asked_for = DIAGNOSTICS in map(_rooted, [*of_tables, *_exact(self._for_incidents)])
        self.keeps_own_diagnostics = is_asked_for or any(map(names_own_status, signals))
        self.stored = (set(declared), set(self._for_incidents), set(self._followed))
        """The filters that, with its config, decide which topics are stored."""

    def names(self, topic: str) -> bool:
        """Whether the topic is asked for by its own name, or has a dataset already."""
        return topic in self.named or matches_any(self._for_tables, topic)

    def may_want(self, topic: str) -> bool:
        """Whether a topic is wanted, unless it is bulky. It logs why, if its name alone says no."""
        if self.route(topic, ""):
            return True
        if matches_any(self._filters, topic) and not matches_any(self._config.exclude, topic):
            log.info(
                "%s is skipped: it is internal to ROS; list it under topics to capture it", topic
            )
        return False

    def route(self, topic: str, type_name: str) -> Route | None:
        """Where a topic's messages go, or None if it is not wanted."""
        if self._is_for_tables(topic, type_name) or matches_any(self._followed, topic):
            return Route.WAL
        if self._is_asked_for(self._for_incidents, topic, type_name):
            return Route.RING
        return Route.NOWHERE if matches_any(self._timed, topic) else None

    def is_only_followed(self, channel: Channel) -> bool:
        """Whether a channel is in the WAL for a trigger or a tag, and for no table."""
        is_followed = matches_any(self._followed, channel.topic)
        return is_followed and not self._is_for_tables(channel.topic, channel.type_name)

    def _is_for_tables(self, topic: str, type_name: str) -> bool:
        if not matches_any(self._filters, topic) or matches_any(self._config.exclude, topic):
            return False
        if matches_any(self._for_tables, topic):
            return True
        is_status = self._config.auto_datasets and topic.endswith("/_action/status")
        keeps_bulky = self._config.with_blobs or matches_any(self._matched, topic)
        return (is_status or not _is_internal(topic)) and (keeps_bulky or not is_bulky(type_name))

    def _is_asked_for(self, filters: Sequence[str], topic: str, type_name: str) -> bool:
        """Whether an incident's `topics` want one that no table does. `#` alone takes no images."""
        if matches_any(_exact(filters), topic):
            return True
        if _is_internal(topic) or matches_any(self._config.exclude, topic):
            return False
        narrow = [name for name in filters if name not in _EVERYTHING]
        return matches_any(narrow if is_bulky(type_name) else filters, topic)

    def is_in_incident(self, filters: Sequence[str] | None, channel: Channel, route: Route) -> bool:
        """Whether an incident with these `topics` has a channel that is stored on this route."""
        if is_latched(channel) and channel.topic != LOG_TOPIC:
            return True
        if route is Route.WAL:
            return filters is None or matches_any(filters, channel.topic)
        return self._is_asked_for(filters or (), channel.topic, channel.type_name)

    def settings(self, topic: str) -> LiveTopic:
        """The entry that names the topic, or else the first whose filter covers it."""
        entries = [entry for entry in self._config.topics or () if matches(entry.name, topic)]
        return min(entries, key=lambda entry: has_wildcard(entry.name), default=LiveTopic(name="#"))


def live_selection(pipeline: Pipeline) -> TopicSelection:
    """The topics of a pipeline's `ros2_live` source. With no such source, there are none."""
    source = pipeline.ros_source
    return (
        TopicSelection(source.config, pipeline, source.id)
        if source
        else TopicSelection(LiveConfig())
    )


def bag_selection(pipeline: Pipeline, source: str, config: BagConfig) -> TopicSelection:
    """The topics that a node would have captured, of a bag that stands for this source."""
    topics = [LiveTopic(name=name) for name in config.topics or ()] or None
    live = pipeline.sources[source].config
    given = live if isinstance(live, LiveConfig) else LiveConfig(with_blobs=True)
    chosen = given.model_copy(update={"topics": topics, "exclude": config.exclude})
    return TopicSelection(chosen, pipeline, source)


def _exact(filters: Sequence[str]) -> list[str]:
    return [name for name in filters if not has_wildcard(name)]


def _rooted(name: str) -> str:
    return "/" + name.removeprefix("/")


def _is_internal(topic: str) -> bool:
    return "/_" in topic or topic == "/parameter_events"


def _followed_topics(pipeline: Pipeline) -> list[str]:
    """Those whose values triggers and tags follow, which a crash must not make them miss."""
    return [name for signal in _signals(pipeline.followed.values()) for name in sources_of(signal)]


def _signals(expressions: Iterable[Expression]) -> list[Signal]:
    return [signal for own in expressions for signal in own.signals]


def _timed_topics(pipeline: Pipeline) -> list[str]:
    """Those that are only judged as they arrive."""
    options = pipeline.options
    topics = [trigger.when.topic for trigger in options.triggers if trigger.when]
    topics += [rule.topic for rule in options.expect]
    datasets = {dataset.id for dataset in options.datasets}
    for signal in _signals(pipeline.judged.values()):
        topics += [name for name in sources_of(signal) if name not in datasets]
    return list(filter(None, topics))


def _is_of_mqtt(name: str, pipeline: Pipeline) -> bool:
    sources = [id for id, source in pipeline.sources.items() if isinstance(source, MqttSource)]
    if sources and not name.startswith("/"):
        return True
    return any(table.match.topic == name for id in sources for table in pipeline.tables_of(id))
