"""Copy a data folder's finished files and incidents to a store. A second run sends what is new.

The keys are those of the AWS library: $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY, or ~/.aws.

examples:
  thadam upload ~/.ros/thadam s3://fleet/robot-07 --endpoint https://s3.example.com --max-rate 2MB
  thadam upload ~/.ros/thadam file:///media/usb/robot-07

rules:
  - A file is first compared with the folder's record of it. It counts as sent once the store has an
    object of the same size and MD5 ETag or, with no such ETag, once that has been read back.
  - A file is reported, and tried again later while the others go on, if it is damaged, if the store
    keeps refusing it, if its name is taken by an object that differs or cannot be read, or if its
    rows are there under another name, as can happen after `--overwrite`. Apart from manifests, no
    object that was already there is replaced.
  - The destination is listed, and whatever it lacks is sent again, so an empty USB stick gets
    everything. The node does the same when the last file that it sent is missing, which it looks
    for at its start and, for a file:// URL, every second.
  - Nothing is sent to a drive that has been unmounted, or to a path under /media or /mnt with no
    drive on it.
  - For a server other than AWS, keys must be given, and the machine's metadata service is never
    asked. $https_proxy, $http_proxy and $no_proxy are obeyed.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from thadam_ros.cli.options import add_access_options
from thadam_ros.cli.terminal import controlled, say
from thadam_ros.model.errors import INCOMPLETE, INTERRUPTED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_dir", type=Path, metavar="DIR", help="the data folder")
    parser.add_argument("url", metavar="URL", help="where to copy to: s3://, gs:// or file://")
    parser.add_argument("--from", metavar="SINK", help="only this sink's files")
    parser.add_argument(
        "--max-rate", metavar="SIZE", help="the most bytes to send each second, such as 2MB"
    )
    parser.add_argument(
        "--no-incidents", dest="incidents", action="store_false", help="send only the tables"
    )
    add_access_options(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.housekeeping.commands import upload
    from thadam_ros.model.options import checked, format_size
    from thadam_ros.upload.options import UploadOptions

    given = {key: value for key, value in vars(args).items() if key != "data_dir"}
    options = checked(UploadOptions, given)
    with controlled() as control:
        done = upload(args.data_dir, options, control)
    say(f"sent {done.sent.files:,} files, {format_size(done.sent.size)}, to {options.url}")
    if control.stop.is_set():
        return INTERRUPTED
    return INCOMPLETE if done.problems else 0
