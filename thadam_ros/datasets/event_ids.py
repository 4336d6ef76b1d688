"""Event IDs: xxh3_128 of a message's place or of its key. These encodings never change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from thadam_ros.model.arrays import Array, Ints, to_numpy

ID = np.dtype("V16")


def place_ids(epoch: bytes, positions: Ints) -> Array:
    """Hash the epoch and then the position, as 8 little-endian bytes."""
    return derived_ids(np.frombuffer(epoch, ID), positions)


def derived_ids(prefix: Array, *numbers: Ints | int) -> Array:
    """Hash 16 bytes and then each number, as 8 little-endian bytes."""
    keys = np.empty((len(np.atleast_1d(numbers[0])), 2 + len(numbers)), "<i8")
    keys[:, :2] = np.ascontiguousarray(prefix).view("<i8").reshape(-1, 2)
    for column, values in enumerate(numbers, 2):
        keys[:, column] = values
    return _hash(keys.view(f"V{8 * keys.shape[1]}").ravel().tolist())


def key_ids(values: Sequence[pa.Array]) -> Array:
    """Hash `length:bytes` for each value in turn, so that no two keys share an encoding."""
    parts = []
    for array in map(_key_bytes, values):
        parts += [pc.binary_length(array).cast(pa.string()).view(pa.binary()), b":", array]
    return _hash(pc.binary_join_element_wise(*parts, b"").fill_null(b"").to_pylist())


def _key_bytes(array: pa.Array) -> pa.Array:
    """Widening a key's type does not change its bytes."""
    if pa.types.is_floating(array.type):
        numbers = to_numpy(array).astype("<f8") + 0.0
        return fixed_binary(np.where(np.isnan(numbers), np.nan, numbers)).cast(pa.binary())
    if pa.types.is_timestamp(array.type):
        array = array.view(pa.int64())
    return array if array.type == pa.binary() else array.cast(pa.string()).view(pa.binary())


def _hash(keys: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(map(xxh3_128_digest, keys)), ID)


def fixed_binary(values: Array) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(pa.binary(values.itemsize), len(values), [None, buffer])


def ids_of(column: pa.Array) -> Array:
    return np.frombuffer(column.buffers()[1] or b"", ID, len(column), 16 * column.offset)
