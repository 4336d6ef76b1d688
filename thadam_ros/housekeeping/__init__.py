"""What keeps a data folder bounded: expiry, compaction, upload and removal."""
