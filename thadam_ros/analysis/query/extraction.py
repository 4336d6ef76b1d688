"""Telling what a bulky topic holds."""

from __future__ import annotations

from thadam_ros.analysis.source import Source
from thadam_ros.analysis.tables import StoredTable
from thadam_ros.model.errors import UsageError

_IMAGE_COLUMNS = ({"format"}, {"encoding", "height", "width", "step", "is_bigendian"})
_CLOUD_COLUMNS = {"height", "width", "point_step", "row_step", "is_bigendian"}


def find_bulky(source: Source, topic: str) -> tuple[StoredTable, bool]:
    """A topic's table, and whether it holds point clouds and not images."""
    source.load_named([topic], with_blobs=True)
    table = source.table(topic)
    names = set(table.schema.names)
    is_cloud = names >= _CLOUD_COLUMNS
    if not (is_cloud or any(names >= columns for columns in _IMAGE_COLUMNS)):
        raise UsageError(f"{topic} is not an Image, a CompressedImage or a PointCloud2; use export")
    if "data" not in names:
        raise UsageError(
            f"{table.name} does not hold the bytes of {topic}; give the bag itself, "
            "or convert it with --with-blobs"
        )
    return table, is_cloud
