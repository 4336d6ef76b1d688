"""Which bags a command or a pipeline asks for and how, and what can be known before it runs."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles
from thadam_ros.bags.recordings import find_all_bags
from thadam_ros.bags.split import BagContents
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.sources import BagConfig, BagSource, LiveSource
from thadam_ros.config.tables import TablePlan
from thadam_ros.conversion.jobs import Workers, bag_definitions
from thadam_ros.conversion.projection import Projection
from thadam_ros.generate.sampling import DEFAULT_DISTRO, TopicSample, sample_bag
from thadam_ros.generate.variants import why_left_out
from thadam_ros.messages.codecs import TYPED, decoder_for, message_type
from thadam_ros.messages.definitions import Definitions
from thadam_ros.model.batch import Channel
from thadam_ros.model.counts import Control
from thadam_ros.model.errors import Checks, Problem, UnreadableError, UsageError, suggest
from thadam_ros.model.options import Filters, MomentLike, Paths, are_reversed, checked, listed
from thadam_ros.model.topics import matches
from thadam_ros.store.catalog import reading_catalog
from thadam_ros.store.folder import DataFolder
from thadam_ros.tables.table_set import MAX_HELD_BYTES
from thadam_ros.timing.moments import check_moments

if TYPE_CHECKING:
    from thadam_ros.incidents.bag_feed import Foreseen

log = logging.getLogger(__name__)

DESK_MIN_FREE_DISK = "64MiB"
_BASE_BYTES = 160 * 2**20
"""The interpreter, the libraries, and the batches in hand."""


@dataclass(frozen=True)
class ConvertOptions:
    """A run's settings beyond its pipeline. The keys given in `bag` override a source's own."""

    bag: BagConfig = field(default_factory=BagConfig)
    overwrite: bool = False
    workers: Workers = field(default_factory=Workers)
    control: Control = field(default_factory=Control)
    tags: Mapping[str, str] = field(default_factory=dict)
    node_id: str | None = None
    surveys: bool = False
    """Whether to take note of the times of all that a bag has, for a question."""
    projections: Mapping[BagFiles, Projection] = field(default_factory=dict)
    """For a question, what is left out of each bag's tables."""
    warns_of_flags: bool = True
    """Whether to say so when most rows of a table are flagged. A check has findings for that."""
    foresee: Callable[[Pipeline, SourceBag], Foreseen] | None = None
    """Finds what a pipeline's conditions give in a bag. It is a question, so a caller gives it."""


def overridden(config: BagConfig, overrides: BagConfig) -> BagConfig:
    """`config` with the keys that `overrides` was given."""
    given = {key: getattr(overrides, key) for key in overrides.model_fields_set}
    return config.model_copy(update=given)


def bag_config(
    *,
    topics: Filters = None,
    exclude: Filters = None,
    start: MomentLike | None = None,
    end: MomentLike | None = None,
    msg_dirs: Paths = (),
    distro: str | None = None,
) -> BagConfig:
    """A bag source's config with only the keys that were given. Raises UsageError."""
    folders = [os.path.abspath(folder) for folder in listed(msg_dirs)]
    for folder in folders:
        if not os.path.isdir(folder):
            raise UsageError(f"the folder of definitions {folder} does not exist")
    keys = {
        "topics": None if topics is None else listed(topics),
        "exclude": None if exclude is None else listed(exclude),
        "start": start,
        "end": end,
        "msg_dirs": folders or None,
        "distro": distro,
    }
    config = checked(BagConfig, keys)
    if are_reversed(config.start, config.end):
        raise UsageError("the start is after the end; swap them")
    return config


class SourceBag(NamedTuple):
    """A bag, with the id and the settings of the source that it stands for."""

    source: str
    config: BagConfig
    files: BagFiles


@dataclass
class BagSamples:
    """What sampling found in some bags."""

    topics: list[TopicSample] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    sound: dict[BagFiles, Bag] = field(default_factory=dict)
    """Each bag that had no problem, so that it need not be looked through again."""
    left_out: dict[BagFiles, dict[str, Problem]] = field(default_factory=dict)
    """For each bag, the topics that can have no dataset."""
    originals: dict[BagFiles, BagFiles] = field(default_factory=dict)
    """For each bag that a conversion has skipped, the one that it is a copy of."""

    def open(self, files: BagFiles, reader: str) -> Bag:
        """The bag that was sampled, if it will do, and else a new one."""
        bag = self.sound.get(files)
        return bag if bag and bag.reader == reader and not bag.problems else Bag(files, reader)

    def all_problems(self) -> list[Problem]:
        """Its `problems`, and then the topics that are left out, each with its bag's path."""
        by_bag = [(files.path, own.values()) for files, own in self.left_out.items()]
        return [*self.problems, *(replace(one, path=path) for path, own in by_bag for one in own)]


def converted_splits(data_dir: Path, options: ConvertOptions) -> list[tuple[str, ...]]:
    """The splits of each recording whose files must stay grouped as they were converted."""
    with reading_catalog(data_dir) as catalog:
        if catalog is None or options.overwrite:
            return []
        return [recording.splits for recording in catalog.recordings().values()]


def converted_epochs(folder: DataFolder, options: ConvertOptions) -> set[str]:
    """The recordings whose rows are to stay as they are."""
    return set() if options.overwrite else {key.epoch for key in folder.catalog.checkpoints()}


def source_bags(
    pipeline: Pipeline,
    bags: Sequence[Path],
    overrides: BagConfig,
    converted: Collection[Collection[str]] = (),
) -> list[SourceBag]:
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
        found += [SourceBag(source.id, config, files) for files in find_all_bags(paths, converted)]
    return found


def sample_bags(
    bags: Iterable[Bag],
    config: BagConfig,
    base: Path,
    control: Control | None = None,
    converted: Collection[str] = (),
) -> BagSamples:
    """Samples of the selected channels. Folders of definitions are relative to `base`.

    Those from a recording whose epoch is in `converted` say so.
    """
    stop = (control or Control()).stop
    samples = BagSamples()
    topics = set()
    for bag in bags:
        files = bag.files
        if stop.is_set():
            return samples
        with bag:
            definitions = bag_definitions(bag, config, base)
            if definitions.distro not in (config.distro, bag.distro, DEFAULT_DISTRO):
                log.info("%s names no distro, and fits %s best", files.path, definitions.distro)
            found = sample_bag(bag, definitions, lambda c: config.selects(c.topic), stop.is_set)
            for sample in found:
                sample.is_converted = bag.id.epoch.hex() in converted
                if problem := why_left_out(sample):
                    samples.left_out.setdefault(files, {})[sample.channel.topic] = problem
            samples.topics += found
            samples.problems += bag.problems
            if not bag.problems:
                samples.sound[files] = bag
            topics |= {channel.topic for channel in bag.contents.counts}
    for pattern in config.topics or ():
        if topics and not any(matches(pattern, topic) for topic in topics):
            log.warning("no topic matches %s; %s", pattern, suggest(pattern, sorted(topics)))
    return samples


def check_times(config: BagConfig, bags: Iterable[BagContents]) -> None:
    """Refuse a `start` or an `end` that none of these bags can have as a log time."""
    if isinstance(config.start, int) or isinstance(config.end, int):
        spans = [(own.start, own.end or 0) for own in bags if own.start is not None]
        check_moments(config.start, config.end, spans)


def check_outside(data_dir: Path, recordings: Iterable[BagFiles]) -> None:
    """Refuse a data folder that would be written inside one of the bags."""
    for files in recordings:
        if files.path.is_dir() and data_dir.resolve().is_relative_to(files.path.resolve()):
            raise UsageError(
                f"{data_dir} is inside the bag {files.path}; choose a folder outside it"
            )


def memory_estimate(pipeline: Pipeline) -> int:
    """About how many bytes the pipeline takes while it runs."""
    held = sum(table.sink.config.row_group_bytes for table in pipeline.tables)
    state = sum(table.state_bytes for table in pipeline.tables)
    return _BASE_BYTES + 2 * min(held, MAX_HELD_BYTES) + state


def check_against_bag(path: Path, pipeline: Pipeline, checks: Checks) -> None:
    """Report each dataset that cannot read the types that its topics have in a bag."""
    for source, config, files in source_bags(pipeline, [path], BagConfig()):
        with Bag(files, config.reader) as bag:
            definitions = bag_definitions(bag, config, pipeline.base)
            channels = [channel for channel in bag.contents.counts if config.selects(channel.topic)]
        for problem in bag.problems:
            log.warning("%s", problem)
        tables = {table.id: table for table in pipeline.tables_of(source)}
        for i, dataset in enumerate(pipeline.options.datasets):
            if dataset.id in tables:
                _check_dataset(tables[dataset.id], channels, definitions, checks.at("datasets", i))


def _check_dataset(
    table: TablePlan, channels: Sequence[Channel], definitions: Definitions, checks: Checks
) -> None:
    dataset = table.dataset
    options = dataset.options
    pattern = options.match.topic
    matched = [channel for channel in channels if options.match.accepts(channel.topic)]
    if not matched:
        remedy = suggest(pattern, (channel.topic for channel in channels))
        log.warning("%s: no topic of the bag matches %s; %s", options.id, pattern, remedy)
    for channel in filter(table.takes, matched):
        try:
            decoder_for(channel, options.decode, definitions)
        except UnreadableError as error:
            checks.at("match").error(f"{channel.topic} cannot be read: {error}")
            continue
        if options.decode == TYPED and (message := message_type(channel, definitions)):
            dataset.check_against(message, checks)
