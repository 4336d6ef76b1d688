"""What every reading command reads: a bag, a data folder, or a folder of either.

The topics that are needed of a bag are converted into a scratch data folder. So there is one way to
answer each question, and a bag cannot give another answer than its converted folder.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import BagFiles
from thadam_ros.bags.grouping import find_bags
from thadam_ros.config.sources import BagConfig
from thadam_ros.conversion.generated import convert_found
from thadam_ros.generate.proposals import GenerationOptions, dataset_stem
from thadam_ros.model.arrays import Mask, keep_rows, nanoseconds
from thadam_ros.model.errors import IncompleteError, UsageError, suggest
from thadam_ros.source.folders import data_folders, is_data_folder, united_tables
from thadam_ros.source.selection import Selection, Span, tagged_stretches, tags_table
from thadam_ros.store.reader import (
    RecordingInfo,
    recording_of,
    recordings_in,
)
from thadam_ros.store.records import INCIDENTS
from thadam_ros.store.status import is_node_running
from thadam_ros.store.tables import (
    StoredTable,
    matching_tables,
    only_table,
    open_file,
)
from thadam_ros.store.unfinished import Unfinished, unfinished_work
from thadam_ros.system.scratch import scratch_folder

log = logging.getLogger(__name__)

_ID_SUFFIX = r"(_[0-9a-f]{4}|_[A-Z]\w*)*"
"""What a generated id has after its topic's name, if that name was taken or its type changed."""

TopicTest = Callable[[str], bool]


class Source:
    """A source and a selection of it. Call `load` once, and close it when the answer is written."""

    def __init__(
        self,
        path: Path,
        selection: Selection,
        definitions: BagConfig,
        scratch_in: Path | None = None,
    ) -> None:
        self.path = path
        self.selection = selection
        self.roots: list[Path] = []
        """The data folders that hold its tables."""
        self.is_bags = False
        self.tables: list[StoredTable] = []
        self.recordings: list[RecordingInfo] = []
        self.spans: dict[str, Span] = {}
        """What is selected of each selected recording, by its name."""
        self.problems: list[str] = []
        """What it needed and could not read."""
        self.unfinished: list[str] = []
        """Those of `problems` that finishing some work would cure."""
        self.unconverted: list[RecordingInfo] = []
        """The bags that gave no table at all."""
        self._definitions = definitions
        self._scratch_in = scratch_in
        self._topics: list[str] = []
        self._left_out: dict[str, str] = {}
        self._cleanup = ExitStack()

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @cached_property
    def scratch(self) -> Path:
        """A folder that is removed when the source is closed."""
        return self._cleanup.enter_context(scratch_folder(self._scratch_in))

    def load(self, is_needed: TopicTest, with_blobs: bool = False, is_judged: bool = False) -> None:
        """Find its tables and recordings. Of a bag, only the needed topics get tables.

        If it `is_judged`, a damaged file is one more problem, where it would be an error.
        """
        self.roots = data_folders(self.path)
        if not self.roots:
            self._convert(is_needed, with_blobs)
        # Before the files are listed, so that work which ends meanwhile is not taken as seen.
        left = [] if self.is_bags else [own for r in self.roots for own in unfinished_work(r)]
        checks_files = is_judged and not self.is_bags
        self.tables = united_tables(
            self.roots, is_needed, damaged=self.problems if checks_files else None
        )
        self.recordings = self.selection.chosen(recordings_in(self.roots, self.tables))
        self._note_unfinished(left)
        epochs = {info.epoch for info in self.recordings}
        self.unconverted = [info for info in self.unconverted if info.epoch not in epochs]
        self.spans = {info.name: self.selection.span_of(info) for info in self.recordings}
        if self.selection.tags:
            tagged = tagged_stretches(tags_table(self.roots), self.recordings, self.selection.tags)
            self.spans = {
                name: self.spans[name]._replace(tagged=own) for name, own in tagged.items()
            }
            self.recordings = [info for info in self.recordings if info.name in tagged]
        self.problems += [problem for info in self.recordings for problem in info.problems]
        if self.selection.limits_recordings:
            self.tables = [self._narrowed(table) for table in self.tables]
        self._left_out = {
            topic: line for info in self.recordings for topic, line in info.left_out.items()
        } | self._left_out
        self.problems += [line for topic, line in self._left_out.items() if is_needed(topic)]

    def _note_unfinished(self, left: Sequence[Unfinished]) -> None:
        epochs = {info.epoch for info in self.recordings}
        self.unfinished = [own.message for own in left if own.epoch is None or own.epoch in epochs]
        self.problems += self.unfinished
        for info in self.recordings:
            info.is_unfinished = any(own.epoch == info.epoch for own in left)
        for root in filter(is_node_running, self.roots):
            log.info("a node is writing to %s; its last minutes are not in files yet", root)

    def _convert(self, is_needed: TopicTest, with_blobs: bool) -> None:
        root = self.scratch / "tables"
        root.mkdir()
        self.roots = [root]
        self.is_bags = True
        bags = self._chosen_bags([bag for bag in find_bags(self.path) if not self._is_kept(bag)])
        topics = set()
        for files in bags:
            with Bag(files) as bag:
                topics |= {channel.topic for channel in bag.contents.counts}
                self.unconverted.append(replace(_describe(bag), root=root))
            self.problems += bag.problems
        self._topics = sorted(topics)
        # Topics that share an id go together, so that each gets the id that it always gets.
        stems = {dataset_stem(topic).lower() for topic in topics if is_needed(topic)}
        needed = [topic for topic in self._topics if dataset_stem(topic).lower() in stems]
        if not needed:
            return
        everything = len(needed) == len(topics)
        config = self._definitions.model_copy(update={} if everything else {"topics": needed})
        with _without_notes():
            samples = convert_found(bags, root, GenerationOptions(with_blobs), config)
        self.problems += samples.problems
        for files, info in zip(bags, self.unconverted, strict=True):
            info.left_out = samples.left_out.get(files, {})
        self._left_out = {
            t: line for lines in samples.left_out.values() for t, line in lines.items()
        }

    def _is_kept(self, bag: BagFiles) -> bool:
        """Whether a bag is an incident or a snapshot of some data folder under the source."""
        top = Path(os.path.abspath(self.path))
        return any(
            folder.name in (INCIDENTS, "snapshots") and is_data_folder(folder.parent)
            for folder in bag.path.parents
            if folder.parent.is_relative_to(top)
        )

    def _chosen_bags(self, bags: Sequence[BagFiles]) -> list[BagFiles]:
        if not self.selection.recordings:
            return list(bags)
        infos = [RecordingInfo(Bag(files).id.name, path=files.path) for files in bags]
        chosen = self.selection.chosen(infos)
        return [files for files, info in zip(bags, infos, strict=True) if info in chosen]

    def _narrowed(self, table: StoredTable) -> StoredTable:
        """A table with only the selected recordings' files, and still with its newest schema."""
        versions = []
        for version in table.versions:
            own = [p for p in version.files if recording_of(open_file(p).metadata) in self.spans]
            versions.append(version.with_files(own))
        return replace(table, versions=versions)

    def load_named(self, names: Collection[str], with_blobs: bool = False) -> None:
        """`load` what these topics and dataset ids name."""
        self.load(lambda topic: any(names_topic(name, topic) for name in names), with_blobs)

    def table(self, name: str) -> StoredTable:
        """The table of a topic or a dataset id. Raises, with the nearest name, if there is none."""
        if found := matching_tables(self.tables, name):
            return only_table(found, name)
        for topic, line in self._left_out.items():
            if names_topic(name, topic):
                raise IncompleteError(line)
        if not (self.tables or self._topics) and self.problems:
            raise IncompleteError("\n".join(dict.fromkeys(self.problems)))
        raise UsageError(f"there is no topic or dataset {name!r} with rows; {self.nearest(name)}")

    def nearest(self, name: str) -> str:
        """A remedy for a name that is no topic's and no dataset's."""
        if name.startswith("/"):
            topics = {topic for table in self.tables for topic in table.first_topics}
            return suggest(name, sorted({*topics, *self._topics}))
        ids = {table.dataset for table in self.tables}
        return suggest(name, sorted({*ids, *map(dataset_stem, self._topics)}))

    def is_selected(self, rows: pa.RecordBatch) -> Mask:
        """Which rows are in the selection. They must all be of one recording, as a file's are."""
        span = self.spans.get(rows["_recording"][0].as_py()) if len(rows) else None
        if span is None:
            return np.zeros(len(rows), bool)
        return span.holds(nanoseconds(rows["_log_time"]))

    def selected_rows(self, table: StoredTable, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns of a table's selected rows, with `_recording` and `_log_time`."""
        for rows in table.batches(list(dict.fromkeys([*names, "_recording", "_log_time"]))):
            if len(selected := keep_rows(rows, self.is_selected(rows))):
                yield selected


def _describe(bag: Bag) -> RecordingInfo:
    contents = bag.contents
    return RecordingInfo(
        bag.id.name,
        contents.start,
        contents.end,
        bag.id.epoch.hex(),
        bag.files.path,
        messages=contents.counts.total(),
        problems=bag.problems,
        empty_topics=contents.empty_topics,
    )


def names_topic(name: str, topic: str) -> bool:
    """Whether a name may be a topic's, or that of a dataset generated for it."""
    stem = dataset_stem(topic).lower()
    id = name.lower().removeprefix("parquet/")
    suffix = name.removeprefix("parquet/")[len(stem) :] if id.startswith(stem) else "/"
    return dataset_stem(name).lower() == stem or bool(re.fullmatch(_ID_SUFFIX, suffix))


@contextmanager
def _without_notes() -> Iterator[None]:
    """Silence what conversion says of a pipeline that the user never sees."""
    logger = logging.getLogger("thadam_ros")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)
