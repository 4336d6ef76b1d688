"""What those who delete files must know of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import filterfalse

from thadam_ros.store.folder import DataFolder
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.options import SinkOptions
from thadam_ros.store.outbox import Outbox
from thadam_ros.store.records import Attachment, FileEntry, FileState

_KEPT_SHARE = 0.1
"""This much of a sink's budget is divided among its datasets, to keep their newest files."""


class Stock:
    """A data folder's files, with which of them are sent and which must be kept.

    Only live capture sets `targets` and `is_kept`. Use it under the folder's lock.
    """

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder
        self.inventory = Inventory(folder)
        self.outbox = Outbox(folder)
        self.targets: Mapping[str, Sequence[str]] = {}
        """The URLs that each area goes to. An area is a sink, `INCIDENTS` or `TAGS`."""
        self.is_kept: Callable[[FileEntry], bool] = lambda file: False
        """Whether a file has one of the last messages of a latched topic."""

    def sent_files(self, sink: str, min_age: int = 0) -> Iterator[FileEntry]:
        """Those of a sink that are uploaded, this old and not to be kept, oldest first."""
        urls = self.targets.get(sink, ())
        if self.outbox.tracks(sink, urls):
            yield from filterfalse(self.is_kept, self.inventory.oldest_first(sink, min_age, urls))

    def present_files(self, sink: str) -> Iterator[FileEntry]:
        """Those of a sink that take room, oldest first."""
        return (f for f in self.inventory.oldest_first(sink) if f.state is not FileState.GONE)

    def expendable(self, sink: SinkOptions, budget: int, growing: str = "") -> Iterator[FileEntry]:
        """What a full sink may delete: uploaded files and then, under `drop_oldest`, any others.

        A file may come twice. `growing` is the dataset that needs the room, if only one does.
        """
        yield from (f for f in self.sent_files(sink.id) if f.state is not FileState.GONE)
        if sink.config.on_full == "drop_oldest":
            newest = cache(partial(self._newest, sink.id, budget, growing))
            for file in self.present_files(sink.id):
                if file.path not in newest(file.key.dataset) and not self.is_kept(file):
                    yield file

    def _newest(self, sink: str, budget: int, growing: str, dataset: str) -> set[str]:
        """A dataset's newest few files.

        A topic such as /tf_static is written once, and all that comes later needs it. Only the
        dataset that is `growing` can do without its newest file.
        """
        room = budget * _KEPT_SHARE / max(len(self.inventory.datasets(sink)), 1)
        kept: set[str] = set()
        for file in self.inventory.newest_first(sink, dataset):
            room -= file.size
            if room < 0 and (kept or dataset == growing):
                break
            kept.add(file.path)
        return kept

    def is_sent(self, file: FileEntry | Attachment) -> bool:
        """Whether it goes to any URL, and has reached all that it goes to."""
        urls = self.targets.get(file.area, ())
        is_tracked = self.outbox.tracks(file.area, urls)
        return is_tracked and self.outbox.states(file.path).keys().isdisjoint(urls)

    def is_waiting(self, file: FileEntry | Attachment) -> bool:
        """Whether it has yet to be sent somewhere."""
        return bool(self.targets.get(file.area)) and not self.is_sent(file)
