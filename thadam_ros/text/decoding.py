"""Decoding the text files that people save."""

from __future__ import annotations

import io
import json

_DOS_END_OF_FILE = "\x1a"


def decode_text(raw: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32 text with its line ends made `\\n`.

    Legacy code pages cannot be told apart, so they raise ValueError instead of being guessed.
    """
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        raise ValueError(
            f"line {line} is not UTF-8 text (byte 0x{byte:02x}); save the file as UTF-8"
        ) from None
    return text.rstrip(_DOS_END_OF_FILE)
