"""A table's whole computation, with no storage: messages in, rows and rejects out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import pyarrow as pa

from thadam_ros.config.tables import TablePlan
from thadam_ros.datasets.dataset import REASONS, Dataset, DatasetContext
from thadam_ros.datasets.event_ids import Deduplicator
from thadam_ros.messages.codecs import codec_for
from thadam_ros.model.arrays import concat_rows, from_ipc, to_ipc
from thadam_ros.model.batch import MessageBatch
from thadam_ros.model.constants import Constants
from thadam_ros.model.counts import Rejects, TableCounts
from thadam_ros.model.errors import NOT_THE_INPUTS_FAULT, UnreadableError, UsageError
from thadam_ros.store.quarantine import find_payloads, reject_rows
from thadam_ros.transforms.base import Holds, Step, StepContext
from thadam_ros.transforms.plugin import StepRaisedError

_PIECE_VALUES = 2**22
_JSON_PIECE_BYTES = 2**20
"""Parsed JSON takes ten times its text, so a batch of it is parsed this much at a time."""
MAX_FAILED_ROWS = 100
"""If more of one batch's rows than this make a step raise, the step itself is at fault."""
_STEP_COUNTS = ("window_rows", "filtered", "rows_rejected", "aggregated", "late")


@dataclass
class ProcessedBatch:
    """What some messages gave. `quarantined` holds the `rejects` as rows, with their payloads."""

    rows: list[pa.RecordBatch] = field(default_factory=list)
    rejects: list[Rejects] = field(default_factory=list)
    quarantined: list[pa.RecordBatch] = field(default_factory=list)


@dataclass
class _Pass:
    """One trip of rows through the steps."""

    of_messages: StepContext
    of_summaries: StepContext
    """For the steps whose rows no one message stands behind."""
    rows: list[pa.RecordBatch] = field(default_factory=list)


def stage_of(state_name: str) -> str:
    """The key of the stage that saved a state under this name."""
    return state_name.partition(":")[0]


class TableProcessor:
    """Takes messages through a table's dataset and steps, and keeps its counts.

    `states` are named after their stage's settings, so a changed stage starts afresh.
    """

    def __init__(
        self,
        plan: TablePlan,
        context: DatasetContext,
        counts: TableCounts,
        states: Mapping[str, bytes],
    ) -> None:
        self.counts = counts
        self.dataset = Dataset(plan.dataset, context)
        self._plan = plan
        self._recording = context.recording.name
        self.facts = context.facts._replace(constants=lambda: self.dataset.constants)
        self._steps = plan.new_steps()

        dataset_key, *step_keys = plan.stage_keys
        self._constants_name = f"{dataset_key}:constants"
        self.dataset.constants.add(Constants.decode(states.get(self._constants_name, b"")))
        self._stateful: dict[str, Step | Deduplicator] = dict(
            zip(step_keys, self._steps, strict=True)
        )
        if self.dataset.dedup:
            self._stateful[dataset_key] = self.dataset.dedup
        for key, stage in self._stateful.items():
            if key in states:
                stage.load(states[key])

        before_summary = list(
            takewhile(lambda step: step.holds is not Holds.SUMMARIES, self._steps)
        )
        self._first_summary = len(before_summary)
        self._holders = {
            f"{key}:payloads": step
            for key, step in zip(step_keys, before_summary, strict=False)
            if step.holds is Holds.ROWS
        }
        self._payloads = {name: from_ipc(states[name]) for name in self._holders if name in states}
        """For each step that holds rows back, the messages that those came from."""

    @property
    def summarises(self) -> bool:
        """Whether a step makes rows of its own. A few messages may then give any number."""
        return self._first_summary < len(self._steps)

    def process(self, batch: MessageBatch) -> Iterator[ProcessedBatch]:
        """What the table's next messages give. All of it must be taken before any other call."""
        is_json = self._plan.dataset.options.decode == "json"
        for piece in batch.pieces(_JSON_PIECE_BYTES) if is_json else _pieces(batch):
            rows, rejects = self.dataset.process(piece, self.counts)
            trip = _Pass(StepContext(self.counts, rejects, self.facts), self._new_context())
            self._pass_on(rows, 0, trip)
            yield self._conclude(trip, piece)
            yield from self._overflow()

    def finish(self, first_step: int = 0) -> Iterator[ProcessedBatch]:
        """Empty the steps from `first_step` on, each through those after it."""
        for number in range(first_step, len(self._steps)):
            if given := self._draw(number, self._steps[number].finish):
                yield given
            yield from self._overflow()

    def _new_context(self) -> StepContext:
        return StepContext(self.counts, facts=self.facts)

    def _overflow(self, first_step: int = 0) -> Iterator[ProcessedBatch]:
        """The rows that steps had no room to return. Later steps go first, so none pile up."""
        for number in reversed(range(first_step, len(self._steps))):
            while given := self._draw(number, self._steps[number].more):
                yield given
                yield from self._overflow(number + 1)

    def _draw(
        self, number: int, give: Callable[[StepContext], pa.RecordBatch | None]
    ) -> ProcessedBatch | None:
        """Take what one step gives, if anything, through the steps after it."""
        trip = _Pass(self._new_context(), self._new_context())
        context = self._context(number, trip)
        rows = give(context)
        if rows is None and not context.rejects:
            return None
        self._pass_on(rows, number + 1, trip)
        return self._conclude(trip, None)

    def check_steps(self) -> None:
        """Have each step report what the messages so far have shown to be wrong with it."""
        for step in self._steps:
            step.check(None)

    def remedy(self, reason: str) -> str | None:
        """What to do if most rows have this quality reason. None if no present stage gives it."""
        remedies = [REASONS.get(reason), *(step.remedy(reason) for step in self._steps)]
        return next(filter(None, remedies), None)

    def save(self) -> dict[str, bytes]:
        """The states from which a new processor goes on exactly as this one would."""
        saved = {key: stage.save() for key, stage in self._stateful.items()}
        states = {key: state for key, state in saved.items() if state is not None}
        if constants := self.dataset.constants.encode():  # For rows that are not in a file yet.
            states[self._constants_name] = constants.encode()
        return states | {name: to_ipc(payloads) for name, payloads in self._payloads.items()}

    def _context(self, step: int, trip: _Pass) -> StepContext:
        return trip.of_messages if step <= self._first_summary else trip.of_summaries

    def _pass_on(self, rows: pa.RecordBatch | None, first_step: int, trip: _Pass) -> None:
        for number in range(first_step, len(self._steps)):
            if not rows:
                return
            rows = apply_guarded(self._steps[number], rows, self._context(number, trip))
        if rows:
            self.counts.count_written(rows)
            trip.rows.append(rows)

    def _conclude(self, trip: _Pass, batch: MessageBatch | None) -> ProcessedBatch:
        result = ProcessedBatch(trip.rows)
        held = list(self._payloads.values())
        self._quarantine(trip.of_messages.rejects, batch, held, result)
        self._quarantine(trip.of_summaries.rejects, None, (), result)
        self._payloads = {
            name: find_payloads(np.unique(step.held_positions()), batch, held)
            for name, step in self._holders.items()
        }
        return result

    def _quarantine(
        self,
        rejects: list[Rejects],
        batch: MessageBatch | None,
        held: Sequence[pa.RecordBatch],
        result: ProcessedBatch,
    ) -> None:
        rejects = [part for part in rejects if len(part.position)]
        if not rejects:
            return
        for part in rejects:
            self.counts.errors[part.code] += len(part.position)
        positions = np.concatenate([part.position for part in rejects])
        payloads = find_payloads(positions, batch, held)
        result.rejects += rejects
        result.quarantined.append(reject_rows(rejects, payloads, self._plan.id, self._recording))


def apply_guarded(step: Step, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch | None:
    """Like `step.apply`, but rows that make it raise are found by halving, and are rejected."""
    results = []
    waiting = [rows]
    failed_rows = 0
    while waiting:
        part = waiting.pop()
        try:
            results.append(_apply_or_undo(step, part, context))
        except (*NOT_THE_INPUTS_FAULT, UsageError):
            raise
        except Exception as error:
            if len(part) > 1:
                middle = len(part) // 2
                waiting += part[middle:], part[:middle]
                continue
            failed_rows += 1
            if failed_rows > MAX_FAILED_ROWS:
                raise
            is_named = isinstance(error, StepRaisedError)
            reason = str(error) if is_named else f"a step raised {type(error).__name__}"
            context.reject(part, "table.step_failed", reason)
    passed = [result for result in results if result]
    return concat_rows(passed) if passed else None


def _apply_or_undo(step: Step, rows: pa.RecordBatch, context: StepContext) -> pa.RecordBatch | None:
    undo = step.undoer()
    trial = StepContext(TableCounts(), facts=context.facts)
    try:
        result = step.apply(rows, trial)
    except Exception:
        undo()
        raise
    if step.holds is Holds.NOTHING:
        fewer = len(rows) - len(result or ()) - trial.counts.rows_rejected
        trial.counts.filtered = max(fewer, 0)
        trial.counts.window_rows = max(-fewer, 0)
    context.rejects += trial.rejects
    for name in _STEP_COUNTS:
        setattr(context.counts, name, getattr(context.counts, name) + getattr(trial.counts, name))
    return result


def _pieces(batch: MessageBatch) -> Iterator[MessageBatch]:
    """A batch in parts, if a few bytes of its encoding can stand for a great many values."""
    most = len(batch)
    for channel in (batch.channels[index] for index in batch.counts()):
        with suppress(UnreadableError):
            if values := codec_for(channel).unsent_values(channel):
                most = min(most, _PIECE_VALUES // values)
    if most == len(batch):
        yield batch
    else:
        yield from (batch.take(slice(at, at + most)) for at in range(0, len(batch), most))
