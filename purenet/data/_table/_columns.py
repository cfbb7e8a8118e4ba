"""Which of a table's columns hold the pixels, which the label, and which neither."""

import dataclasses
import re
from collections import Counter

import numpy as np

from purenet.data._errors import DataError, listed, quoted
from purenet.data._files import File
from purenet.data._options import Options
from purenet.data._pixels import fits_a_picture, shape_error
from purenet.data._table._layout import INDEX_NAMES, LABEL_NAMES, Layout, is_number, plain

_WHERE = 'Pass `label="first"`, `label="last"`, a column\'s name or number, or `label="none"`.'
_FEW_ROWS = 10  # Fewer say nothing about what a column holds.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    pixels: list[int]
    label: int | None
    empty: list[int]  # Margins, which must stay empty.
    ignored: list[int]
    guessed_by: str | None  # "name" or "position", where nothing said which is the label.


def title(column: int, layout: Layout) -> str:
    name = layout.header[column] if layout.header else ""
    return f"column {column + 1:,}" + (f" ({quoted(name)})" if name else "")


def find_columns(layout: Layout, file: File, options: Options, *, may_lack_labels: bool) -> Columns:
    names = layout.header or [""] * layout.width
    filled = [c for c, name in enumerate(names) if name or any(row[c] for row in layout.sample)]
    free = list(range(filled[0], filled[-1] + 1))
    empty = [*range(free[0]), *range(free[-1] + 1, layout.width)]

    def find(option: str, wanted: str) -> int | None:
        found = [c for c in free if names[c] == wanted and not wanted.isdecimal()]
        found = found or [
            c for c in free if wanted.casefold() == names[c].casefold() and not wanted.isdecimal()
        ]
        found = found or {"first": free[:1], "last": free[-1:]}.get(wanted.lower(), [])
        found = found or [c for c in free if str(c + 1) == wanted]
        if len(found) == 1 or (not found and may_lack_labels):
            return found[0] if found else None
        known = listed(map(quoted, names)) if layout.header else f"1 to {layout.width:,}"
        raise DataError(
            f"{file}: `{option}=` names {wanted!r}, which {len(found) or 'none'} of its columns "
            f"match. They are {known}.",
            option=option,
        )

    ignored = [c for wanted in options.ignore if (c := find("ignore", wanted)) is not None]
    free = [c for c in free if c not in ignored]
    wanted = None if options.without_labels else options.label
    by_place = wanted is not None and wanted.lower() in ("first", "last")
    label = find("label", wanted) if wanted is not None and not by_place else None
    ignored += _index_columns(layout, [c for c in free if c != label], options, label is not None)
    free = [c for c in free if c not in ignored]
    guessed_by = None
    if wanted is None:
        label, guessed_by = _guess_label(layout, free, file, options)
        if options.without_labels and guessed_by:
            label = guessed_by = None
    elif may_lack_labels and fits_a_picture(len(free), options):
        label = None
    elif by_place:
        label = find("label", wanted)
    pixels = [c for c in free if c != label]
    if not fits_a_picture(len(pixels), options):
        advice = " `ignore=` leaves out columns that are no pixels, and `label=` names the labels."
        raise shape_error(str(file), len(pixels), options, advice)
    if options.without_labels and label is not None:
        ignored, label = [*ignored, label], None
    return Columns(
        pixels=_in_order(pixels, names),
        label=label,
        empty=empty,
        ignored=ignored,
        guessed_by=guessed_by,
    )


def check_guess(
    labels: np.ndarray, last: np.ndarray, columns: Columns, layout: Layout, file: File
) -> None:
    """Refuses a guess that the whole file does not bear out. `last` holds each row's last pixel."""
    assert columns.label is not None
    distinct, inverse = np.unique(labels, return_inverse=True)
    problem = None
    if len(distinct) == len(labels) > _FEW_ROWS:
        problem = "differs in every row, like an index (which `ignore=` leaves out)"
    elif columns.guessed_by == "position" and all(map(is_number, distinct)):
        first = np.array([float(name.replace(",", ".")) for name in distinct])[inverse]
        if not first.any():
            problem = "is always 0, like a pixel in a corner"
        elif last.min() < last.max() and (last == np.rint(last)).all():
            # Where a few rows fit both ways, custom decides: the label comes first.
            by_custom = len(first) < _FEW_ROWS and first.max() <= max(9, last.max())
            if not (_like_labels(first) and (by_custom or not _like_labels(last))):
                problem = "looks no more like labels than the last column does"
    if problem:
        raise DataError(
            f"{file}: cannot tell which column holds the labels: "
            f"{title(columns.label, layout)} {problem}. {_WHERE}",
            option="label",
        )


def _like_labels(values: np.ndarray) -> bool:
    """A pixel in a corner is nearly always the same, or else reaches up to white."""
    counts = np.unique(values, return_counts=True)[1]
    return bool(counts.max() <= 0.9 * len(values) and values.max() < 200)


def _index_columns(layout: Layout, free: list[int], options: Options, has_label: bool) -> list[int]:
    if header := layout.header:
        # A nameless column is pandas's index only at the start.
        return [c for c in free if plain(header[c]) in INDEX_NAMES and (header[c] or c == free[0])]
    cells = [row[free[0]] for row in layout.sample] if free else []
    counts_rows = any(cells == [str(n + start) for n in range(len(cells))] for start in (0, 1))
    others = len(free) - 1 - (not has_label and not options.without_labels)
    return free[:1] if counts_rows and len(cells) > 1 and fits_a_picture(others, options) else []


def _guess_label(
    layout: Layout, free: list[int], file: File, options: Options
) -> tuple[int | None, str | None]:
    odd = []
    if header := layout.header:
        named = [c for c in free if plain(header[c]) in LABEL_NAMES]
        if len(named) > 1:
            raise DataError(
                f"{file}: {listed(title(c, layout) for c in named)} could each hold the labels. "
                "Name one with `label=`, and the others with `ignore=`.",
                option="label",
            )
        if named:
            return named[0], None
        patterns = {c: _pattern(header[c]) for c in free}
        usual = [
            pattern
            for pattern, count in Counter(patterns.values()).items()
            if 2 * count > len(free)
        ]
        odd = [c for c in free if usual and patterns[c] != usual[0]]
    if len(odd) == 1 and (
        fits_a_picture(len(free) - 1, options) or not fits_a_picture(len(free), options)
    ):
        return odd[0], "name"
    if odd:
        raise DataError(
            f"{file}: {listed(title(c, layout) for c in odd)}: not named like the pixels. "
            "Name the labels' column with `label=`, and the others with `ignore=`.",
            option="label",
        )
    for end in free[:1] + free[-1:]:
        if layout.sample and not any(is_number(row[end]) or not row[end] for row in layout.sample):
            return end, "name"
    return (free[0], "position") if fits_a_picture(len(free) - 1, options) else (None, None)


def _pattern(name: str) -> str:
    return re.sub(r"[0-9]+", "0", plain(name))


def _in_order(pixels: list[int], names: list[str]) -> list[int]:
    """Undoes a sorting of the columns as text: pixel1, pixel10, pixel2."""
    matches = [
        re.fullmatch(
            r"([^0-9]*)([0-9]{1,9})",
            plain(names[c]) if len(re.findall(r"[0-9]+", names[c])) == 1 else "",
        )
        for c in pixels
    ]
    keys = {c: (match[1], int(match[2])) for c, match in zip(pixels, matches, strict=True) if match}
    if len(set(keys.values())) == len(pixels) and len({stem for stem, _ in keys.values()}) == 1:
        return sorted(pixels, key=keys.__getitem__)
    return pixels
