"""A table's text as numbered lines, and its layout: the separator, the header and the first row."""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator

from purenet.data._options import DataError, quoted
from purenet.data.readers._files import File, opened

Line = tuple[int, str]  # Its number from 1, as an editor shows it, and its text.
_BLANK = ' \t\n,;|"\xa0\x1a\ufeff'  # A spreadsheet saves an empty row as its separators.
_BLOCK_CHARACTERS = 4 << 20
_BLOCK_LINES = 50_000
Row = tuple[int, list[str]]
LABEL_NAMES = {
    *("label", "labels", "class", "classes", "target", "y", "category", "digit", "letter"),
    *("character", "classid", "labelid", "classlabel", "classname"),
}
FEW_ROWS = 10  # Fewer say nothing about what a column holds.
SPLIT_COLUMNS = ("usage", "split")
INDEX_NAMES = {
    *("", "id", "index", "idx", "row", "no", "nr", "imageid", "rowid", "level0"),
    *("unnamed0", "unnamed01", "file", "filename", "path"),
}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_SAMPLE_LINES = 200
_LAYOUT_LINES = 43
_SAMPLE_CHARACTERS = 1 << 18


def _lines(file: File) -> Iterator[Line]:
    options = file.options
    longest, number = max(1 << 20, options.max_bytes >> 10), 0
    with opened(file) as stream:
        # JSON's rule serves any text that starts in ASCII: a byte-order mark, else its zeros.
        encoding = options.encoding or json.detect_encoding(stream.peek(4)[:4])
        # A stray byte in a title does no harm, and one in a cell is reported with its place.
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        try:
            while line := text.readline(longest):
                number += 1
                if "\0" in line:
                    raise ValueError(
                        f"line {number:,} has a zero byte: it is damaged, or not a table. Unpack "
                        "any archive but zip, tar and gzip; save pickles, HDF5, Parquet or Excel "
                        "as .npz or CSV."
                    )
                if len(line) == longest:
                    raise DataError(
                        f"{file}, line {number:,}: longer than the limit of {longest:,} "
                        "characters, which is 1/1024 of `max_bytes=`."
                    )
                if number > options.skip_lines:
                    yield number, line
        except UnicodeError as error:
            raise ValueError(
                f"after line {number:,} it is not {encoding} text ({error}). "
                "If it has another encoding, pass `encoding=`."
            ) from None


def blocks_of_lines(file: File, first: int = 1, size: int = 0) -> Iterator[list[Line]]:
    """Yields the lines from `first` on, without empty rows, in blocks that end between rows."""
    block: list[Line] = []
    characters = quotes = 0
    for number, line in _lines(file):
        if number < first or (not line.lstrip(_BLANK) and not quotes % 2):
            continue
        block.append((number, line if block else line.lstrip("\ufeff")))
        characters += len(line)
        quotes += line.count('"') if '"' in line else 0
        # Inside quotes a row goes on, unless that was a stray quote.
        fullness = max(characters / _BLOCK_CHARACTERS, len(block) / (size or _BLOCK_LINES))
        if fullness >= 1 + quotes % 2 and len(block) > 2:
            yield block
            block, characters, quotes = [], 0, 0
    if block:
        yield block


def first_lines(file: File) -> list[Line]:
    """Returns some lines to guess a layout from, and fewer if they are long."""
    lines = next(blocks_of_lines(file, size=_SAMPLE_LINES), [])[:_SAMPLE_LINES]
    sizes = itertools.accumulate(len(text) for _, text in lines)
    return lines[: 3 + sum(size < _SAMPLE_CHARACTERS for size in sizes)]


def rows_of(file: File, lines: list[Line], delimiter: str, strict: bool = False) -> Iterator[Row]:
    """Yields each row's first line, and its cells with no spaces around them."""
    texts = (text for _, text in lines)
    if strict:  # Strict parsing refuses a space after a closing quote.
        texts = (re.sub(rf'" +(?=[{delimiter}\n]|$)', '"', text) for text in texts)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=strict)
    start = 0
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield lines[start][0], cells
            start = reader.line_num
    except csv.Error as error:
        problem = f"line {lines[start][0]:,} has a stray quote, or an endless cell ({error})"
        raise DataError(f"{file}: {problem}.") from None


@dataclasses.dataclass(eq=False)
class Table:
    """One way to read a file as a table. Columns are numbered from 0."""

    file: File
    delimiter: str
    header: list[str]  # A name for each column, or empty ones if the file has none.
    first_line: int  # Of the examples.
    sample: list[list[str]]  # The first examples.
    has_title: bool = False

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.sample]

    @functools.cached_property
    def filled(self) -> list[int]:
        return [c for c, name in enumerate(self.header) if name or any(self.cells(c))]

    @functools.cached_property
    def inside(self) -> range:
        """The columns between the empty margins."""
        return range(min(self.filled, default=0), max(self.filled, default=0) + 1)

    def named(self, wanted: str, free: list[int] | None = None) -> list[int]:
        """Finds columns by name, by number from 1, or as the "first" or the "last" of `free`."""
        names, free = self.header, self.filled if free is None else free
        return (
            [c for c in self.inside if (str(c + 1) if wanted.isdecimal() else names[c]) == wanted]
            or [c for c in self.inside if names[c].casefold() == wanted.casefold()]
            or {"first": free[:1], "last": free[-1:]}.get(wanted.lower(), [])
        )

    @functools.cached_property
    def ignored(self) -> set[int]:
        return {column for wanted in self.file.options.ignore for column in self.named(wanted)}

    def rows(self) -> Iterator[Row]:
        for lines in blocks_of_lines(self.file, self.first_line):
            yield from rows_of(self.file, lines, self.delimiter, strict=True)

    def title(self, column: int) -> str:
        """Names a column as messages do: `column 3 ('pixel2')`."""
        name = self.header[column]
        return f"column {column + 1:,}" + (f" ({quoted(name)})" if name else "")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def bare_name(name: str) -> str:
    """Keeps a name's letters and digits, in lower case: "Class ID" is "classid"."""
    return re.sub(r"[\W_]", "", name.casefold())


def numbered_series(names: list[str]) -> list[int]:
    """Finds the largest group of names that differ only in their numbers: pixel0, pixel1, ..."""
    patterns = [re.sub(r"[0-9]+", "0", bare_name(name)) for name in names]
    counts = Counter(pattern for pattern in patterns if "0" in pattern)
    usual = max(counts, key=counts.__getitem__, default=None)
    return [at for at, pattern in enumerate(patterns) if pattern == usual]


def find_layout(file: File) -> Table:
    """Finds the separator, the header and the first row of a table with a pixel in each cell."""
    lines = first_lines(file)[:_LAYOUT_LINES]

    def score(delimiter: str) -> int:
        """The right separator leaves the most numbers and the least else."""
        last = [(number, text) for number, text in lines[-8:] if delimiter in text]
        last = [line for line in last if delimiter != " " or not re.search("[,;\t|]", line[1])]
        best = 0
        with contextlib.suppress(DataError):
            for _, cells in rows_of(file, last, delimiter):
                best = max(best, sum(1 if is_number(cell) else -1 for cell in cells[:999] if cell))
        return best

    rows = list(rows_of(file, lines, delimiter := max("\t;|, ", key=score)))
    start = next((index for index, (_, cells) in enumerate(rows) if _is_example(cells)), None)
    if start is None:
        end = f" up to line {lines[-1][0]:,}, {quoted(lines[-1][1].strip())}" if lines else ""
        raise DataError(
            f"{file}: has no rows of pixels{end}. If the table starts further down, pass "
            "`skip_lines=`. If it names picture files, load the folder that holds it and them.",
            option="skip_lines",
        )
    # Titles are short and hold few numbers, so the table's width is where most numbers are.
    width = statistics.mode(len(cells) for _, cells in rows for cell in cells if is_number(cell))
    at = _header_index(rows, width, file)
    if not (examples := rows[start if at is None else at + 1 :]):
        raise DataError(f"{file}: has a header, but no rows.")
    line, given = (0, [""] * width) if at is None else rows[at]
    names = [given[0].lstrip("# "), *given[1:]]  # As `numpy.savetxt` writes it.
    if given[0] == "#" and len(names) == width + 1:
        names = names[1:]
    if len(names) == width - 1:
        # Either the rows end in a separator, or they start with R's nameless row names.
        names = ["", *names] if any(cells[-1] for _, cells in examples) else [*names, ""]
    if len(names) < width or any(names[width:]):
        raise DataError(
            f"{file}: the header on line {line:,} has {len(names):,} cells, "
            f"but the rows from line {examples[0][0]:,} have {width:,}."
        )
    sample = [cells for _, cells in examples if len(cells) == width]
    has_title = (start if at is None else at) > 0
    return Table(file, delimiter, names[:width], examples[0][0], sample, has_title)


def _is_example(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * sum(map(is_number, filled)) > len(filled)


def _header_index(rows: list[Row], width: int, file: File) -> int | None:
    """Returns the header's place in `rows`, or None if there is none.

    Whatever stands above it is a title, short of a whole example.
    """
    counts = [sum(map(is_number, cells)) if len(cells) == width else 0 for _, cells in rows]
    whole = statistics.median_high(count for count in counts for _ in range(count))
    first = next(at for at, count in enumerate(counts) if count >= whole)
    verdicts = {
        at: _is_header(cells, rows[-1][1])
        for at, (_, cells) in enumerate(rows[: first + 1])
        if sum(map(bool, cells)) >= max(2, whole - 1)
        or (_names_labels(cells) and len(numbered_series(cells)) > 1)
    }
    headers = ((at, rows[at][1]) for at, verdict in verdicts.items() if verdict is not False)
    likeness = {at: len({*cells} - {""}) + len(numbered_series(cells)) for at, cells in headers}
    at = max(likeness, key=likeness.__getitem__, default=first)
    is_header = verdicts.get(at, False) if file.options.header is None else file.options.header
    if is_header is None:
        raise DataError(
            f"{file}, line {rows[at][0]:,}: {quoted(' '.join(rows[at][1]))} could be a header or "
            "an example. Pass `header=True` or `header=False`."
        )
    if not is_header and not _is_example(rows[at][1]):
        raise DataError(
            f"{file}, line {rows[at][0]:,}: is no row of pixels. `skip_lines=` passes over it.",
            option="skip_lines",
        )
    return at if is_header else None


def _is_header(cells: list[str], example: list[str]) -> bool | None:
    """Returns None where the row could be a header or an example."""
    numbers = [cell for cell in cells if is_number(cell)]
    if not _is_example(cells):
        are_names = not numbers and 2 * len(set(cells)) > sum(map(bool, cells))
        return True if are_names or _names_labels(cells) else None
    # pandas numbers nameless columns, and no row of pixels counts past 255.
    if len(numbers) > 257 and any(map(counts_up, (numbers[1:], numbers[:-1]))):
        return True
    if len(numbers) < 3 or not counts_up(numbers):
        values = [float(number.replace(",", ".")) for number in numbers]  # As 10, 20, 30.
        return len(values) > 2 and _names_labels(cells) and values == sorted(set(values))
    return True if _names_labels(cells) or (example[0] and not cells[0]) else None


def _names_labels(cells: list[str]) -> bool:
    return not LABEL_NAMES.isdisjoint(map(bare_name, cells))


def counts_up(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..."""
    return any(cells == [str(start + step) for step in range(len(cells))] for start in (0, 1))
