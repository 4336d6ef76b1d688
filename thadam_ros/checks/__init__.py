"""Rules and findings over batches: the same code for `check`, the report and live health."""
