"""Finding what is under a URL: uploads, which are read where they are, or else bags to fetch."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pyarrow.fs import FileType

from thadam_ros.bags.discovery import is_bag_name
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.errors import Code, IncompleteError, Problem, UsageError, suggest
from thadam_ros.model.options import checked, format_size
from thadam_ros.source.uploads import UploadReader
from thadam_ros.store.bucket_tree import BucketTree
from thadam_ros.store.folder import RESERVED
from thadam_ros.store.records import FACTS_FILE, INCIDENT_FOLDER, MANIFESTS
from thadam_ros.store.tree import StoreError
from thadam_ros.system import disk
from thadam_ros.system.disk import NoRoomError, Scratch
from thadam_ros.upload.connection import connect
from thadam_ros.upload.options import StoreOptions

log = logging.getLogger(__name__)

_DEEPEST = 8
_ATTEMPTS = 2
_CONNECT_SECONDS = 2
_STALL_SECONDS = 4
_OURS = Path(MANIFESTS).parts[0]


class Bucket:
    """What one URL has. Making one lists it, and raises if it has nothing to read."""

    def __init__(self, url: str, access: Mapping[str, Any], scratch: Scratch) -> None:
        options = checked(StoreOptions, {"url": url, **access})
        options.check_keys()
        scheme, _, prefix = options.url.partition("://")
        filesystem = connect(options.settings(), _ATTEMPTS, _CONNECT_SECONDS, _STALL_SECONDS)
        self._tree = BucketTree(filesystem, scheme, scratch.new_folder())
        self._root = Path(prefix)
        self._scratch = scratch
        self.problems: list[Problem] = []
        self.folders = [
            UploadReader(own, self._tree) for own in self._uploads(self._root, _DEEPEST)
        ]
        self.bags = None if self.folders else self._fetch_bags()
        """The path on this machine that now has its bags, if it has those and no upload."""

    def _subfolders(self, folder: Path) -> list[Path]:
        paths = self._tree.glob(folder, "[!.]*")
        return [path for path in paths if self._tree.known_size(path) is None]

    def _uploads(self, folder: Path, depth: int) -> Iterator[Path]:
        tree = self._tree
        children = [own for own in self._subfolders(folder) if not own.match(INCIDENT_FOLDER)]
        if _OURS in tree.names(folder):
            yield folder
            others = (own for own in children if own.name not in (_OURS, *RESERVED))
            yield from (own for own in others if _OURS in tree.names(own))
            return
        tree.list_ahead(children)
        sinks = (own for own in children if _OURS not in tree.names(own))
        tables = (own for sink in sinks for own in self._subfolders(sink)[:1])
        if any(tree.glob(own, f"{PARTITION}=*") for own in tables):
            yield folder
        elif depth:
            deeper = (own for own in children if not own.name.startswith(f"{PARTITION}="))
            yield from (own for child in deeper for own in self._uploads(child, depth - 1))

    def _files(self, folder: Path, depth: int) -> Iterator[Path]:
        """Those of the bags under a folder. An incident is whole once it has its facts."""
        paths = self._tree.glob(folder, "[!.]*")
        if folder.match(INCIDENT_FOLDER) and paths and folder / FACTS_FILE not in paths:
            message = f"{self._tree.address(folder)} is still being uploaded; ask again later"
            self.problems.append(Problem(Code.UNFINISHED, message))
            return
        children = self._subfolders(folder)
        files = (path for path in paths if path not in children)
        yield from (own for own in files if is_bag_name(own.name) or own.name == FACTS_FILE)
        deeper = [own for own in children if depth and not own.name.startswith(f"{PARTITION}=")]
        self._tree.list_ahead(deeper)
        yield from (own for child in deeper for own in self._files(child, depth - 1))

    def _fetch_bags(self) -> Path:
        tree = self._tree
        files = list(self._files(self._root, _DEEPEST))
        if is_bag_name(self._root.name) and self._root.name in tree.names(self._root.parent):
            files = files or [self._root]
        if not files:
            raise IncompleteError(*self.problems) if self.problems else self._absence()
        top = self._scratch.new_folder()
        size = sum(tree.known_size(path) or 0 for path in files)
        if size > disk.free_bytes(top):
            raise NoRoomError(
                f"the bags at {tree.address(self._root)} take {format_size(size)}, and {top} has "
                "less room; name fewer, or set TMPDIR"
            )
        log.info("fetching %s from %s", format_size(size), tree.address(self._root))
        tree.download({path: top / path for path in files})
        return top / self._root

    def _absence(self) -> Exception:
        url = self._tree.address(self._root)
        if self._tree.names(self._root):
            return UsageError(f"{url} has no upload and no bag; give the URL that was uploaded to")
        if self._tree.info(Path(self._root.parts[0])).type == FileType.NotFound:
            return StoreError(f"{url} cannot be read: there is no such bucket; check its name")
        others = self._tree.names(self._root.parent) if self._root.parts[1:] else []
        remedy = suggest(self._root.name, others) if others else "check the URL"
        return UsageError(f"there is nothing at {url}; {remedy}")
