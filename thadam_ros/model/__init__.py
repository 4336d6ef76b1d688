"""The vocabulary that every layer shares: types, batches, quality, options and errors."""
