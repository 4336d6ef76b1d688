"""Running one bag's shares in forked processes.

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
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, cast

from thadam_ros.config.pipeline import Pipeline
from thadam_ros.conversion.jobs import Job, JobUpdate, run_job
from thadam_ros.conversion.shares import Share, ShareJoiner
from thadam_ros.model.errors import ThadamError
from thadam_ros.model.result import Control
from thadam_ros.model.warnings import Warnings
from thadam_ros.system.process import prepare_worker

_MAX_CORES = 8
"""Each takes its own memory, and a disk seldom keeps up with more."""
_POLL_SECONDS = 0.1


class _Progress(NamedTuple):
    """How much of the bag a worker has passed, and how many messages it has just read."""

    share: float
    messages: int


def usable_cores(wanted: int | None) -> int:
    """How many workers there may be. Only a process with no other thread can fork safely."""
    if threading.active_count() > 1 or multiprocessing.current_process().daemon:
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
    jobs = [replace(job, starts=own.starts, until=own.until, peers=len(shares)) for own in shares]
    done = [0.0] * len(shares)
    with ExitStack() as cleanup:
        pipes = [cleanup.enter_context(_worker(pipeline, own)) for own in jobs]
        for number, message in _messages(pipes, control.stop):
            if isinstance(message, str):
                warn(message)
            elif isinstance(message, _Progress):
                begin, end = shares[number].span
                done[number] = min(max((message.share - begin) / (end - begin), 0), 1)
                is_counted = shares[number].starts[0].key == shares[0].starts[0].key
                control.progress(sum(done) / len(done), message.messages * is_counted)
            else:
                recording = recording.with_problems(message.recording.problems)
                ready = joiner.add(number, message.checkpoints)
                # Tables finish together, once all that is wrong with the bag is known.
                finished += [checkpoint for checkpoint in ready if checkpoint.finished]
                if going := [checkpoint for checkpoint in ready if not checkpoint.finished]:
                    yield JobUpdate(recording, going)
    if len(finished) < len(job.starts):
        finished = [replace(checkpoint, finished=False) for checkpoint in finished]
    if finished:
        yield JobUpdate(recording, finished)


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
