"""Everything that is kept on disk: the WAL, Parquet files and the catalog."""
