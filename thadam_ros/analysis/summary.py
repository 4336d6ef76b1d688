"""What `inspect` says about a data folder or a bag, as plain data."""

from __future__ import annotations

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from thadam_ros.analysis.tables import StoredTable, find_tables, open_file
from thadam_ros.bags.bag import Bag
from thadam_ros.bags.discovery import find_bags
from thadam_ros.config.sources import BagConfig
from thadam_ros.engine.live.topic_counts import TOPICS_NOTE, counts_from_note
from thadam_ros.engine.offline.conversion import RECORDING_NOTE
from thadam_ros.engine.offline.jobs import bag_definitions
from thadam_ros.generate.sampling import TopicSample
from thadam_ros.model.columns import PARTITION
from thadam_ros.model.counts import TableCounts
from thadam_ros.model.errors import UsageError
from thadam_ros.store.catalog import CATALOG, Catalog
from thadam_ros.system import disk


def is_data_folder(path: Path) -> bool:
    return path.is_dir() and ((path / CATALOG).exists() or bool(find_tables(path)))


def summarise_folder(root: Path) -> dict[str, Any]:
    """`rows` counts the files that are there now, and `accounting` all that was ever committed."""
    tallies: dict[str, TableCounts] = {}
    topics, problems = {}, []
    if (root / CATALOG).exists():
        with closing(Catalog(root, writable=False)) as catalog:
            for key, point in catalog.checkpoints().items():
                tallies[key.table] = tallies.get(key.table, TableCounts()) + point.counts
                problems += [
                    f"{topic} is left out: {why}" for topic, why in point.unreadable.items()
                ]
            topics = counts_from_note(catalog.note(TOPICS_NOTE))
            problems += [
                p for note in catalog.notes(RECORDING_NOTE).values() for p in note["problems"]
            ]
    stored = {table.name: table for table in find_tables(root)}
    tables = [
        {
            "table": name,
            **_files(stored.get(name)),
            "accounting": tallies[name].plain() if name in tallies else None,
        }
        for name in sorted({*stored, *tallies})
    ]
    folders = sorted(entry for entry in root.iterdir() if entry.is_dir())
    return {
        "tables": tables,
        "topics": {topic: count.summary() for topic, count in sorted(topics.items())},
        "problems": list(dict.fromkeys(problems)),
        "disk": {
            f.name: sum(status.st_size for _, status in disk.files_under(f, "")) for f in folders
        },
        "free_disk": disk.free_bytes(root),
    }


def _files(table: StoredTable | None) -> dict[str, Any]:
    rows = files = size = 0
    times: list[int] = []
    for path in (path for version in (table.versions if table else ()) for path in version.files):
        with suppress(FileNotFoundError):
            file = open_file(path)
            scale = 1000 if file.schema_arrow.field(0).type.unit == "us" else 1
            rows, files, size = rows + file.metadata.num_rows, files + 1, size + path.stat().st_size
            for group in range(file.num_row_groups):
                statistics = file.metadata.row_group(group).column(0).statistics
                times += statistics.min_raw * scale, statistics.max_raw * scale
    return {
        "folders": [version.folder.name for version in table.versions] if table else [],
        "rows": rows,
        "files": files,
        "bytes": size,
        "start": min(times, default=None),
        "end": max(times, default=None),
    }


def summarise_bags(path: Path, config: BagConfig) -> dict[str, Any]:
    if any(path.glob(f"{PARTITION}=*")) or any(path.glob(f"*/{PARTITION}=*")):
        raise UsageError(f"{path} is only part of a data folder; give the folder above the sink's")
    bags = []
    for files in find_bags(path):
        with Bag(files) as bag:
            definitions, survey = bag_definitions(bag, config, Path()), bag.survey
            topics = [
                {
                    "topic": channel.topic,
                    "type": channel.type_name,
                    "encoding": channel.encoding,
                    "messages": count,
                    "problem": TopicSample.of(channel, definitions).problem,
                }
                for channel, count in sorted(survey.counts.items(), key=lambda pair: pair[0].topic)
            ]
            bags.append(
                {
                    "path": str(files.path),
                    "recording": bag.id.name,
                    "storage": sorted({file.storage for file in files.files}),
                    "splits": len(files.files),
                    "start": survey.start,
                    "end": survey.end,
                    "topics": topics,
                    "problems": bag.problems,
                }
            )
    return {"bags": bags}
