"""The data folder: its Parquet files, the catalog that lists them, and the commit."""
