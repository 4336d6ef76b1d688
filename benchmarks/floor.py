"""What conversion cannot avoid: floor.py BAG TABLES OUT.

It inflates the bag's chunks on one thread while another writes ready-made Arrow tables, mapped
from the folder TABLES, as plain Parquet. With two arguments, floor.py DATA_DIR TABLES makes them.
"""

from __future__ import annotations

import sys
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from mcap.reader import make_reader
from zlib_ng.zlib_ng import crc32


def prepare(data_dir: Path, tables: Path) -> None:
    tables.mkdir(exist_ok=True)
    for folder in (data_dir / "parquet").iterdir():
        table = pq.read_table(folder, partitioning=None)
        with pa.ipc.new_file(tables / folder.name, table.schema) as writer:
            writer.write_table(table)


def inflate(bag: Path) -> None:
    inflater = zstandard.ZstdDecompressor()
    with bag.open("rb") as stream:
        for chunk in make_reader(stream).get_summary().chunk_indexes:
            stream.seek(chunk.chunk_start_offset + chunk.chunk_length - chunk.compressed_size)
            compressed = stream.read(chunk.compressed_size)
            crc32(inflater.decompress(compressed))


def main(bag: Path, tables: Path, out: Path) -> None:
    reader = threading.Thread(target=inflate, args=(bag,))
    reader.start()
    for path in tables.iterdir():
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        with pq.ParquetWriter(
            out / path.name,
            table.schema,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
        ) as writer:
            writer.write_table(table, row_group_size=65_536)
    reader.join()


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[1:]]
    if len(paths) == 3:
        main(*paths)
    else:
        prepare(*paths)
