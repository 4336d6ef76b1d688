"""Message definitions, and the decoders that turn batches of payloads into columns."""
