"""Reading files out of one commit of a git repository.

Nothing is checked out, so no hook or filter of the repository runs, and no link is followed.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from thadam_ros.model.errors import ThadamError, printable
from thadam_ros.system.disk import scratch_folder

_HOST = re.compile(r"^(?:[a-z+]+://[^/]*|[^/:]*:)")
_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")
_MAX_BYTES = 256 * 2**20
_SETTINGS = {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh", "GIT_TERMINAL_PROMPT": "0"}


class Repository(NamedTuple):
    """An address, and the branches, tags or commits to try there. With none, its default branch."""

    url: str
    refs: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Repository:
        """From `URL` or `URL@REF`. An @ before the address's path is a user's name."""
        ref = _HOST.sub("", text).partition("@")[2]
        url, ref = (text, "") if os.path.exists(text) or not ref else (text[: -len(ref) - 1], ref)
        return cls(os.path.abspath(url) if os.path.exists(url) else url, (ref,) if ref else ())

    def __str__(self) -> str:
        return "@".join([_PASSWORD.sub("", self.url), *self.refs[:1]])


class Commit(NamedTuple):
    """Some files by their paths, and where they came from, with no password."""

    label: str
    files: dict[str, bytes]


def read_commit(repository: Repository, is_wanted: Callable[[str, int], bool]) -> Commit:
    """Fetch a commit, and read the files that are wanted by path and size. Raises ThadamError."""
    with scratch_folder() as folder:
        _git(folder, ["init", "--quiet", "--bare", "--template="])
        ref = _fetch(folder, repository)
        commit = _git(folder, ["rev-parse", "FETCH_HEAD^{commit}"]).decode().strip()
        wanted = {}
        for entry in filter(None, _git(folder, ["ls-tree", "-rlz", commit]).split(b"\0")):
            about, _, raw_path = entry.partition(b"\t")
            mode, _, blob, size = about.split()
            path = raw_path.decode(errors="replace")
            if mode in (b"100644", b"100755") and is_wanted(path, int(size)):
                wanted[path] = blob, int(size)
        if sum(size for _, size in wanted.values()) > _MAX_BYTES:
            raise ThadamError(f"{repository} has over 256 MiB of such files")
        blobs = b"".join(blob + b"\n" for blob, _ in wanted.values())
        contents = _git(folder, ["cat-file", "--batch=%(objectsize)"], blobs)
    files = {}
    at = 0
    for path, (_, length) in wanted.items():
        at = contents.index(b"\n", at) + 1
        files[path] = contents[at : at + length]
        at += length + 1
    found = Repository(repository.url, () if ref == "HEAD" else (ref,))
    return Commit(printable(f"{found} ({commit[:12]})"), files)


def branches(repository: Repository) -> list[str]:
    """The names of them all. Raises ThadamError."""
    with scratch_folder() as folder:
        lines = _ask(folder, repository, ["ls-remote", "--heads"]).decode(errors="replace")
    return [line.partition("refs/heads/")[2] for line in lines.splitlines()]


def _fetch(folder: Path, repository: Repository) -> str:
    """Fetch the first of its refs that it has, and return that."""
    *preferred, ref = repository.refs or ["HEAD"]
    if preferred:
        ref = next(filter(branches(repository).__contains__, preferred), ref)
    _ask(folder, repository, ["fetch", "--quiet", "--depth=1", "--no-tags"], ref)
    return ref


def _ask(folder: Path, repository: Repository, command: Sequence[str], *refs: str) -> bytes:
    try:
        return _git(folder, [*command, "--", repository.url, *refs])
    except ThadamError as error:
        raise ThadamError(f"{repository} cannot be fetched: {error}") from None


def _git(folder: Path, arguments: Sequence[str], given: bytes = b"") -> bytes:
    if not shutil.which("git"):
        raise ThadamError("fetching needs git; install it")
    done = subprocess.run(
        ["git", f"--git-dir={folder}", *arguments],
        input=given,
        capture_output=True,
        env=os.environ | _SETTINGS,
        check=False,
    )
    if done.returncode:
        first, _, _ = done.stderr.decode(errors="replace").strip().partition("\n")
        raise ThadamError(_PASSWORD.sub("", first.removeprefix("fatal: ")))
    return done.stdout
