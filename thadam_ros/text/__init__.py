"""Reading the text that people write: its encoding, and YAML that remembers its lines."""
