"""Reads a table block by block.

pyarrow parses each block. Where it refuses one, the standard `csv` module reads that block again:
it is ten times slower, but accepts more spellings, and tells the line and column of a real fault.
"""

import array
import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from purenet.data._errors import DataError, listed, quoted
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data.readers._files import File
from purenet.data.readers._stream import failed_download, opened
from purenet.data.readers._table._columns import Columns, check_guess, find_columns
from purenet.data.readers._table._layout import Layout, column_title, find_layout, is_number
from purenet.data.readers._table._lines import Line, blocks_of_lines, rows_of

_WIDEST_FOR_ARROW = 20_000  # It spends kilobytes and microseconds on each column of each block.


class _Block(NamedTuple):
    pixels: NDArray[np.float32]  # Row after row.
    labels: list[str]
    lines: list[int]


def read_table(file: File, options: Options, *, may_lack_labels: bool = False) -> Part:
    values, line_numbers = bytearray(), array.array("q")  # Both grow in place.
    labels: list[str] = []
    with opened(file, options) as stream:
        problem = failed_download(stream.peek(512)[:512])
        blocks = blocks_of_lines(stream, file, options)
        try:
            layout = find_layout(first := next(blocks, []), file, options)
        except (ValueError, DataError):
            if problem:  # Only now, since a title may start as a web page does.
                raise ValueError(f"not a table: {problem}.") from None
            raise
        columns = find_columns(layout, file, options, may_lack_labels=may_lack_labels)
        first = [line for line in first if line[0] >= layout.first_line]
        for lines in itertools.chain([first], blocks):
            block = _with_arrow(lines, layout, columns) or _with_csv(lines, layout, columns, file)
            what = f"{file}: as float32, the pixels up to line {lines[-1][0]:,} take"
            options.check_bytes(len(values) + block.pixels.nbytes, what)
            values += block.pixels.data
            labels += block.labels
            line_numbers.extend(block.lines)

    def cell(example: int, pixel: int | None) -> str:
        column = columns.label if pixel is None else columns.pixels[pixel]
        return f"line {line_numbers[example]:,}, {column_title(column or 0, layout)}"

    part = Part(
        images=np.frombuffer(values, np.float32).reshape(-1, len(columns.pixels)),
        labels=None if columns.label is None else np.array(labels, object),
        name=str(file),
        cell=cell,
    )
    if layout.has_title:
        part.notes += (f"rows from line {layout.first_line:,}, below a title",)
    if columns.guessed_by and part.labels is not None and columns.label is not None:
        check_guess(part.labels, part.images[:, -1], columns, layout, file)
        part.notes += (f"labels from {column_title(columns.label, layout)}",)
    if columns.ignored:
        part.notes += (f"without {listed(column_title(c, layout) for c in columns.ignored)}",)
    return dataclasses.replace(part, labels=None) if options.without_labels else part


def _with_arrow(lines: list[Line], layout: Layout, columns: Columns) -> _Block | None:
    """None where pyarrow refuses the block, or might read it otherwise than `_with_csv`."""
    if layout.width > _WIDEST_FOR_ARROW:
        return None
    text = "".join(text for _, text in lines)
    if '"' in text and any(line.count('"') % 2 for _, line in lines):
        return None  # A row of several lines, or a quote that pyarrow would close for us.
    data = text.encode(errors="surrogatepass")
    # Bytes parse twice as fast as floats, but there pyarrow would take hexadecimal too.
    are_bytes = not layout.decimal_mark and not any(x in text and f"0{x}" in text for x in "xX")
    table = _arrow_table(data, "uint8", layout, columns) if are_bytes else None
    if table is None and (table := _arrow_table(data, "float32", layout, columns)) is None:
        return None
    if table.num_rows != len(lines) or any(any(table[c].to_pylist()) for c in columns.empty):
        return None
    labels = [] if columns.label is None else table[columns.label].to_pylist()
    if any('"' in label for label in set(labels)):
        return None  # To pyarrow, a quote after a space is part of the text.
    by_column = np.stack([table[column].to_numpy() for column in columns.pixels])
    pixels = np.ascontiguousarray(by_column.T, np.float32)
    return _Block(pixels, [label.strip() for label in labels], [number for number, _ in lines])


def _arrow_table(data: bytes, pixel_type: str, layout: Layout, columns: Columns) -> Any:
    import pyarrow
    from pyarrow import csv

    names = [str(column) for column in range(layout.width)]
    types = dict.fromkeys(names, pyarrow.string())
    types |= dict.fromkeys(map(str, columns.pixels), pyarrow.type_for_alias(pixel_type))
    mark = layout.decimal_mark or "."
    try:
        return csv.read_csv(
            pyarrow.py_buffer(data),
            csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(delimiter=layout.delimiter),
            csv.ConvertOptions(column_types=types, null_values=[], decimal_point=mark),
        )
    except pyarrow.ArrowInvalid:
        return None


def _with_csv(lines: list[Line], layout: Layout, columns: Columns, file: File) -> _Block:
    def fault(line: int, column: int, problem: str) -> DataError:
        return DataError(f"{file}, line {line:,}, {column_title(column, layout)}: {problem}")

    values = array.array("f")
    labels: list[str] = []
    numbers: list[int] = []
    needed = layout.width - sum(column > columns.pixels[0] for column in columns.empty)
    for line, cells in rows_of(lines, layout.delimiter, strict=True):
        if len(cells) < needed or any(cells[layout.width :]):
            is_first = not numbers and line == layout.first_line
            advice = " If it is a title, pass `skip_lines=`." if is_first else ""
            raise DataError(
                f"{file}, line {line:,}: the other rows have {layout.width:,} cells, but it "
                f"has {len(cells):,}. It starts with {quoted(layout.delimiter.join(cells[:40]))}."
                + advice
            )
        for column in columns.empty:
            if any(cells[column : column + 1]):
                raise fault(line, column, f"holds {quoted(cells[column])}, but is empty above.")
        for column in columns.pixels:
            if not (cell := cells[column]):
                raise fault(line, column, "the cell is empty, and a pixel needs a number.")
            if not is_number(cell):
                advice = "If the column holds no pixels, name it in `ignore=` or `label=`."
                raise fault(line, column, f"{quoted(cell)} is not a number. {advice}")
            values.append(float(cell.replace(",", ".")))
        if columns.label is not None:
            labels.append(cells[columns.label])
        numbers.append(line)
    return _Block(np.frombuffer(values, np.float32), labels, numbers)
