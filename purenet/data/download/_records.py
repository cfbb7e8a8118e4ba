"""The undecoded examples of a prepared tfds set, from each of its file formats."""

import itertools
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c

from purenet.data._errors import DataError

_ROWS_A_READ = 1024


def records(info: Any, split: str) -> Iterator[bytes]:
    readers = {"array_record": _array_records, "parquet": _parquet_records, "tfrecord": _tfrecords}
    form = info.file_format.value if info.file_format else "tfrecord"
    if form not in readers:
        raise DataError(f"{info.data_dir}: reading the format {form} needs TensorFlow.")
    for shard in info.splits[split].file_instructions:
        count = 0
        try:
            for record in itertools.islice(
                readers[form](shard.filename), shard.skip, shard.skip + shard.take
            ):
                count += 1
                yield record
        except (OSError, ValueError, RuntimeError) as error:
            raise DataError(f"{shard.filename}: is missing or damaged ({error}).") from error
        if count != shard.take:  # tfds's Parquet writer loses rows, and reports success.
            raise DataError(
                f"{shard.filename}: holds fewer than the {shard.examples_in_shard:,} examples that "
                "it should. Prepare the set again, with --file_format=array_record."
            )


def _array_records(path: str) -> Iterator[bytes]:
    from array_record.python import array_record_module  # type: ignore[import-untyped]

    reader = array_record_module.ArrayRecordReader(path)
    count = reader.num_records()
    for start in range(0, count, _ROWS_A_READ):
        yield from reader.read(start, min(start + _ROWS_A_READ, count))


def _parquet_records(path: str) -> Iterator[bytes]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path, page_checksum_verification=True)
    for batch in file.iter_batches(_ROWS_A_READ):
        yield from batch.column(0).to_pylist()


def _tfrecords(path: str) -> Iterator[bytes]:
    """tfds needs TensorFlow for these: a length, its checksum, the record, its checksum."""
    with open(path, "rb") as file:

        def checked(length: int) -> bytes:
            start, data, crc = file.tell(), file.read(length), file.read(4)
            ours = google_crc32c.value(data)
            if crc != struct.pack("<I", ((ours >> 15 | ours << 17) + 0xA282EAD8) % 2**32):
                raise ValueError(f"from byte {start:,}, it is cut short or fails its checksum")
            return data

        while file.peek(1):
            yield checked(int.from_bytes(checked(8), "little"))
