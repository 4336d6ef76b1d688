"""The release, and the versions of the formats that it writes."""

VERSION = "0.3.0"
PARQUET_FORMAT = 1
WAL_FORMAT = 1
CATALOG_FORMAT = 3
MANIFEST_FORMAT = 1
