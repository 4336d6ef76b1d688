"""Event IDs: xxh3_128 of a message's place or of its key. These encodings never change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from thadam_ros.model.arrays import Array, Ints, to_numpy

ID = np.dtype("V16")
_ID_WORDS = ID.itemsize // 8


def place_ids(epoch: bytes, positions: Ints) -> Array:
    """Hash the epoch and then the position, as 8 little-endian bytes."""
    return derived_ids(np.frombuffer(epoch, ID), positions)


def derived_ids(prefix: Array, *numbers: Ints | int) -> Array:
    """Hash 16 bytes and then each number, as 8 little-endian bytes."""
    count = len(np.atleast_1d(numbers[0]))
    keys = np.empty((count, _ID_WORDS + len(numbers)), "<i8")
    keys[:, :_ID_WORDS] = np.ascontiguousarray(prefix).view("<i8").reshape(-1, _ID_WORDS)
    for column, values in enumerate(numbers, _ID_WORDS):
        keys[:, column] = values
    return _hash(keys.view(f"V{8 * keys.shape[1]}").ravel().tolist())


def key_ids(values: Sequence[pa.Array]) -> Array:
    """Hash `length:bytes` for each value in turn, so that no two keys share an encoding."""
    parts = []
    for array in map(_key_bytes, values):
        lengths = pc.binary_length(array).cast(pa.string()).view(pa.binary())
        parts += [lengths, b":", array]
    keys = pc.binary_join_element_wise(*parts, b"").fill_null(b"")
    return _hash(keys.to_pylist())


def _key_bytes(array: pa.Array) -> pa.Array:
    """The bytes that stand for each value of a key. Widening its type does not change them."""
    if pa.types.is_floating(array.type):
        # Adding zero makes -0.0 into 0.0, and every NaN is given the same bits.
        numbers = to_numpy(array).astype("<f8") + 0.0
        return fixed_binary(np.where(np.isnan(numbers), np.nan, numbers)).cast(pa.binary())
    if pa.types.is_timestamp(array.type):
        array = array.view(pa.int64())
    if array.type == pa.binary():
        return array
    return array.cast(pa.string()).view(pa.binary())


def _hash(keys: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(map(xxh3_128_digest, keys)), ID)


def fixed_binary(values: Array) -> pa.Array:
    """The bytes of each value, as an Arrow array of fixed-size binary."""
    buffer = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(pa.binary(values.itemsize), len(values), [None, buffer])


def ids_of(column: pa.Array) -> Array:
    """The IDs in an `_event_id` column, uncopied."""
    data = column.buffers()[1]
    return np.frombuffer(data or b"", ID, len(column), ID.itemsize * column.offset)
