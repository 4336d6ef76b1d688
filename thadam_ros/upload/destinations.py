"""The places that files are sent to: a bucket, or a folder on this machine."""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import pyarrow.fs

from thadam_ros.model.errors import ThadamError, UsageError
from thadam_ros.system import disk
from thadam_ros.upload.options import UploadOptions
from thadam_ros.upload.transfer import Outcome, Pace, sizes_in, transfer

_DRIVE_FOLDERS = (Path("/media"), Path("/run/media"), Path("/mnt"))
_WRITE_ATTEMPTS = 7
"""A part that fails for good costs the whole file. Other requests may fail at once.

The AWS library's pauses between these attempts are random, and add up to 51 s at most.
"""


class SendError(ThadamError):
    """The store cannot take a file now. The message holds no secret."""


class Destination(Protocol):
    """One URL."""

    can_be_swapped: bool
    """Whether its URL may lead to another place from one moment to the next."""

    def send(self, path: Path, name: str) -> Outcome:
        """Send a file, unless its name is taken. Raises SendError."""

    def replace(self, name: str, text: str) -> None:
        """Give a small file this content, whatever it had. Raises SendError."""

    def sizes_in(self, folder: str) -> dict[str, int | None]:
        """What is right under a folder, which need not exist. Raises SendError."""

    def check(self) -> None:
        """Raise UsageError for what the user must put right first. Nothing is contacted."""

    def close(self) -> None:
        """Give up the file in hand, if there is one. Any thread may call it."""


def destination_of(options: UploadOptions) -> Destination:
    """The destination that a sink names. Nothing is contacted until a file is sent."""
    return _Folder(options) if options.url.startswith("file:") else _Bucket(options)


class _Folder:
    """A folder, such as a mounted drive. A file is written under a hidden name and renamed."""

    can_be_swapped = True

    def __init__(self, options: UploadOptions) -> None:
        self._root = Path(options.url.removeprefix("file://"))
        self._store = pyarrow.fs.LocalFileSystem()
        self._pace = Pace(options.max_rate)
        self._mounts: set[Path] = set()
        """The mount points and the links that have been seen on the way to it."""
        self._is_closed = False

    def send(self, path: Path, name: str) -> Outcome:
        try:
            return transfer(self._store, self._write, path, str(self._root / name), self._pace)
        except OSError as error:
            raise SendError(str(error)) from error

    def replace(self, name: str, text: str) -> None:
        try:
            self._write(io.BytesIO(text.encode()), str(self._root / name), Pace(None))
        except OSError as error:
            raise SendError(str(error)) from error

    def sizes_in(self, folder: str) -> dict[str, int | None]:
        try:
            return sizes_in(self._store, str(self._root / folder))
        except OSError as error:
            raise SendError(str(error)) from error

    def check(self) -> None:
        """Files that are "sent" to an empty mount point stay on the robot's own disk."""
        way = (self._root, *self._root.parents)
        mounts = {own for own in way if os.path.ismount(own) or own.is_symlink()}
        is_pulled = not self._mounts <= mounts
        self._mounts |= mounts
        for drives in set(_DRIVE_FOLDERS).intersection(way):
            is_pulled |= not any(own.is_relative_to(drives) for own in mounts)
        if is_pulled:
            raise UsageError(f"no drive is mounted at {self._root} or above it; mount it")

    def _write(self, source: BinaryIO, key: str, pace: Pace) -> None:
        target = Path(key)
        target.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(target) as draft, draft.open("wb") as stream:
            for block in pace.blocks(source):
                if self._is_closed:
                    raise SendError("the upload was stopped")
                stream.write(block)
        for folder in target.parent.parents:
            if folder.is_relative_to(self._root.parent):
                disk.sync(folder)

    def close(self) -> None:
        self._is_closed = True


class _Bucket:
    """A bucket, which a process of its own talks to. That is started when it is needed."""

    can_be_swapped = False

    def __init__(self, options: UploadOptions) -> None:
        self._options = options
        self._prefix = options.url.partition("://")[2]
        pace = {"write_attempts": _WRITE_ATTEMPTS, "max_rate": options.max_rate}
        self._settings = options.settings() | pace
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._is_closed = False

    def send(self, path: Path, name: str) -> Outcome:
        outcome: Outcome = self._ask({"path": str(path), "key": f"{self._prefix}/{name}"})
        return outcome

    def replace(self, name: str, text: str) -> None:
        self._ask({"text": text, "key": f"{self._prefix}/{name}"})

    def sizes_in(self, folder: str) -> dict[str, int | None]:
        return dict(self._ask({"key": f"{self._prefix}/{folder}"}))

    def check(self) -> None:
        self._options.check_keys()

    def _environment(self) -> dict[str, str]:
        # A checksum would follow an `aws-chunked` body, which some servers refuse or store as is.
        checksums = ("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION")
        own = dict.fromkeys(checksums, "when_required")
        if self._options.is_private:
            own["AWS_EC2_METADATA_DISABLED"] = "true"
        return {**os.environ, **own}

    def _ask(self, request: dict[str, str]) -> Any:
        try:
            process = self._running()
            assert process.stdout is not None
            print(json.dumps(request), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            reply = {"error": "the process that uploads has ended", "ends": True}
        if "result" in reply:
            return reply["result"]
        if reply["ends"]:
            self._end_process()
        message = " ".join(reply["error"].split())
        for secret in filter(None, self._options.secrets.values()):
            message = message.replace(secret, "***")
        raise SendError(message)

    def _running(self) -> subprocess.Popen[str]:
        with self._lock:
            if self._is_closed:
                raise SendError("the upload was stopped")
            if self._process is None:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "thadam_ros.upload.bucket_process"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                    env=self._environment(),
                    start_new_session=True,
                )
                print(json.dumps(self._settings), file=self._process.stdin, flush=True)
            return self._process

    def _end_process(self) -> None:
        with self._lock:
            process = self._process
            self._process = None
        if process:
            with suppress(OSError), process:
                process.kill()

    def close(self) -> None:
        self._is_closed = True
        self._end_process()
