"""From the paths and the URLs that a user names to data folders and bags."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from thadam_ros.model.errors import Code, Problem
from thadam_ros.model.options import AnyPath, is_url
from thadam_ros.source.folders import look_under_all
from thadam_ros.source.needs import Needed
from thadam_ros.source.selection import Selection
from thadam_ros.source.uploads import UploadReader
from thadam_ros.store.reader import FolderReader
from thadam_ros.store.records import INCIDENTS
from thadam_ros.system.disk import Scratch

if TYPE_CHECKING:
    from thadam_ros.source.buckets import Bucket


@dataclass(frozen=True)
class Places:
    """Where a source is. `access` has the `StoreOptions` of its URLs."""

    given: Sequence[AnyPath]
    access: Mapping[str, Any] = field(default_factory=dict)

    @property
    def urls(self) -> list[str]:
        """Those that are in a bucket."""
        remote = (
            own for own in map(str, filter(is_url, self.given)) if not own.startswith("file:")
        )
        return list(dict.fromkeys(own.rstrip("/") for own in remote))

    @property
    def paths(self) -> list[Path]:
        """Those that are on this machine."""
        return [
            Path(unquote(re.sub("^file://(localhost)?", "", str(own))) if is_url(own) else own)
            for own in self.given
            if str(own).startswith("file:") or not is_url(own)
        ]

    @property
    def label(self) -> str:
        """What it is called by: its one place, or the folder that they all are in."""
        if self.urls or not self.paths[1:]:
            return str([*self.urls, *self.paths][0])
        return os.path.commonpath(list(map(os.path.abspath, self.paths)))

    def look(self, scratch: Scratch, for_episodes: bool = False) -> Contents:
        """What is there. The bags of a URL are fetched into `scratch`.

        If it looks `for_episodes`, those that a data folder has take its place.
        """
        contents = Contents(*look_under_all(self.paths)) if self.paths else Contents([], [])
        for url in self.urls:
            bucket = self._bucket(url, scratch, contents)
            known = {own.label for own in contents.folders}
            contents.folders += [own for own in bucket.folders if own.label not in known]
            contents.bag_paths += [bucket.bags] if bucket.bags else []
        for folder in list(contents.folders) if for_episodes else ():
            self._take_episodes(folder, scratch, contents)
        return contents

    def _bucket(self, url: str, scratch: Scratch, contents: Contents) -> Bucket:
        from thadam_ros.source.buckets import Bucket  # Arrow's datasets are slow to import.

        bucket = Bucket(url, self.access, scratch)
        contents.problems += bucket.problems
        if bucket.bags:
            contents.fetched[bucket.bags] = url
        return bucket

    def _take_episodes(self, folder: FolderReader, scratch: Scratch, contents: Contents) -> None:
        damaged: list[Problem] = []
        incidents = folder.incidents(damaged).items()
        paths = [path for path, own in incidents if own.released is not None]
        if not paths:
            return
        if not folder.tree.is_local:
            fetched = self._bucket(f"{folder.label}/{INCIDENTS}", scratch, contents).bags
            paths = [fetched / path.name for path in paths if fetched]
        contents.folders.remove(folder)
        contents.bag_paths += paths
        unfinished = [own.problem for own in folder.unfinished()]
        if not unfinished and folder.has_uncut_incidents():
            message = f"the node on {folder.label} has yet to write an incident; ask again later"
            unfinished = [Problem(Code.UNFINISHED, message)]
        contents.problems += [*damaged, *unfinished]


@dataclass
class Contents:
    """The data folders of some places, and the paths that may have bags."""

    folders: list[FolderReader]
    bag_paths: list[Path]
    problems: list[Problem] = field(default_factory=list)
    fetched: dict[Path, str] = field(default_factory=dict)
    """The URL that each of some paths is a copy of."""

    def address(self, path: Path) -> str:
        """Where a user finds the bag that is read from this path."""
        for top, url in self.fetched.items():
            if path.is_relative_to(top):
                return "/".join([url, *path.relative_to(top).parts])
        return str(path)

    def readers(self, selection: Selection, needed: Needed, scratch: Scratch) -> list[FolderReader]:
        """Its folders, each ready to give what a question needs."""
        if not self.folders:
            return []
        from thadam_ros.source.tail import with_tail  # It brings in most of the node.

        for folder in self.folders:
            if isinstance(folder, UploadReader):
                folder.choose(selection, needed)
        return [with_tail(own, selection, needed, scratch) for own in self.folders]
