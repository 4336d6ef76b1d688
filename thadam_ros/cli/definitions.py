"""List the message types that a bag does not define, and where each is found.

With --fetch, git brings the .msg files of those that are missing into your cache, where every later
command finds them. The exit status is 3 if some topic still cannot be read.

examples:
  thadam definitions my_bag
  thadam definitions my_bag --fetch
  thadam definitions my_bag --fetch --from https://github.com/PX4/px4_msgs@release/1.15

rules:
  - Definitions are looked for in the bag, as ros2msg, ros2idl, omgidl or ros1msg, with those of
    services and actions; then in the `msg`, `srv` and `action` folders under each `--msg-dir`;
    among those fetched for this bag; among the standard types of its distro; in the sourced
    workspace; and last among any others fetched for that distro, unless several that differ fit.
  - A bag's distro is that of `--distro`, or the one that the bag names, or the one whose
    definitions fit its first messages best. If several fit, it is Humble.
  - The first definition from outside the bag that passes a test is used. If the bag has the type's
    hash, they must agree. Otherwise it must use exactly the bytes of a sample of the topic's first
    2,000 messages, of which one may be damaged, and its package must not fail that test for another
    type. Any later message that does not fit is rejected.
  - A standard type that fits no distro is used all the same, and each message that does not fit it
    is flagged or rejected.
  - Of a package that has releases of its own, as px4_msgs does, `--fetch` brings the default branch
    and the last 16 release branches.
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from thadam_ros.cli import options
from thadam_ros.cli.terminal import print_table
from thadam_ros.model.errors import INCOMPLETE, UsageError, printable

if TYPE_CHECKING:
    from thadam_ros.questions.definitions import Lacking

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="SOURCE", help="a bag, or a folder of bags"
    )
    parser.add_argument(
        "--fetch",
        action="store_true",
        help="fetch the missing packages, for the bag's distro and with their dependencies",
    )
    parser.add_argument(
        "--from",
        dest="repositories",
        action="append",
        default=[],
        metavar="URL[@REF]",
        help="also fetch this git repository, at a branch, a tag or a whole commit hash, and "
        "prefer it; may be repeated",
    )
    options.add_definition_options(parser)


def run(args: argparse.Namespace) -> int:
    from thadam_ros.bags.bag import Bag
    from thadam_ros.bags.copies import keeping_copies
    from thadam_ros.conversion.sources import bag_config
    from thadam_ros.model.findings import some_of
    from thadam_ros.questions.definitions import Fetcher, lacking_types
    from thadam_ros.source.folders import bags_at
    from thadam_ros.system.git import Repository

    if args.repositories and not args.fetch:
        raise UsageError("--from says what to fetch; add --fetch")
    config = bag_config(msg_dirs=args.msg_dirs, distro=args.distro)
    fetcher = Fetcher(config, list(map(Repository.parse, args.repositories)))
    if not (bags := bags_at(args.paths)):
        raise UsageError("a data folder needs no definitions; give a bag")
    is_whole = True
    for files in bags:
        with keeping_copies(), Bag(files) as bag:
            if args.fetch:
                fetcher.fetch_for(bag)
            lacking = lacking_types(bag, config)
        print(printable(f"{files.path}{'' if lacking or bag.problems else ' lacks no definition'}"))
        rows = [
            (own.type, some_of(own.topics, 2), _verdict(own), own.where or "?") for own in lacking
        ]
        if rows:
            print_table(("type", "topics", "readable", "defined in"), rows, indent="  ")
        problems = [*map(str, bag.problems), *(own.problem for own in lacking if own.problem)]
        for problem in dict.fromkeys(problems):
            log.warning("%s", problem)
        if any(own.is_on_trial for own in lacking):
            log.info("a fit by size does not prove a version; --from names the one that you ran")
        is_whole &= not problems
    return 0 if is_whole and not fetcher.has_failed else INCOMPLETE


def _verdict(lacking: Lacking) -> str:
    return "no" if lacking.problem else "yes, by size" if lacking.is_on_trial else "yes"
