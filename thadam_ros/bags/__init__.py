"""Finding bags and reading them as batches of raw messages."""
