"""What every reading command reads: bags, data folders, and folders of those.

The topics that are needed of a bag are converted into a scratch data folder. So there is one way to
answer each question, and a bag cannot give another answer than its converted folder.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.copies import keeping_copies
from thadam_ros.bags.discovery import BagFiles
from thadam_ros.bags.recordings import bag_still_at
from thadam_ros.bags.survey import timeline_of_bag
from thadam_ros.config.sources import BagConfig
from thadam_ros.generate.proposals import dataset_stem
from thadam_ros.model.arrays import floats_of
from thadam_ros.model.batch import RecordingId
from thadam_ros.model.errors import Code, IncompleteError, Problem, UsageError, Warnings, suggest
from thadam_ros.model.facts import Origin, RecordingFacts
from thadam_ros.model.findings import some_of
from thadam_ros.model.times import LATEST
from thadam_ros.signals.fixes import have_fix
from thadam_ros.signals.shapes import TableShape
from thadam_ros.source.folders import (
    RecordingFiles,
    bags_at,
    leave_out_converted,
    recordings_in,
    united_tables,
)
from thadam_ros.source.needs import Needed, names_topic
from thadam_ros.source.places import Contents, Places
from thadam_ros.source.rows import TIMING_COLUMNS, RunRows, by_run, in_time_order
from thadam_ros.source.scratch_tables import convert_to_scratch
from thadam_ros.source.selection import Selection, Span, tagged_stretches
from thadam_ros.source.timelines import timeline_of
from thadam_ros.source.type_changes import describe_types, refuse_columns_of_one_type
from thadam_ros.store.attachments import Incident
from thadam_ros.store.reader import FolderReader, RecordingInfo, oldest_first
from thadam_ros.store.tables import StoredTable, matching_tables, only_table
from thadam_ros.store.unfinished import Unfinished
from thadam_ros.system.disk import Closing, Scratch
from thadam_ros.timing.timeline import Timeline, intersection

log = logging.getLogger(__name__)

_MAX_NAMED = 5


class Source(Closing):
    """A source and a selection of it. Call `load` once, and close it when the answer is written."""

    def __init__(
        self,
        places: Places,
        selection: Selection,
        definitions: BagConfig,
        scratch_in: Path | None = None,
        bag: BagFiles | None = None,
    ) -> None:
        """If it is one `bag` whose files are known, they are not looked for again."""
        self._bag = bag
        self.places = places
        self.contents = Contents([], places.paths)
        self.selection = selection
        self.folders: list[FolderReader] = []
        """The data folders that hold its tables."""
        self.has_bags = False
        self.tables: list[StoredTable] = []
        self.recordings: list[RecordingInfo] = []
        self.spans: dict[str, Span] = {}
        """What is selected of each selected recording, by its name."""
        self.problems: list[Problem] = []
        """What it needed and could not read."""
        self.unfinished: list[Problem] = []
        """Those of `problems` that finishing some work would cure."""
        self.unconverted: list[RecordingInfo] = []
        """The bags that gave no table at all."""
        self.copies: dict[Path, Path] = {}
        """For each bag that is not read, the one that it is a copy of."""
        self._bags: dict[str, Bag] = {}
        self.definitions = definitions
        self._scratch = Scratch(scratch_in)
        self._topics: list[str] = []
        self._left_out: dict[str, Problem] = {}
        self._files = RecordingFiles(())
        self._bag_timelines: dict[str, Timeline] = {}
        self._unread: Mapping[str, Collection[str]] = {}
        self._bag_names: dict[bytes, str] = {}
        """For each recording that a data folder has too, the name of its bag."""
        self.origin = cache(self._find_origin)
        """Gives a selected recording's GPS origin, if the source was loaded with its fixes."""
        self.tell = Warnings(level=logging.INFO)
        """Logs each note on how it is read once."""

    @property
    def title(self) -> str:
        """What a page calls it."""
        return Path(self.places.label).resolve().name

    def close(self) -> None:
        self._scratch.close()

    @property
    def scratch(self) -> Path:
        """A folder that is removed when the source is closed."""
        return self._scratch.path

    def load(self, needed: Needed, is_judged: bool = False) -> None:
        """Find its tables and recordings. Only the tables that are needed may be read.

        If it `is_judged`, a damaged file is one more problem, where it would be an error.
        """
        if not self._bag:
            self.contents = self.places.look(self._scratch, needed.of_episodes)
        self.has_bags = bool(self.contents.bag_paths)
        self.problems += self.contents.problems
        self.folders = self.contents.readers(self.selection, needed, self._scratch)
        # Before the files are listed, so that work which ends meanwhile is not taken as seen.
        left = [own for folder in self.folders for own in folder.unfinished()]
        damaged = self.problems if is_judged and self.folders else None
        chosen = self._convert(needed, is_judged) if self.has_bags else set()
        self.tables = united_tables(self.folders, needed.is_named, damaged=damaged)
        recordings = recordings_in(self.folders, self.tables)
        self._files = RecordingFiles(recordings)
        epochs = {info.epoch for info in recordings}
        self.unconverted = [info for info in self.unconverted if info.epoch not in epochs]
        if not self.has_bags:
            chosen = {info.name for info in self.selection.chosen(recordings)}
        self.recordings = [info for info in recordings if info.name in chosen]
        self._note_unfinished(left)
        self._select()
        for info in self.recordings:
            self.problems += [own for own in info.problems if own.code is Code.UNREAD]
        if self.selection.limits_recordings:
            self.tables = [self._files.narrowed(table, self.spans) for table in self.tables]
        self._left_out = {
            topic: why for info in self.recordings for topic, why in info.left_out.items()
        } | self._left_out
        self.problems += [why for topic, why in self._left_out.items() if needed.is_named(topic)]

    def _select(self) -> None:
        """Give each recording its timeline and its span, and drop those with no part selected."""
        selection = self.selection
        tables = self.tables_by_recording()
        timelines = {}
        for info in self.recordings:
            timeline = self._bag_timelines.get(info.epoch) or timeline_of(info, tables[info.name])
            timelines[info.name] = timeline
            if info.start is not None:
                info.start, info.end = map(timeline.log_time, (timeline.start, timeline.end))
        selection.check([timelines[own.name] for own in self.recordings if own.start is not None])
        for info in self.recordings:
            timeline = timelines[info.name]
            until = timeline.steady_at(*info.whole_until) if info.whole_until else LATEST
            if len(timeline.runs) >= min(selection.runs, default=1):
                self.spans[info.name] = selection.span_of(timeline, until)
        if selection.tags:
            chosen = {name: span.timeline for name, span in self.spans.items()}
            tagged = tagged_stretches(self.tags(), chosen, selection.tags)
            self.spans = {
                name: Span(chosen[name], intersection(own, self.spans[name].stretches))
                for name, own in tagged.items()
            }
        self.recordings = oldest_first(own for own in self.recordings if own.name in self.spans)

    @cached_property
    def _infos(self) -> dict[str, RecordingInfo]:
        return {info.name: info for info in self.recordings}

    def info(self, name: str) -> RecordingInfo:
        """A selected recording."""
        return self._infos[name]

    def span_of(self, info: RecordingInfo) -> Span:
        """What is selected of a recording, which may be one that gave no table."""
        if known := self.spans.get(info.name):
            return known
        bag = self._bags.get(info.epoch)
        if not bag:
            return self.selection.span_of(Timeline.between(info.start, info.end))
        if info.epoch not in self._bag_timelines:
            with bag:
                self._bag_timelines[info.epoch] = timeline_of_bag(bag)
        return self.selection.span_of(self._bag_timelines[info.epoch])

    def _note_unfinished(self, left: Sequence[Unfinished]) -> None:
        epochs = {info.epoch for info in self.recordings}
        self.unfinished = [own.problem for own in left if own.epoch is None or own.epoch in epochs]
        self.problems += self.unfinished
        for info in self.recordings:
            info.is_unfinished = any(own.epoch == info.epoch for own in left)

    @keeping_copies()
    def _convert(self, needed: Needed, is_judged: bool) -> set[str]:
        """Add a folder with the chosen bags' tables. Returns the names of all chosen recordings."""
        found = [
            Bag(own, self.definitions.reader)
            for own in ([self._bag] if self._bag else bags_at(self.contents.bag_paths))
        ]
        self._bag_names = leave_out_converted(self.folders, found)
        stored = [info for folder in self.folders for info in folder.recordings(folder.tables())]
        folder = FolderReader(self.scratch / "tables")
        folder.root.mkdir()
        folder.label = "the bags"
        infos = {bag: RecordingInfo(bag.id, folder, path=bag.files.path) for bag in found}
        chosen = {info.name for info in self.selection.chosen([*infos.values(), *stored])}
        if self.selection.recordings:
            self.folders = list(dict.fromkeys(own.folder for own in stored if own.name in chosen))
        self.folders.append(folder)
        bags = [bag for bag in found if bag.id.name in chosen]
        for bag in bags:
            with bag:
                self.unconverted.append(_with_contents(infos[bag], bag))
            self.problems += bag.problems
        channels = {channel for bag in bags for channel in bag.contents.counts}
        self._topics = sorted({channel.topic for channel in channels})
        # Topics that share an id go together, so that each gets the id that it always gets.
        stems = {dataset_stem(own.topic).lower() for own in filter(needed.takes_channel, channels)}
        topics = [topic for topic in self._topics if dataset_stem(topic).lower() in stems]
        if not topics:
            return chosen
        only = {} if topics == self._topics else {"topics": topics}
        config = self.definitions.model_copy(update=only)
        # A table that a data folder has too may give a signal other columns to read.
        asked = needed.in_full if stored else needed
        tables = convert_to_scratch(bags, folder.root, config, asked, self.selection, not is_judged)
        samples = tables.samples
        self.problems += tables.problems
        self._bag_timelines = tables.timelines
        self._unread = tables.unread
        for bag, info in zip(bags, self.unconverted, strict=True):
            left_out = samples.left_out.get(bag.files, {})
            info.problems += left_out.values()
            self._left_out |= left_out
        self.copies = {copy.path: original.path for copy, original in samples.originals.items()}
        read = [bag for bag in bags if bag.files not in samples.originals]
        self._bags = {bag.id.epoch.hex(): bag for bag in read}
        return chosen

    def is_bag(self, info: RecordingInfo) -> bool:
        """Whether a recording is read from its bag, and not from a data folder."""
        return info.epoch in self._bags

    def bag_of(self, info: RecordingInfo) -> Bag | None:
        """A recording's bag. That of a data folder's may have been moved or changed since."""
        return self._bags.get(info.epoch) or bag_still_at(info.path, info.epoch)

    def by_recording(self, table: StoredTable) -> dict[str, StoredTable]:
        """Each selected recording's files of a table, if it has any."""
        return self._files.divide(table, self.recordings)

    def tables_by_recording(self) -> dict[str, list[StoredTable]]:
        """Each selected recording's files, as tables of their own."""
        return self._files.divide_all(self.tables, self.recordings)

    def tags(self) -> pa.Table:
        """Every change of a tag, selected or not, with each recording's in order."""
        tags = pa.concat_tables(folder.tags() for folder in self.folders)
        names = tags["_recording"].to_pylist()
        own = [self._bag_names.get(RecordingId.named(name).key, name) for name in names]
        return tags.set_column(
            tags.schema.names.index("_recording"), "_recording", pa.array(own, pa.string())
        )

    def selects(self, incident: Incident) -> bool:
        """Whether an incident of a data folder is selected: by its tags, and by when it fired."""
        selection = self.selection
        if not (selection.limits_recordings or selection.limits_time):
            return True
        span = self.spans.get(incident.recording)
        if not span or (incident.tags is not None and not selection.has_tags(incident.tags)):
            return False
        stretches = (span if incident.tags is None else selection.span_of(span.timeline)).stretches
        fired = span.timeline.stretches_between(incident.fired, incident.fired)
        return bool(intersection(stretches, fired))

    @property
    def has_runs(self) -> bool:
        """Whether a selected recording has several runs."""
        return any(len(span.timeline.runs) > 1 for span in self.spans.values())

    @property
    def key_fields(self) -> list[tuple[str, pa.DataType]]:
        """The columns that tell an answer's recordings and runs apart, if there are several."""
        recording = [("_recording", pa.string())] if len(self.spans) > 1 else []
        return [*recording, *([("_run", pa.int64())] if self.has_runs else [])]

    def table(self, name: str) -> StoredTable:
        """The table of a topic or a dataset id. Raises, with the nearest name, if there is none."""
        if found := matching_tables(self.tables, name):
            table = only_table(found, name)
            if name == table.dataset and (others := self.other_types(table)):
                choices = " or ".join(own.name for own in (table, *others) if own.files)
                raise UsageError(f"{describe_types(table, others)}; write {choices}")
            return table
        for topic, why in self._left_out.items():
            if names_topic(name, topic):
                raise IncompleteError(why)
        if not (self.tables or self._topics) and self.problems:
            raise IncompleteError(*self.problems)
        raise UsageError(f"there is no topic or dataset {name!r} with rows; {self.nearest(name)}")

    def other_types(self, table: StoredTable) -> list[StoredTable]:
        """If a table has the bare name of its topic, those with that topic's other messages."""
        topic = next(iter(table.first_topics), "")
        if table.dataset != dataset_stem(topic):
            return []
        return [
            other
            for other in self.tables
            if other.files
            and other.dataset != table.dataset
            and names_topic(other.dataset, topic)
            and other.first_topics == table.first_topics
        ]

    def check_columns(self, table: StoredTable, names: Collection[str]) -> None:
        """Refuse to read only these columns, if a recording's messages have others instead."""
        if len(self.spans) > 1:
            refuse_columns_of_one_type(self.by_recording(table), names)

    def name_absent(self, table: StoredTable) -> None:
        """Name the selected recordings that an answer on this table's rows leaves out."""
        present = self.by_recording(table) if len(self.spans) > 1 else self.spans
        in_time = (
            own for own in self.recordings if own.start is None or self.spans[own.name].recorded
        )
        recordings = (*in_time, *self.unconverted)
        if absent := [own.name for own in recordings if own.name not in present]:
            warn_of_absence(table.dataset, absent)

    def nearest(self, name: str) -> str:
        """A remedy for a name that is no topic's and no dataset's."""
        unread = {*self._topics, *(own for folder in self.folders for own in folder.unread_topics)}
        if name.startswith("/"):
            known = {*unread, *(topic for table in self.tables for topic in table.first_topics)}
        else:
            known = {*map(dataset_stem, unread), *(table.dataset for table in self.tables)}
        return "it has no files here" if name in known else suggest(name, sorted(known))

    def runs(self, table: StoredTable, names: Sequence[str]) -> Iterator[RunRows]:
        """These columns of all of a table's rows in the selected recordings, in order of time."""
        names = list(dict.fromkeys([*names, *TIMING_COLUMNS]))
        assert set(names).isdisjoint(self._unread.get(table.dataset, ())), "not all were `Needed`"
        for recording, own in self.by_recording(table).items():
            span = self.spans[recording]
            facts = RecordingFacts(
                partial(self.origin, recording), tuple, partial(getattr, own, "constants")
            )
            for rows in in_time_order(own.batches, names, span, lambda: self.scratch):
                yield from by_run(recording, span, rows, facts) if len(rows) else ()

    def selected_runs(self, table: StoredTable, names: Sequence[str]) -> Iterator[RunRows]:
        """Those of `runs` that are selected."""
        for part in self.runs(table, names):
            if len((own := part.keep(self.spans[part.recording].holds(part.steady_times))).rows):
                yield own

    @cached_property
    def _fix_tables(self) -> list[tuple[dict[str, StoredTable], TableShape]]:
        shapes = ((table, TableShape(table.schema)) for table in self.tables)
        return [
            (self.by_recording(table), shape)
            for table, shape in shapes
            if shape.fix and "altitude" in table.schema.names
        ]

    def _find_origin(self, recording: str) -> Origin | None:
        """The first real fix on any of a recording's topics."""
        firsts = []
        for tables, shape in self._fix_tables:
            names = ["altitude", *shape.fix]
            for part in self.runs(tables[recording], names) if recording in tables else ():
                altitude, latitude, longitude = (floats_of(part.rows[name]) for name in names[:3])
                status = shape.fix_status(part.rows)
                if len(real := np.flatnonzero(have_fix(latitude, longitude, status))):
                    row = real[0]
                    when = part.steady_times[row], part.rows["_position"][row].as_py()
                    firsts.append((when, [latitude[row], longitude[row], altitude[row]]))
                    break
        return min(firsts)[1] if firsts else None


def warn_of_absence(what: str, recordings: Sequence[str]) -> None:
    """Name the recordings that have no rows of something."""
    log.warning("%s has no rows from %s", what, some_of(recordings, _MAX_NAMED))


def _with_contents(info: RecordingInfo, bag: Bag) -> RecordingInfo:
    contents = bag.contents
    info = replace(info, start=contents.start, end=contents.end, messages=contents.counts.total())
    return replace(info, problems=list(bag.problems), empty_topics=contents.empty_topics)
