"""Loads a folder's files once, to float32 pictures and int32 labels, and checks every value."""

import gzip
import importlib
from pathlib import Path

import numpy as np

from benchmarks._machine import cpu_facts, peak_resident_bytes, version_facts
from benchmarks._worker import Turns
from benchmarks.files import _layout
from benchmarks.step._job import PICTURE_SHAPE

Splits = list[tuple[np.ndarray, np.ndarray]]


def run(turns: Turns, *, reader: str, form: str, folder: str, count: int) -> None:
    if reader == "purenet":  # pyarrow is imported within the turn, by `load` and by its peer alike.
        importlib.import_module("purenet")
    before = peak_resident_bytes()
    turns.start()
    splits = _READERS[reader](Path(folder, _layout.CSV if form == "csv" else ""))
    seconds, facts = turns.stop(), cpu_facts()
    _check(splits, Path(folder), _layout.idx_sizes(count) if form == "idx" else [count])
    files = [path for path in Path(folder).iterdir() if path.name != _layout.DIGITS]
    turns.report(
        seconds,
        facts | version_facts(reader),
        added_bytes=facts["peak_bytes"] - before,
        file_bytes=sum(path.stat().st_size for path in files),
        array_bytes=sum(array.nbytes for split in splits for array in split),
    )


def _with_purenet(source: Path) -> Splits:
    import purenet as pn

    data = pn.data.load(source)
    return [split for split in (data.train, data.test) if split is not None]


def _with_numpy(folder: Path) -> Splits:
    def read(name: str, header_bytes: int) -> np.ndarray:
        with gzip.open(folder / name) as file:
            return np.frombuffer(file.read(), np.uint8, offset=header_bytes)

    return [
        (
            np.divide(read(pictures, 16), 255, dtype=np.float32).reshape(-1, *PICTURE_SHAPE),
            read(labels, 8).astype(np.int32),
        )
        for pictures, labels in _layout.IDX
    ]


def _with_pyarrow(path: Path) -> Splits:
    import pyarrow.csv

    with path.open() as file:
        types = dict.fromkeys(file.readline().strip().split(","), pyarrow.uint8())
    table = pyarrow.csv.read_csv(
        path,
        # Its own blocks of 1 MB are slow for so many columns.
        read_options=pyarrow.csv.ReadOptions(block_size=2**23),
        convert_options=pyarrow.csv.ConvertOptions(column_types=types),
    )
    pictures, start = np.empty((len(table), len(types) - 1), np.float32), 0
    for batch in table.to_batches():
        pixels = np.stack([column.to_numpy() for column in batch.columns[1:]]).T
        np.divide(pixels, 255, out=pictures[start : start + len(batch)], dtype=np.float32)
        start += len(batch)
    return [(pictures.reshape(-1, *PICTURE_SHAPE), table["label"].to_numpy().astype(np.int32))]


def _check(splits: Splits, folder: Path, counts: list[int]) -> None:
    with np.load(folder / _layout.DIGITS) as digits:
        wanted = np.divide(digits["pixels"], 255, dtype=np.float32), digits["labels"]
    for split, count in zip(splits, counts, strict=True):
        for array, repeated in zip(split, wanted, strict=True):
            if len(array) != count or array.dtype != repeated.dtype:
                raise ValueError(f"it read {array.dtype}{array.shape} for {count:,} pictures")
            for start in range(0, count, len(repeated)):
                part = array[start : start + len(repeated)]
                if not np.array_equal(part, repeated[: len(part)]):
                    raise ValueError("it read other values than were written")


_READERS = {"purenet": _with_purenet, "numpy": _with_numpy, "pyarrow": _with_pyarrow}
