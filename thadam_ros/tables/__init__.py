"""Running a set of tables: batches of messages in, checkpoints out."""
