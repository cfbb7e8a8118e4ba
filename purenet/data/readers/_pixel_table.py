"""Tables with one pixel in each cell: which column holds what, and the rows block by block.

pyarrow parses each block. Where it refuses one, the standard `csv` module reads that block again:
it is ten times slower, but accepts more spellings, and tells the line and column of a real fault.
"""

import array
import contextlib
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from purenet.data._dataset import Found, RawSplit, Splits
from purenet.data._labels import natural_key
from purenet.data._options import DataError, Options, listed, quoted
from purenet.data._pixels import fits_an_image, shape_error
from purenet.data._published import mark_if_emnist
from purenet.data.readers import _csv
from purenet.data.readers._csv import FEW_ROWS, Line, Table, bare_name, is_number, numbered_series
from purenet.data.readers._files import File, failed_download, first_bytes
from purenet.data.readers._names import choose_set, pair_up
from purenet.data.readers._records import read_packed

_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_PIXEL_NAME = re.compile(r"(p|px|pxl|pix|.*pixels?)?[0-9]+(x[0-9]+)?|r(ow)?[0-9]+c(ol)?[0-9]+")
_FEW_COLUMNS = 64  # Fewer, such as x1 to x4, are likelier to be measurements than 8 x 8 pixels.
_WIDEST_FOR_ARROW = 20_000  # It spends kilobytes and microseconds on each column of each block.
_Block = tuple[NDArray[np.float32], list[str], list[int]]  # Pixels, labels and line numbers.


def read_pixel_tables(files: list[File], options: Options) -> Found:
    splits: Splits = {}
    pairs = pair_up(files := choose_set(files))
    for split, pair in pairs.items():
        if len(pair) > 1:
            raise DataError(
                f"{pair['labels']}: labels must be a column of the table of pixels, not a file of "
                "their own. Join the two, or load the one file that holds both."
            )
        [file] = pair.values()  # A lone table holds pixels, even if its name says "labels".
        is_further = split != "train" and len(pairs) > 1
        own = read_packed(file, split, is_further) or {split: _read_table(file, is_further)}
        if len(pairs) > 1 and set(own) != {split}:
            raise DataError(f"{file}: holds several splits. Load it by itself.")
        splits |= own
    trained = splits["train"].label_columns if "train" in splits and not options.label else ()
    for raw in splits.values():
        names = list(map(bare_name, raw.label_columns))
        if trained and names != list(map(bare_name, trained)) and set(names) - _csv.LABEL_NAMES:
            raise DataError(
                f"{raw.name}: its labels would come from {listed(raw.label_columns)}, but the "
                f'training table\'s from {listed(trained)}. Pass `label="{",".join(trained)}"`.'
            )
    paths, source = listed(f.path for pair in pairs.values() for f in pair.values()), options.source
    return Found(splits, source if paths == Path(source).name else f"{paths} in {source}", files)


def _read_table(file: File, may_lack_labels: bool) -> RawSplit:
    """`may_lack_labels`: the options were written for the training table, and this is another."""
    try:
        table = _csv.find_layout(file)
    except DataError:  # Only then, since a title may start as a web page does.
        if problem := failed_download(first_bytes(file)):
            raise DataError(f"{file}: not a table: {problem}.") from None
        raise
    marked = [c for row in table.sample for c in row if re.search("[.,]", c) and is_number(c)]
    if marked and (file.options.scale or 0) >= 1000 and all(map(_THOUSANDS.fullmatch, marked)):
        raise DataError(
            f"{file}: {marked[0]!r} could have a decimal mark or a thousands separator. "
            "Save the numbers with no separator."
        )
    mark = min((mark for cell in marked for mark in ".," if mark in cell), default=None)
    pixels, label, guessed_by = _find_columns(table, may_lack_labels)
    values, line_numbers, labels = bytearray(), array.array("q"), []  # They grow in place.
    for lines in _csv.blocks_of_lines(file, table.first_line):
        parsed = _with_arrow(lines, table, pixels, label, mark)
        block, texts, numbers = parsed or _with_csv(lines, table, pixels, label)
        what = f"{file}: as float32, the pixels up to line {lines[-1][0]:,} take"
        file.options.check_bytes(len(values) + block.nbytes, what)
        values += block.data
        labels += texts
        line_numbers.extend(numbers)

    def cell(example: int, pixel: int | None) -> str:
        column = label if pixel is None else pixels[pixel]
        return f"line {line_numbers[example]:,}, {table.title(column or 0)}"

    images = np.frombuffer(values, np.float32).reshape(-1, len(pixels))
    raw = RawSplit(images, None, str(file), cell=cell)
    if table.has_title:
        raw.notes += (f"rows from line {table.first_line:,}, below a title",)
    if guessed_by and label is not None:
        if doubt := _doubt_about(np.array(labels, object), images[:, -1], guessed_by):
            raise DataError(
                f"{file}: cannot tell which column holds the labels: {table.title(label)} {doubt}. "
                'Pass `label="first"`, `label="last"` or a name; `ignore=` leaves a column out.'
            )
        raw.notes += (f"labels from {table.title(label)}",)
    if ignored := sorted(set(table.inside) - {*pixels, label}):
        _check_is_one_split(table, ignored)
        raw.notes += (f"without {listed(map(table.title, ignored))}",)
    if label is not None and not file.options.without_labels:
        raw.labels = np.array(labels, object)
        raw.label_columns = (table.header[label],) if table.header[label] else ()
    mark_if_emnist(raw, file.parts[-1])
    return raw


def _check_is_one_split(table: Table, left_out: list[int]) -> None:
    """Without the column that tells them apart, test rows would be trained on."""
    for c in set(left_out) - table.ignored:
        is_split = bare_name(table.header[c]) in _csv.SPLIT_COLUMNS
        if is_split and len(names := {cells[c].lower() for _, cells in table.rows()}) > 1:
            raise DataError(
                f"{table.file}: {table.title(c)} divides the rows into {listed(sorted(names))}. "
                "Save each split as a table of its own, such as train.csv, or load all rows as "
                f'one with `ignore="{table.header[c]}"`.'
            )


def _find_columns(table: Table, may_lack_labels: bool) -> tuple[list[int], int | None, str | None]:
    """Returns the columns of pixels, that of labels, and what that one was guessed by."""
    file, options, names = table.file, table.file.options, table.header

    def find(option: str, wanted: str, free: list[int] | None = None) -> int | None:
        if len(found := table.named(wanted, free)) == 1 or (not found and may_lack_labels):
            return found[0] if found else None
        known = listed(map(quoted, names)) if any(names) else f"1 to {len(names):,}"
        raise DataError(
            f"{file}: `{option}=` names {wanted!r}, which {len(found) or 'none'} of its columns "
            f"match. They are {known}."
        )

    unwanted = {find("ignore", wanted) for wanted in options.ignore}
    free = [c for c in table.inside if c not in unwanted]
    if any(names):  # A nameless column is pandas's index only at the start.
        indices = {c for c in free if bare_name(names[c]) in _csv.INDEX_NAMES}
        free = [c for c in free if c not in indices or (not names[c] and c != free[0])]
    elif free and len(table.sample) > 1 and _csv.counts_up(table.cells(free[0])):
        others = (2, 1) if options.without_labels else (2,)  # The index, and any label.
        if any(fits_an_image(len(free) - count, options) for count in others):
            free = free[1:]

    if options.label is None or options.without_labels:
        label, guessed_by = _guess_label(table, free)
    else:
        is_absent = may_lack_labels and fits_an_image(len(free), options)
        label, guessed_by = None if is_absent else find("label", options.label, free), None
    pixels = [c for c in free if c != label]
    if any(names) and not (options.shape and fits_an_image(len(pixels), options)):
        pixels = _named_as_pixels(table, pixels)
    if not fits_an_image(len(pixels), options):
        advice = " `ignore=` leaves out columns that are no pixels, and `label=` names the labels."
        raise shape_error(str(file), len(pixels), options, advice)
    # The columns may have been sorted as text: pixel1, pixel10, pixel2, or 1x1, 1x10, 1x2.
    titles = [names[c].lower() for c in pixels]
    is_series = len(numbered_series(titles)) == len(set(titles)) == len(pixels)
    if is_series and (len(re.findall("[0-9]+", titles[0])) == 1 or titles == sorted(titles)):
        pixels.sort(key=lambda c: natural_key(names[c].lower()))
    return pixels, label, guessed_by


def _doubt_about(labels: np.ndarray, last: np.ndarray, guessed_by: str) -> str | None:
    """Says why the whole file does not bear a guess out. `last` holds each row's last pixel."""

    def are_like_labels(values: np.ndarray) -> bool:
        """A pixel in a corner is nearly always the same, or else reaches up to white."""
        counts = np.unique(values, return_counts=True)[1]
        return bool(counts.max() <= 0.9 * len(values) and values.max() < 200)

    distinct, inverse = np.unique(labels, return_inverse=True)
    if len(distinct) == len(labels) > FEW_ROWS:
        return "differs in every row, like an index"
    if guessed_by == "position" and all(map(is_number, distinct)):
        first = np.array([float(name.replace(",", ".")) for name in distinct])[inverse]
        if not first.any():
            return "is always 0, like a pixel in a corner"
        if last.min() < last.max() and (last == np.rint(last)).all():
            # A few rows may well lack a white pixel, so three digits against one must do.
            is_pixel = len(first) < FEW_ROWS and first.max() < 10 and last.max() >= 100
            if not are_like_labels(first) or (are_like_labels(last) and not is_pixel):
                return "looks no more like labels than the last column does"
    return None


def _guess_label(table: Table, free: list[int]) -> tuple[int | None, str | None]:
    file, options, header = table.file, table.file.options, table.header
    if any(header):
        if len(named := [c for c in free if bare_name(header[c]) in _csv.LABEL_NAMES]) == 1:
            return named[0], None
        if options.shape and not named and fits_an_image(len(free), options):
            return None, None
        odd = named or sorted(set(free) - set(_named_as_pixels(table, free)))
        if odd[1:] and not options.without_labels:
            raise DataError(
                f"{file}: cannot tell which column holds the labels, since these are not named "
                f"like the pixels: {listed(map(table.title, odd))}. Name it with `label=`."
            )
        if odd:
            return None if options.without_labels else odd[0], "name"
    # Only the first column is taken on trust; the last must prove itself by holding text.
    if free and all(cell and not is_number(cell) for cell in table.cells(free[-1])):
        return free[-1], "position"
    if fits_an_image(len(free) - 1, options):
        return free[0], "position"
    if not (any(header) or options.without_labels or any(table.cells(-1))):
        raise DataError(
            f"{file}: {table.title(len(header) - 1)} is empty, so either it lacks its "
            'values or the table has no labels. If it has none, pass `label="none"`.'
        )
    return None, None


def _named_as_pixels(table: Table, free: list[int]) -> list[int]:
    """Four columns would fill a square whatever they hold, so their names must vouch for them."""
    file, names = table.file, table.header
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


def _with_arrow(
    lines: list[Line], table: Table, pixels: list[int], label: int | None, mark: str | None
) -> _Block | None:
    """Returns None where pyarrow refuses the block, or might read it otherwise than `_with_csv`."""
    # A row of several lines, or a quote that pyarrow would close for us.
    has_open_quote = any('"' in text and text.count('"') % 2 for _, text in lines)
    if has_open_quote or len(table.header) > _WIDEST_FOR_ARROW:
        return None
    import pyarrow
    from pyarrow import csv

    data = "".join(text for _, text in lines).encode(errors="surrogatepass")
    names = list(map(str, range(len(table.header))))
    # Bytes parse twice as fast as floats, but there pyarrow would take hexadecimal too.
    are_bytes = not mark and not any(x in data and b"0" + x in data for x in (b"x", b"X"))
    for dtype in ("uint8", "float32") if are_bytes else ("float32",):
        types = dict.fromkeys(names, "string") | dict.fromkeys(map(str, pixels), dtype)
        with contextlib.suppress(pyarrow.ArrowInvalid):
            columns = csv.read_csv(
                pyarrow.py_buffer(data),
                csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                csv.ParseOptions(delimiter=table.delimiter),
                csv.ConvertOptions(column_types=types, null_values=[], decimal_point=mark or "."),
            )
            break
    else:
        return None
    margins = (columns[c].to_pylist() for c in range(len(names)) if c not in table.inside)
    labels = [] if label is None else columns[label].to_pylist()
    # To pyarrow, a quote after a space is part of the text.
    if len(columns) != len(lines) or any(map(any, margins)) or '"' in "".join(labels):
        return None
    values = np.ascontiguousarray(np.stack([columns[c].to_numpy() for c in pixels]).T, np.float32)
    return values, [text.strip() for text in labels], [number for number, _ in lines]


def _with_csv(lines: list[Line], table: Table, pixels: list[int], label: int | None) -> _Block:
    def fault(line: int, column: int, problem: str) -> DataError:
        return DataError(f"{table.file}, line {line:,}, {table.title(column)}: {problem}")

    values, labels, numbers, width = array.array("f"), [], [], len(table.header)
    margins = [column for column in range(width) if column not in table.inside]
    for line, cells in _csv.rows_of(table.file, lines, table.delimiter, strict=True):
        if len(cells) < table.inside.stop or any(cells[width:]):
            advice = " If it is a title, pass `skip_lines=`." if line == table.first_line else ""
            raise DataError(
                f"{table.file}, line {line:,}: the other rows have {width:,} cells, but it has "
                f"{len(cells):,}. It starts with {quoted(table.delimiter.join(cells))}.{advice}"
            )
        for column in margins:
            if any(cells[column : column + 1]):
                raise fault(line, column, f"holds {quoted(cells[column])}, but is empty above.")
        for column in pixels:
            if not (cell := cells[column]):
                raise fault(line, column, "the cell is empty, and a pixel needs a number.")
            if not is_number(cell):
                advice = "If the column holds no pixels, name it in `ignore=` or `label=`."
                raise fault(line, column, f"{quoted(cell)} is not a number. {advice}")
            values.append(float(cell.replace(",", ".")))
        if label is not None:
            labels.append(cells[label])
        numbers.append(line)
    return np.frombuffer(values, np.float32), labels, numbers
