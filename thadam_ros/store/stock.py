"""What those who delete files must know of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import filterfalse

from thadam_ros.store.folder import DataFolder
from thadam_ros.store.inventory import Inventory
from thadam_ros.store.outbox import Outbox
from thadam_ros.store.records import Attachment, FileEntry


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

    def is_sent(self, file: FileEntry | Attachment) -> bool:
        """Whether it goes to any URL, and has reached all that it goes to."""
        urls = self.targets.get(file.area, ())
        is_tracked = self.outbox.tracks(file.area, urls)
        return is_tracked and self.outbox.states(file.path).keys().isdisjoint(urls)

    def is_waiting(self, file: FileEntry | Attachment) -> bool:
        """Whether it has yet to be sent somewhere."""
        return bool(self.targets.get(file.area)) and not self.is_sent(file)
