"""The reference of limits, from the constants that enforce them."""

from __future__ import annotations

from collections.abc import Iterator

from thadam_ros.bags.bag import MAX_SPLITS
from thadam_ros.capture import metrics
from thadam_ros.config.pipeline import MAX_FILE_BYTES
from thadam_ros.evaluation.wildcards import MAX_COLUMNS
from thadam_ros.join.database import QUERY_MEMORY
from thadam_ros.messages import types
from thadam_ros.messages.protobuf import MAX_FIELD_NUMBERS
from thadam_ros.messages.schemas import MAX_DEFINITION_BYTES
from thadam_ros.model.batch import MAX_MESSAGE_BYTES, RECORD_BITS, SPLIT_SHIFT
from thadam_ros.model.options import format_size
from thadam_ros.model.times import SECOND
from thadam_ros.questions.plot import MAX_POINTS
from thadam_ros.reports.page import MAX_PLOTTED
from thadam_ros.signals import history, parser
from thadam_ros.signals.arrivals import MAX_SERIES
from thadam_ros.store.quarantine import MAX_RAW_BYTES
from thadam_ros.system import text
from thadam_ros.tables.processor import MAX_FAILED_ROWS
from thadam_ros.timing.grid import MAX_GRID_ROWS
from thadam_ros.training.frames import LONGEST_EPISODE
from thadam_ros.transforms import filter as filter_step
from thadam_ros.transforms.assets import MAX_ASSETS
from thadam_ros.wal import spool
from thadam_ros.wal.queue import MAX_QUEUED_BYTES
from tools.reference.markdown import table

_INTRODUCTION = """\
# Limits

Input past a limit is refused, unless its row says what happens instead."""
_SECTIONS: dict[str, dict[str, int | str]] = {
    "Bags": {
        "a message or a chunk": format_size(MAX_MESSAGE_BYTES),
        "splits in a bag": MAX_SPLITS,
        "chunks in a split": 2 ** (SPLIT_SHIFT - RECORD_BITS),
        "the text of a message definition": format_size(MAX_DEFINITION_BYTES),
        "levels in a message type": types.MAX_NESTING,
        "fields in a message type": types.MAX_MEMBERS,
        "the sum of the greatest field numbers in a protobuf type's messages": MAX_FIELD_NUMBERS,
    },
    "Questions": {
        "characters in an expression": parser.MAX_LENGTH,
        "levels of parentheses": parser.MAX_NESTING,
        "operators in a row": parser.MAX_DEPTH,
        "columns that a `[*]` gives": MAX_COLUMNS,
        "elements of a list that a condition follows": MAX_SERIES,
        "seconds in the window of `@smooth`": history.LONGEST_WINDOW // SECOND,
        "samples in that window, past which it is null": history.MAX_SMOOTHED,
        "rows of `--rate`": MAX_GRID_ROWS,
        "DuckDB's memory, past which it spills to disk": QUERY_MEMORY,
        "points in a plot, past which each stretch keeps its lowest and highest": MAX_POINTS,
        "recordings that have plots in a report, which are the worst": MAX_PLOTTED,
        "seconds in an episode of a training set, past which it is left out": LONGEST_EPISODE
        // SECOND,
    },
    "Pipelines": {
        "a pipeline file": format_size(MAX_FILE_BYTES),
        "its levels": text.MAX_DEPTH,
        "values that its aliases expand to": text.MAX_ALIASED_NODES,
        "tests and joins in a `filter`": filter_step.MAX_NODES,
        "their levels": filter_step.MAX_DEPTH,
        "values in an `in`": filter_step.MAX_SET_MEMBERS,
        "assets that a step remembers, past which it forgets the one unseen for longest and "
        "writes its windows as partial": MAX_ASSETS,
        "rows of one batch for which a step raises, past which its table fails": MAX_FAILED_ROWS,
        "a rejected message, past which the quarantine cuts it off": format_size(MAX_RAW_BYTES),
    },
    "The node": {
        "messages that wait for the disk, past which they are dropped": format_size(
            MAX_QUEUED_BYTES
        ),
        "their copy in the spool, which also leaves half of `/dev/shm` free; past that, the status "
        "warns that a crash would lose them": format_size(spool.MAX_BYTES),
        "values of each label in the metrics, past which they are left out": metrics.MAX_LABELLED,
        "clients of the metrics at a time": metrics.MAX_CLIENTS,
        "seconds of silence, after which such a client is dropped": metrics.CLIENT_SECONDS,
    },
}


def paragraphs() -> Iterator[str]:
    """The page."""
    yield _INTRODUCTION
    for title, limits in _SECTIONS.items():
        yield f"## {title}"
        yield table(("what is limited", "limit"), ((what, _shown(limits[what])) for what in limits))


def _shown(limit: int | str) -> str:
    return limit.replace(".0 ", " ") if isinstance(limit, str) else f"{limit:,}"
