"""Works out from a table's first lines its separator, its header and where its rows start."""

import contextlib
import dataclasses
import itertools
import re
from collections import Counter

from purenet.data._errors import DataError, quoted
from purenet.data._files import File
from purenet.data._options import Options
from purenet.data._table._lines import Line, rows_of

Row = tuple[int, list[str]]
LABEL_NAMES = {
    *("label", "labels", "class", "classes", "target", "y", "category", "digit", "letter"),
    *("character", "classid", "labelid", "classlabel", "classname"),
}
INDEX_NAMES = {
    *("", "id", "index", "idx", "row", "no", "nr", "imageid", "rowid", "level0"),
    *("unnamed0", "unnamed01", "file", "filename", "path"),
}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_SAMPLE_LINES = 40
_SAMPLE_CHARACTERS = 1 << 18


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    delimiter: str
    width: int
    header: list[str] | None
    first_line: int  # Of the examples.
    sample: list[list[str]]  # The first examples that have the right width.


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def find_layout(lines: list[Line], file: File, options: Options) -> Layout:
    sizes = itertools.accumulate(len(text) for _, text in lines[:_SAMPLE_LINES])
    lines = lines[: 3 + sum(size < _SAMPLE_CHARACTERS for size in sizes)]
    delimiter = max("\t;|, ", key=lambda delimiter: _score(lines, delimiter))
    rows = list(rows_of(lines, delimiter, strict=False))
    start = next((index for index, (_, cells) in enumerate(rows) if _is_example(cells)), None)
    if start is None:
        raise DataError(
            f"{file}: its first lines hold no row of pixels"
            + (f"; line {lines[-1][0]:,} is {quoted(lines[-1][1].strip())}" if lines else "")
            + ". If the table starts further down, pass `skip_lines=`.",
            option="skip_lines",
        )
    width = Counter(len(cells) for _, cells in rows[start:]).most_common(1)[0][0]
    at = _header_index(rows, start, width, file, options)
    examples = rows[start if at is None else at + 1 :]
    if not examples:
        raise DataError(f"{file}: has a header, but no rows.")
    header = None if at is None else _fitted(rows[at], width, examples, file)
    sample = [cells for _, cells in examples if len(cells) == width]
    _refuse_thousands(examples, file, options)
    return Layout(
        delimiter=delimiter, width=width, header=header, first_line=examples[0][0], sample=sample
    )


def _score(lines: list[Line], delimiter: str) -> float:
    """The right separator leaves the most numbers and the least else."""
    lines = [(number, text) for number, text in lines[-8:] if delimiter in text]
    if delimiter == " ":
        lines = [(number, text) for number, text in lines if not re.search("[,;\t|]", text)]
    best = 0
    with contextlib.suppress(ValueError):
        for _, cells in rows_of(lines, delimiter, strict=False):
            best = max(best, sum(1 if is_number(cell) else -1 for cell in cells[:999] if cell))
    return best


def _is_example(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return 2 * sum(map(is_number, filled)) > len(filled)


def _header_index(
    rows: list[Row], start: int, width: int, file: File, options: Options
) -> int | None:
    """Rows above the header are titles. A damaged example must pass for neither."""
    above = [
        index
        for index, (_, cells) in enumerate(rows[:start])
        if len(cells) >= width - 1
        and sum(map(bool, cells)) >= max(2, min(width - 2, sum(map(bool, rows[start][1])) - 2))
    ]
    named = [
        index
        for index in range(start)
        if LABEL_NAMES & set(map(plain, rows[index][1])) and sum(map(bool, rows[index][1])) > 2
    ]
    index = next(iter(named or above), start)
    line, cells = rows[index]
    if options.header is not None:
        if not options.header and index < start:
            raise DataError(
                f"{file}, line {line:,}: is no row of pixels, though `header=False`. "
                "`skip_lines=` passes over lines at the top.",
                option="skip_lines",
            )
        return index if options.header else None
    numbers = [cell for cell in cells if is_number(cell)]
    words = [plain(cell) for cell in cells if not is_number(cell)]
    if index < start:
        if named or not numbers:
            return index
    elif LABEL_NAMES.intersection(words) - {"y"} or ("y" in words and _counts_up(numbers)):
        return index
    elif len(numbers) > 257 and (_counts_up(numbers[1:]) or _counts_up(numbers[:-1])):
        return index  # pandas numbers nameless columns, and no row of pixels counts past 255.
    elif len(numbers) < 3 or not _counts_up(numbers):
        return None
    elif not cells[0] and rows[-1][1][0]:
        return index
    raise DataError(
        f"{file}, line {line:,}: {quoted(' '.join(cells))} could be a header or an example. "
        "Pass `header=True` or `header=False`.",
        option="header",
    )


def _counts_up(cells: list[str]) -> bool:
    return any(cells == [str(start + step) for step in range(len(cells))] for start in (0, 1))


def _fitted(header: Row, width: int, examples: list[Row], file: File) -> list[str]:
    line, names = header
    names = [names[0].lstrip("# "), *names[1:]]  # As `numpy.savetxt` writes it.
    if names[:1] == [""] and len(names) == width + 1 and names[-1]:
        names = names[1:]
    if len(names) == width - 1:
        # Either the rows end in a separator, or they start with R's nameless row names.
        names = ["", *names] if any(cells[-1] for _, cells in examples) else [*names, ""]
    if len(names) < width or any(names[width:]):
        raise DataError(
            f"{file}: the header on line {line:,} has {len(names):,} cells, "
            f"but the rows from line {examples[0][0]:,} have {width:,}."
        )
    return names[:width]


def _refuse_thousands(examples: list[Row], file: File, options: Options) -> None:
    if (options.scale or 0) < 1000:
        return
    marked = [
        (line, cell)
        for line, cells in examples
        for cell in cells
        if re.search("[.,]", cell) and is_number(cell)
    ]
    if marked and all(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) for _, cell in marked):
        raise DataError(
            f"{file}, line {marked[0][0]:,}: {marked[0][1]!r} could have a decimal mark or a "
            "thousands separator. Save the numbers with no separator."
        )
