"""Finding the bags that a pipeline is to read, and looking into them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles, find_bags
from thadam_ros.bags.split import BagContents
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig, BagSource, LiveSource
from thadam_ros.engine.offline.jobs import bag_definitions
from thadam_ros.engine.offline.options import overridden
from thadam_ros.generate.sampling import TopicSample, sample_bag
from thadam_ros.model.errors import UsageError, suggest
from thadam_ros.model.topics import matches

log = logging.getLogger(__name__)


class SourceBag(NamedTuple):
    """A bag, with the id and the settings of the source that it stands for."""

    source: str
    config: BagConfig
    files: BagFiles


@dataclass
class BagSamples:
    """What sampling found in some bags."""

    topics: list[TopicSample] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    contents: dict[BagFiles, BagContents] = field(default_factory=dict)
    """Of each bag that had no problem, so that it need not be looked through again."""


def source_bags(pipeline: Pipeline, bags: Sequence[Path], overrides: BagConfig) -> list[SourceBag]:
    """The recordings of each bag source. `bags`, if any, stand in for every ROS source."""
    found = []
    for source in pipeline.options.sources:
        if isinstance(source, LiveSource) and bags:
            live = source.config
            topics = [topic.name for topic in live.topics] if live.topics else None
            config = BagConfig(topics=topics, exclude=live.exclude, msg_dirs=live.msg_dirs)
        elif isinstance(source, BagSource):
            config = source.config
        else:
            continue
        paths = bags or pipeline.paths(config.paths)
        if not paths:
            raise UsageError(f"the source {source.id} has no paths; add some, or give --bag")
        config = overridden(config, overrides)
        found += [
            SourceBag(source.id, config, files) for path in paths for files in find_bags(path)
        ]
    return found


def sample_bags(recordings: Sequence[BagFiles], config: BagConfig, base: Path) -> BagSamples:
    """Samples of the selected channels. Folders of definitions are relative to `base`."""
    samples = BagSamples()
    topics = set()
    for files in recordings:
        with Bag(files, config.reader) as bag:
            definitions = bag_definitions(bag, config, base)
            samples.topics += sample_bag(bag, definitions, lambda c: config.selects(c.topic))
            samples.problems += bag.problems
            if not bag.problems:
                samples.contents[files] = bag.contents
            topics |= {channel.topic for channel in bag.contents.counts}
    for pattern in config.topics or ():
        if topics and not any(matches(pattern, topic) for topic in topics):
            log.warning("no topic matches %s; %s", pattern, suggest(pattern, sorted(topics)))
    return samples


def check_outside(data_dir: Path, recordings: Iterable[BagFiles]) -> None:
    """Refuse a data folder that would be written inside one of the bags."""
    for files in recordings:
        if files.path.is_dir() and data_dir.resolve().is_relative_to(files.path.resolve()):
            raise UsageError(
                f"{data_dir} is inside the bag {files.path}; choose a folder outside it"
            )
