"""Tables with one pixel in each cell: which column holds what, and the rows block by block.

pyarrow parses each block. Where it refuses one, the standard `csv` module reads that block again:
it is ten times slower, but accepts more spellings, and tells the line and column of a real fault.
"""

import array
import dataclasses
import itertools
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from purenet.data._dataset import RawSplit
from purenet.data._labels import natural_key
from purenet.data._options import DataError, listed, quoted
from purenet.data._pixels import fits_an_image, shape_error
from purenet.data.readers._csv import (
    LABEL_NAMES,
    Layout,
    Line,
    bare_name,
    blocks_of_lines,
    counts_up,
    find_layout,
    is_number,
    numbered_series,
    rows_of,
)
from purenet.data.readers._files import File, failed_download, opened

INDEX_NAMES = {
    *("", "id", "index", "idx", "row", "no", "nr", "imageid", "rowid", "level0"),
    *("unnamed0", "unnamed01", "file", "filename", "path"),
}
_PIXEL_NAME = re.compile(r"(p|px|pxl|pix|.*pixels?)?[0-9]+(x[0-9]+)?|r(ow)?[0-9]+c(ol)?[0-9]+")
_FEW_COLUMNS = 64  # Fewer, such as x1 to x4, are likelier to be measurements than 8 x 8 pixels.
_FEW_ROWS = 10  # Fewer say nothing about what a column holds.
_WIDEST_FOR_ARROW = 20_000  # It spends kilobytes and microseconds on each column of each block.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Columns:
    """Column numbers, from 0."""

    pixels: list[int]
    label: int | None
    empty: list[int]  # Margins, which must stay empty.
    ignored: list[int]
    guessed_by: str | None  # "name" or "position", where the label was guessed.


class _Block(NamedTuple):
    pixels: NDArray[np.float32]  # Row after row.
    labels: list[str]
    lines: list[int]


def read_table(file: File, *, may_lack_labels: bool = False) -> RawSplit:
    values, line_numbers = bytearray(), array.array("q")  # Both grow in place.
    labels: list[str] = []
    with opened(file) as stream:
        problem = failed_download(stream.peek(512)[:512])
        blocks = blocks_of_lines(stream)
        try:
            layout = find_layout(first := next(blocks, []), file)
        except (ValueError, DataError):
            if problem:  # Only now, since a title may start as a web page does.
                raise ValueError(f"not a table: {problem}.") from None
            raise
        columns = _find_columns(layout, may_lack_labels=may_lack_labels)
        first = [line for line in first if line[0] >= layout.first_line]
        for lines in itertools.chain([first], blocks):
            block = _with_arrow(lines, layout, columns) or _with_csv(lines, layout, columns)
            what = f"{file}: as float32, the pixels up to line {lines[-1][0]:,} take"
            file.options.check_bytes(len(values) + block.pixels.nbytes, what)
            values += block.pixels.data
            labels += block.labels
            line_numbers.extend(block.lines)

    def cell(example: int, pixel: int | None) -> str:
        column = columns.label if pixel is None else columns.pixels[pixel]
        return f"line {line_numbers[example]:,}, {layout.title(column or 0)}"

    raw = RawSplit(
        images=np.frombuffer(values, np.float32).reshape(-1, len(columns.pixels)),
        labels=None if columns.label is None else np.array(labels, object),
        name=str(file),
        cell=cell,
    )
    if layout.has_title:
        raw.notes += (f"rows from line {layout.first_line:,}, below a title",)
    if columns.guessed_by and raw.labels is not None and columns.label is not None:
        _check_guess(raw.labels, raw.images[:, -1], columns, layout)
        raw.notes += (f"labels from {layout.title(columns.label)}",)
    if columns.ignored:
        raw.notes += (f"without {listed(layout.title(c) for c in columns.ignored)}",)
    return dataclasses.replace(raw, labels=None) if file.options.without_labels else raw


def _find_columns(layout: Layout, *, may_lack_labels: bool) -> _Columns:
    """`may_lack_labels`: the options were written for the training table, and this is another."""
    file, options = layout.file, layout.file.options
    names = layout.header or [""] * layout.width
    filled = [c for c, name in enumerate(names) if name or any(row[c] for row in layout.sample)]
    inside = list(range(min(filled, default=0), max(filled, default=0) + 1))

    def find(option: str, wanted: str, free: list[int]) -> int | None:
        found = columns_named(wanted, names, inside, free)
        if len(found) == 1 or (not found and may_lack_labels):
            return found[0] if found else None
        known = listed(map(quoted, names)) if layout.header else f"1 to {layout.width:,}"
        raise DataError(
            f"{file}: `{option}=` names {wanted!r}, which {len(found) or 'none'} of its columns "
            f"match. They are {known}."
        )

    unwanted = {find("ignore", wanted, inside) for wanted in options.ignore}
    free = _without_index([c for c in inside if c not in unwanted], layout)
    if options.label is None or options.without_labels:
        label, guessed_by = _guess_label(layout, free)
    elif may_lack_labels and fits_an_image(len(free), options):
        label, guessed_by = None, None
    else:
        label, guessed_by = find("label", options.label, free), None

    pixels = [c for c in free if c != label]
    if layout.header and not (options.shape and fits_an_image(len(pixels), options)):
        pixels = _named_as_pixels(names, pixels, file)
    if not fits_an_image(len(pixels), options):
        advice = " `ignore=` leaves out columns that are no pixels, and `label=` names the labels."
        raise shape_error(str(file), len(pixels), options, advice)
    return _Columns(
        pixels=_in_order(pixels, names),
        label=label,
        empty=sorted(set(range(layout.width)) - set(inside)),
        ignored=sorted(set(inside) - {*pixels, label}),
        guessed_by=guessed_by,
    )


def columns_named(wanted: str, names: list[str], inside: list[int], free: list[int]) -> list[int]:
    """Finds columns by name, by number from 1, or as the "first" or the "last" that is free."""
    return (
        [c for c in inside if (str(c + 1) if wanted.isdecimal() else names[c]) == wanted]
        or [c for c in inside if names[c].casefold() == wanted.casefold()]
        or {"first": free[:1], "last": free[-1:]}.get(wanted.lower(), [])
    )


def _check_guess(labels: np.ndarray, last: np.ndarray, columns: _Columns, layout: Layout) -> None:
    """Refuses a guess that the whole file does not bear out. `last` holds each row's last pixel."""
    distinct, inverse = np.unique(labels, return_inverse=True)
    problem = None
    if len(distinct) == len(labels) > _FEW_ROWS:
        problem = "differs in every row, like an index"
    elif columns.guessed_by == "position" and all(map(is_number, distinct)):
        first = np.array([float(name.replace(",", ".")) for name in distinct])[inverse]
        if not first.any():
            problem = "is always 0, like a pixel in a corner"
        elif last.min() < last.max() and (last == np.rint(last)).all():
            # A few rows may well lack a white pixel, so three digits against one must do.
            is_pixel = len(first) < _FEW_ROWS and first.max() < 10 and last.max() >= 100
            if not _like_labels(first) or (_like_labels(last) and not is_pixel):
                problem = "looks no more like labels than the last column does"
    if problem:
        raise DataError(
            f"{layout.file}: cannot tell which column holds the labels: "
            f"{layout.title(columns.label or 0)} {problem}. Pass "
            '`label="first"`, `label="last"` or a name; `ignore=` leaves a column out.'
        )


def _without_index(free: list[int], layout: Layout) -> list[int]:
    """Leaves out the columns that only number or name the rows."""
    if header := layout.header:
        # A nameless column is pandas's index only at the start.
        named_so = {c for c in free if bare_name(header[c]) in INDEX_NAMES}
        return [c for c in free if c not in named_so or (not header[c] and c != free[0])]
    options = layout.file.options
    cells = [row[c] for c in free[:1] for row in layout.sample]
    others = (2, 1) if options.without_labels else (2,)  # The index and the label are no pixels.
    fits = any(fits_an_image(len(free) - count, options) for count in others)
    return free[1:] if fits and len(cells) > 1 and counts_up(cells) else free


def _guess_label(layout: Layout, free: list[int]) -> tuple[int | None, str | None]:
    """Returns the column of labels, and what it was guessed by."""
    file, options = layout.file, layout.file.options
    if header := layout.header:
        named = [c for c in free if bare_name(header[c]) in LABEL_NAMES]
        if len(named) == 1:
            return named[0], None
        if options.shape and not named and fits_an_image(len(free), options):
            return None, None
        odd = named or sorted(set(free) - set(_named_as_pixels(header, free, file)))
        if odd and options.without_labels:
            return None, None
        if len(odd) == 1:
            return odd[0], "name"
        if odd:
            raise DataError(
                f"{file}: cannot tell which column holds the labels, since these are not named "
                f"like the pixels: {listed(layout.title(c) for c in odd)}. "
                "Name it with `label=`."
            )
    # Only the first column is taken on trust; the last must prove itself by holding text.
    if free and all(row[free[-1]] and not is_number(row[free[-1]]) for row in layout.sample):
        return free[-1], "position"
    if fits_an_image(len(free) - 1, options):
        return free[0], "position"
    if not (header or options.without_labels or any(row[-1] for row in layout.sample)):
        raise DataError(
            f"{file}: {layout.title(layout.width - 1)} is empty, so either it lacks its "
            'values or the table has no labels. If it has none, pass `label="none"`.'
        )
    return None, None


def _named_as_pixels(names: list[str], free: list[int], file: File) -> list[int]:
    """Four columns would fill a square whatever they hold, so their names must vouch for them."""
    series = [free[at] for at in numbered_series([names[c] for c in free])]
    if file.options.shape:
        return series if 2 * len(series) > len(free) else free
    is_named_so = series and _PIXEL_NAME.fullmatch(bare_name(names[series[0]]))
    if 2 * len(series) > len(free) and (is_named_so or len(series) >= _FEW_COLUMNS):
        return series
    raise DataError(
        f"{file}: `load` reads pictures, and these columns are not named like pixels (pixel0, "
        f"pixel1, ...): {listed(quoted(names[c]) for c in free)}. For an ordinary table, give "
        "`fit` arrays or pandas frames. If they are pixels, pass `shape=(height, width)`."
    )


def _like_labels(values: np.ndarray) -> bool:
    """A pixel in a corner is nearly always the same, or else reaches up to white."""
    counts = np.unique(values, return_counts=True)[1]
    return bool(counts.max() <= 0.9 * len(values) and values.max() < 200)


def _in_order(pixels: list[int], names: list[str]) -> list[int]:
    """Undoes a sorting of the columns as text: pixel1, pixel10, pixel2, or 1x1, 1x10, 1x2."""
    titles = [names[c].lower() for c in pixels]
    is_series = len(numbered_series(titles)) == len(set(titles)) == len(pixels)
    if is_series and (len(re.findall("[0-9]+", titles[0])) == 1 or titles == sorted(titles)):
        return sorted(pixels, key=lambda c: natural_key(names[c].lower()))
    return pixels


def _with_arrow(lines: list[Line], layout: Layout, columns: _Columns) -> _Block | None:
    """Returns None where pyarrow refuses the block, or might read it otherwise than `_with_csv`."""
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


def _arrow_table(data: bytes, pixel_type: str, layout: Layout, columns: _Columns) -> Any:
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


def _with_csv(lines: list[Line], layout: Layout, columns: _Columns) -> _Block:
    def fault(line: int, column: int, problem: str) -> DataError:
        return DataError(f"{layout.file}, line {line:,}, {layout.title(column)}: {problem}")

    values = array.array("f")
    labels: list[str] = []
    numbers: list[int] = []
    needed = layout.width - sum(column > columns.pixels[0] for column in columns.empty)
    for line, cells in rows_of(lines, layout.delimiter, strict=True):
        if len(cells) < needed or any(cells[layout.width :]):
            is_first = not numbers and line == layout.first_line
            start = quoted(layout.delimiter.join(cells[:40]))
            advice = " If it is a title, pass `skip_lines=`." if is_first else ""
            raise DataError(
                f"{layout.file}, line {line:,}: the other rows have {layout.width:,} cells, but it "
                f"has {len(cells):,}. It starts with {start}.{advice}"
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
