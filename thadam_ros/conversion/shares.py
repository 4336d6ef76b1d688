"""Dividing one bag's work among forked processes, and joining the results as if one did it all.

A table with no state gives the same rows for a range of the bag whatever came before, so it is
divided by range. Any other table is given whole to one worker.

A fork starts at once, with the libraries loaded and the pipeline checked, and it never runs the
caller's script again. Workers only stage files. The process that forked them alone commits.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, cast

from thadam_ros.bags.bag import Bag
from thadam_ros.bags.split import BagContents
from thadam_ros.config.pipeline import Pipeline
from thadam_ros.config.tables import TablePlan
from thadam_ros.conversion.jobs import Job, JobUpdate, run_job
from thadam_ros.model.batch import RecordingId
from thadam_ros.model.counts import Control, TableCounts
from thadam_ros.model.errors import Code, ThadamError, Warnings
from thadam_ros.model.progress import THREAD_NAME
from thadam_ros.model.times import LATEST
from thadam_ros.model.topics import has_wildcard
from thadam_ros.store.footers import file_name, numbers_in
from thadam_ros.store.records import Changes, Checkpoint, StagedFile, TableKey
from thadam_ros.system.process import prepare_worker
from thadam_ros.tables.table_set import Router, any_source
from thadam_ros.timing.survey import Survey

_MIN_SHARE_SECONDS = 0.35
"""Less work than this does not repay a process, or the files that it adds."""
_TABLE_SECONDS = 0.01
_MESSAGE_SECONDS = 2e-6
_SURVEY_SECONDS = 7e-7
_BYTE_SECONDS = 6e-9
_MAX_READ_BYTES = 16_384
"""Messages that are larger than this on average are taken for images, which go unread."""
_MAX_IMBALANCE = 0.7
"""If one worker would get more of the work than this, one process with threads does better."""
_MAX_CORES = 8
"""Each takes its own memory, and a disk seldom keeps up with more."""
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Share:
    """One worker's part of a job: some tables, up to position `until`.

    `span` is the part of the bag that it reads, on a scale from 0 to 1.
    """

    starts: Sequence[Checkpoint]
    until: int = LATEST
    span: tuple[float, float] = (0.0, 1.0)


def divide(
    bag: Bag,
    contents: BagContents,
    starts: Mapping[TablePlan, Checkpoint],
    cores: int,
    reads_all: bool,
) -> list[Share]:
    """The shares of a bag's work, with ranges in order. There are none if it is best left whole.

    If it `reads_all` messages for a question, which takes few of them, ranges divide that too.
    """
    seconds = _seconds_by_table(bag, contents, list(starts))
    ranged = [table for table in starts if _is_divisible(table)]
    if reads_all and ranged:
        seconds[ranged[0]] += contents.counts.total() * _SURVEY_SECONDS
    total = sum(seconds.values())
    count = min(cores, int(total / _MIN_SHARE_SECONDS))
    if count < 2:
        return []
    in_ranges = sum(seconds[table] for table in ranged)
    ranges = round(count * in_ranges / total)
    # Every range pays again for every table, so many small tables are better dealt out whole.
    if ranges < 2 or in_ranges < (ranges + 1) * len(ranged) * _TABLE_SECONDS:
        shares = []
    else:
        shares = _by_range(bag, [starts[table] for table in ranged], ranges)
    whole = {table: own for table, own in seconds.items() if not (shares and table in ranged)}
    groups = _deal(whole, max(count - len(shares), 1))
    if any(sum(map(seconds.__getitem__, group)) > _MAX_IMBALANCE * total for group in groups):
        return []
    return shares + [Share([starts[table] for table in group]) for group in groups]


def _seconds_by_table(
    bag: Bag, contents: BagContents, tables: Sequence[TablePlan]
) -> dict[TablePlan, float]:
    """A rough guess at the work of each table."""
    size = sum(file.path.stat().st_size for file in bag.files.files)
    message_bytes = min(size / max(contents.counts.total(), 1), _MAX_READ_BYTES)
    each = _MESSAGE_SECONDS + message_bytes * _BYTE_SECONDS
    seconds = dict.fromkeys(tables, _TABLE_SECONDS)
    router = Router(tables, any_source)
    for channel, count in contents.counts.items():
        for number in router.tables_for(channel):
            seconds[tables[number]] += count * each
    return seconds


def _is_divisible(table: TablePlan) -> bool:
    """Whether a range can be done without knowing what the earlier ones gave.

    Files of exactly `max_rows` need that, and so does telling which topic of a wildcard has had
    every message rejected.
    """
    counts_rows = table.sink.config.rotation.max_rows is not None
    return not (table.has_state or counts_rows or has_wildcard(table.match.topic))


def _by_range(bag: Bag, starts: Sequence[Checkpoint], count: int) -> list[Share]:
    """At most `count` ranges of what the tables have still to read, or none if there is but one."""
    done = max(start.cursor for start in starts)
    cuts = {bag.position_at(number / count): number / count for number in range(1, count)}
    ends = {position: share for position, share in cuts.items() if position > done}
    shares = []
    begin = 0.0
    for until, end in (ends | {LATEST: 1.0}).items() if ends else ():
        shares.append(Share(starts, until, (begin, end)))
        starts = [Checkpoint(start.key, start.settings, until) for start in starts]
        begin = end
    return shares


def _deal(seconds: Mapping[TablePlan, float], count: int) -> list[list[TablePlan]]:
    """The tables in at most `count` groups of about equal work."""
    groups: list[list[TablePlan]] = [[] for _ in range(min(count, len(seconds)))]
    loads = [0.0] * len(groups)
    for table in sorted(seconds, key=seconds.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        groups[lightest].append(table)
        loads[lightest] += seconds[table]
    return groups


class ShareJoiner:
    """Turns the workers' checkpoints into those that one run from start to end could have made.

    A range's checkpoints are held back until all the ranges before it are finished. So a commit
    never leaves a hole, and a crash or an interruption resumes from one cursor as usual.
    """

    def __init__(self, shares: Sequence[Share], recording: RecordingId) -> None:
        self._recording = recording
        self._waiting: dict[TableKey, dict[int, Checkpoint | None]] = {}
        """For each table, what each of its unfinished shares has given that is not passed on."""
        self._before: dict[TableKey, Checkpoint] = {}
        """For each table, where its finished ranges have brought it."""
        for number, share in enumerate(shares):
            for start in share.starts:
                self._waiting.setdefault(start.key, {})[number] = None

    def add(self, share: int, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Take in a share's checkpoints, and return those that can now be committed."""
        ready = Changes()
        for checkpoint in checkpoints:
            waiting = self._waiting[checkpoint.key]
            waiting[share] = checkpoint.after(waiting[share])
            for joined in self._release(checkpoint.key):
                ready.add_checkpoint(joined)
        return list(ready.checkpoints.values())

    def _release(self, key: TableKey) -> Iterator[Checkpoint]:
        waiting = self._waiting[key]
        for share, held in list(waiting.items()):
            if held is None:
                return
            joined = self._continued(held)
            if not joined.finished:
                waiting[share] = None
                yield joined
                return
            del waiting[share]
            self._before[key] = joined
            yield replace(joined, finished=not waiting)

    def _continued(self, own: Checkpoint) -> Checkpoint:
        """A range's checkpoint, counted and numbered on from the ranges before it."""
        before = self._before.get(own.key)
        if before is None:
            return own
        counts = before.counts + own.counts
        unreadable = {
            topic: why
            for topic, why in {**own.unreadable, **before.unreadable}.items()
            if not (counts.accepted and why.code is Code.ALL_REJECTED)
        }
        files = tuple(self._renumbered(file, before.counts) for file in own.files)
        return replace(own, counts=counts, unreadable=unreadable, files=files)

    def _renumbered(self, file: StagedFile, before: TableCounts) -> StagedFile:
        folder, _, name = file.entry.path.rpartition("/")
        earlier = before.quarantine_files if file.entry.is_quarantine else before.files
        name = file_name(self._recording, earlier + numbers_in(name).start)
        return file._replace(entry=replace(file.entry, path=f"{folder}/{name}"))


class _Progress(NamedTuple):
    """How much of the bag a worker has passed, and how many messages it has just read."""

    share: float
    messages: int


def usable_cores(wanted: int | None) -> int:
    """How many workers there may be. Only a process with no other thread can fork safely."""
    threads = [own for own in threading.enumerate() if own.name != THREAD_NAME]
    if len(threads) > 1 or multiprocessing.current_process().daemon:
        return 1
    if not hasattr(os, "sched_getaffinity"):  # It is not Linux, where alone forking is sound.
        return 1
    return wanted or min(len(os.sched_getaffinity(0)), _MAX_CORES)


def run_shares(
    pipeline: Pipeline, job: Job, shares: Sequence[Share], control: Control, warn: Warnings
) -> Generator[JobUpdate, None, None]:
    """Like `run_job`, with a process for each share."""
    joiner = ShareJoiner(shares, job.recording.id)
    recording = job.recording
    finished = []
    survey = Survey()
    jobs = [replace(job, starts=own.starts, until=own.until, peers=len(shares)) for own in shares]
    # The shares that have the first table cover the bag once.
    is_counted = [own.starts[0].key == shares[0].starts[0].key for own in shares]
    jobs = [replace(own, surveys=job.surveys and is_counted[i]) for i, own in enumerate(jobs)]
    done = [0.0] * len(shares)
    with ExitStack() as cleanup:
        pipes = [cleanup.enter_context(_worker(pipeline, own)) for own in jobs]
        for number, message in _messages(pipes, control.stop):
            if isinstance(message, str):
                warn(message)
            elif isinstance(message, _Progress):
                begin, end = shares[number].span
                done[number] = min(max((message.share - begin) / (end - begin), 0), 1)
                control.progress(sum(done) / len(done), message.messages * is_counted[number])
            else:
                recording = recording.with_problems(message.recording.problems)
                survey.merge(message.survey or Survey())
                ready = joiner.add(number, message.checkpoints)
                # Tables finish together, once all that is wrong with the bag is known.
                finished += [checkpoint for checkpoint in ready if checkpoint.finished]
                if going := [checkpoint for checkpoint in ready if not checkpoint.finished]:
                    yield JobUpdate(recording, going)
    if len(finished) < len(job.starts):
        finished = [replace(checkpoint, finished=False) for checkpoint in finished]
    if finished:
        yield JobUpdate(recording, finished, survey if job.surveys else None)


def _messages(
    pipes: Sequence[Connection], stop: threading.Event
) -> Iterator[tuple[int, str | _Progress | JobUpdate]]:
    """What each worker says, by its number, until all have ended. A worker's error is raised."""
    running = list(pipes)
    has_told = False
    while running:
        if stop.is_set() and not has_told:
            has_told = True
            for pipe in running:
                with suppress(BrokenPipeError):
                    pipe.send(None)
        for pipe in cast(list[Connection], wait(running, _POLL_SECONDS)):
            try:
                message = pipe.recv()
            except (EOFError, ConnectionResetError):
                raise ThadamError(
                    "a worker process died, perhaps for lack of memory; "
                    "run again to resume, with --jobs 1 to use less"
                ) from None
            if isinstance(message, BaseException):
                raise message
            if message is None:
                running.remove(pipe)
            else:
                yield pipes.index(pipe), message


@contextmanager
def _worker(pipeline: Pipeline, job: Job) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=_work, args=(pipeline, job, theirs)
    )
    with warnings.catch_warnings(), theirs:
        # The only other threads are those of Arrow's and NumPy's pools, which expect forks.
        warnings.simplefilter("ignore", DeprecationWarning)
        process.start()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def _work(pipeline: Pipeline, job: Job, pipe: Connection) -> None:
    """Send warnings, progress and updates, and then None or an error. Stop if anything comes."""
    prepare_worker()
    stop = threading.Event()

    def progress(share: float, messages: int) -> None:
        pipe.send(_Progress(share, messages))
        if pipe.poll():
            stop.set()

    warn = Warnings(pipe.send)
    try:
        for update in run_job(pipeline, job, Control(stop, progress), warn):
            pipe.send(update)
        pipe.send(None)
    except Exception as error:
        if not isinstance(error, (ThadamError, OSError)):
            traceback.print_exc()
        pipe.send(error)
    signal.pause()  # Closing a pipe with a request unread could cost the reader what was sent.
