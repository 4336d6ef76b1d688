"""Reading one input of a join: its values into a spool, and its times into each asset's series."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from thadam_ros.join.clocks import StampReader
from thadam_ros.join.inputs import JoinInput
from thadam_ros.join.series import SAMPLE, Series, SeriesKey
from thadam_ros.model.arrays import Array, Ints, group_rows, is_null, nanoseconds, to_numpy
from thadam_ros.model.errors import UsageError, printable
from thadam_ros.signals.mixing import Mixture, describe_mixture
from thadam_ros.signals.shapes import TableShape
from thadam_ros.source.rows import RunRows
from thadam_ros.source.source import Source
from thadam_ros.source.spool import ValueSpool
from thadam_ros.timing.gaps import Expiry
from thadam_ros.timing.offsets import NO_STAMP

log = logging.getLogger(__name__)

STATUS = "_quality_status"


class LoadedInput:
    """Making one reads all of the input, and raises UsageError if it would mix several series."""

    def __init__(
        self,
        source: Source,
        one: JoinInput,
        reader: StampReader,
        folder: Path,
        gives_the_rows: bool,
    ) -> None:
        self.input = one
        self.series: dict[SeriesKey, Series] = {}
        self.mixture = Mixture(one.table.schema, one.hides_joints)
        self.expired = 0
        """How many rows have been left null for want of a sample that is near enough."""
        self.lacks_values = False
        """Whether one of its values is null in a whole batch."""
        self._source = source
        self._reader = reader
        self._folder = folder
        self._shape = TableShape(one.table.schema)
        is_blended = one.matching.method == "linear" and not gives_the_rows
        compared = [*one.subjects, *one.key_lists] if is_blended else []
        subjects = {f"_subject.{name}": name for name in compared}
        kinds = {key: one.table.schema.field(name).type for key, name in subjects.items()}
        folder.mkdir()
        self.spool = ValueSpool(folder / "values", one.types | kinds)

        told_by = [*self.mixture.columns, *self.mixture.frame]
        needed = [*one.columns, *one.levels, *reader.columns, *told_by, *compared, STATUS]
        count = 0
        for whole in one.table.runs(list(dict.fromkeys(needed))):
            numbers = np.arange(count, count + len(whole.rows))
            count += len(numbers)
            is_good = np.ones(len(numbers), bool)
            if one.drops_bad:
                is_good = to_numpy(pc.not_equal(whole.rows[STATUS], "bad"))
            good = whole.keep(is_good)
            kept, values = one.pick(good)
            if len((part := good.keep(kept)).rows):
                self._add_times(part, numbers[is_good][kept])
                self.lacks_values |= any(own.null_count == len(own) for own in values.values())
                values |= {key: part.rows[name] for key, name in subjects.items()}
                self.spool.add(values, len(part.rows))
        self.spool.close()
        one.after_reading()
        self._refuse_mixture(is_blended, gives_the_rows)
        self._refuse_absent_clock()

    def _add_times(self, part: RunRows, row_numbers: Ints) -> None:
        rows = part.rows
        samples = np.empty(len(rows), SAMPLE)
        samples["stamp"] = self._reader.stamps(part)
        headers = nanoseconds(rows["_header_time"])
        has_none = is_null(rows["_header_time"])
        samples["header"] = np.where(has_none, samples["stamp"], headers)
        samples["number"] = np.arange(self.spool.count, self.spool.count + len(rows))
        samples["row"] = row_numbers
        samples["position"] = to_numpy(rows["_position"])
        for asset, chosen in group_rows(rows, self.input.levels):
            key = SeriesKey(part.recording, part.run.number, asset)
            own = rows if isinstance(chosen, slice) else rows.take(chosen)
            if key not in self.series:
                span = self._source.spans[part.recording]
                path = self._folder / f"series{len(self.series)}"
                self.series[key] = Series(key, span, path, is_mended=not self._reader.asked)
                self.series[key].topic = own["_topic"][0].as_py()
            self.series[key].append(part.steady_times[chosen], samples[chosen])
            self.series[key].domains.update(self._reader.domains(own))
            self.mixture.observe((part.recording, asset), own)

    def _refuse_mixture(self, is_blended: bool, gives_the_rows: bool) -> None:
        one = self.input
        unnamed = self.mixture.mixed(() if is_blended else one.shown)
        found = unnamed or (None if gives_the_rows else self.mixture.mixed())
        if found is None:
            return
        name = one.table.dataset
        if found[0] in self._shape.joints:
            firsts = " or ".join(map(printable, found[1]))
            raise UsageError(
                f"{name} has several lists of joints, which begin with {firsts}, and {one.label} "
                f"would mix them; pick a joint, as in position[{printable(found[1][0])}], "
                "or export name too"
            )
        facts, test = describe_mixture(name, *found)
        remedy = f"choose one, as in '{name}{test}'"
        if is_blended:
            raise UsageError(f"{facts}, which linear would blend; {remedy}")
        if unnamed:
            raise UsageError(f"{facts}, which {one.label} would mix; {remedy}")
        log.warning("%s, and a row gets whichever is near; %s", facts, remedy)

    def _refuse_absent_clock(self) -> None:
        asked = self._reader.asked
        series = self.series.values()
        if asked not in (None, "sim") and series and not any(own.offsets() for own in series):
            raise UsageError(
                f"{self.input.table.dataset} has no {asked} time; set the clock to log"
            )

    def expiry(self, series: Series, times_of: Callable[[Ints, Array], Ints]) -> Expiry:
        """How long a series' samples hold, given their times in a block. Node runs are apart."""
        info = self._source.info(series.key.recording)
        if self.input.matching.tolerance is not None or series.topic in info.latched_topics:
            return Expiry()

        def parts() -> Iterator[tuple[int, Ints]]:
            for log_times, samples in series.blocks():
                times = times_of(log_times, samples)
                periods = np.searchsorted(info.node_run_starts, samples["position"], "right")
                for period in np.unique(periods[times != NO_STAMP]).tolist():
                    yield period, np.sort(times[(periods == period) & (times != NO_STAMP)])

        is_stamped = bool(series.offsets("header"))
        return Expiry(
            ((times for _, times in own) for _, own in groupby(parts(), itemgetter(0))),
            partial(self._shape.is_steady, series.topic, has_stamps=is_stamped),
        )
