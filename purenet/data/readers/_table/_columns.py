"""Which of a table's columns hold the pixels, which the label, and which neither."""

import dataclasses
import re

import numpy as np

from purenet.data._errors import DataError, listed, quoted
from purenet.data._labels import natural_key
from purenet.data._options import Options
from purenet.data._pixels import fits_a_picture, shape_error
from purenet.data.readers._files import File
from purenet.data.readers._table._layout import (
    LABEL_NAMES,
    Layout,
    bare_name,
    column_title,
    counts_up,
    is_number,
    numbered_series,
)

INDEX_NAMES = {
    *("", "id", "index", "idx", "row", "no", "nr", "imageid", "rowid", "level0"),
    *("unnamed0", "unnamed01", "file", "filename", "path"),
}
_PIXEL_NAME = re.compile(r"(p|px|pxl|pix|.*pixels?)?[0-9]+(x[0-9]+)?|r(ow)?[0-9]+c(ol)?[0-9]+")
_FEW_COLUMNS = 64  # Fewer, such as x1 to x4, are likelier to be measurements than 8 x 8 pixels.
_FEW_ROWS = 10  # Fewer say nothing about what a column holds.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    """Column numbers, from 0."""

    pixels: list[int]
    label: int | None
    empty: list[int]  # Margins, which must stay empty.
    ignored: list[int]
    guessed_by: str | None  # "name" or "position", where the label was guessed.


def find_columns(layout: Layout, file: File, options: Options, *, may_lack_labels: bool) -> Columns:
    """`may_lack_labels`: the options were written for the training table, and this is another."""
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
    free = _without_index([c for c in inside if c not in unwanted], layout, options)
    if options.label is None or options.without_labels:
        label, guessed_by = _guess_label(layout, free, file, options)
    elif may_lack_labels and fits_a_picture(len(free), options):
        label, guessed_by = None, None
    else:
        label, guessed_by = find("label", options.label, free), None

    pixels = [c for c in free if c != label]
    if layout.header and not (options.shape and fits_a_picture(len(pixels), options)):
        pixels = _named_as_pixels(names, pixels, file, options)
    if not fits_a_picture(len(pixels), options):
        advice = " `ignore=` leaves out columns that are no pixels, and `label=` names the labels."
        raise shape_error(str(file), len(pixels), options, advice)
    return Columns(
        pixels=_in_order(pixels, names),
        label=label,
        empty=sorted(set(range(layout.width)) - set(inside)),
        ignored=sorted(set(inside) - {*pixels, label}),
        guessed_by=guessed_by,
    )


def columns_named(wanted: str, names: list[str], inside: list[int], free: list[int]) -> list[int]:
    """By name, by number from 1, or as the "first" or the "last" that is free."""
    return (
        [c for c in inside if (str(c + 1) if wanted.isdecimal() else names[c]) == wanted]
        or [c for c in inside if names[c].casefold() == wanted.casefold()]
        or {"first": free[:1], "last": free[-1:]}.get(wanted.lower(), [])
    )


def check_guess(
    labels: np.ndarray, last: np.ndarray, columns: Columns, layout: Layout, file: File
) -> None:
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
            f"{file}: cannot tell which column holds the labels: "
            f"{column_title(columns.label or 0, layout)} {problem}. Pass "
            '`label="first"`, `label="last"` or a name; `ignore=` leaves a column out.'
        )


def _without_index(free: list[int], layout: Layout, options: Options) -> list[int]:
    """Leaves out the columns that only number or name the rows."""
    if header := layout.header:
        # A nameless column is pandas's index only at the start.
        named_so = {c for c in free if bare_name(header[c]) in INDEX_NAMES}
        return [c for c in free if c not in named_so or (not header[c] and c != free[0])]
    cells = [row[c] for c in free[:1] for row in layout.sample]
    others = (2, 1) if options.without_labels else (2,)  # The index and the label are no pixels.
    fits = any(fits_a_picture(len(free) - count, options) for count in others)
    return free[1:] if fits and len(cells) > 1 and counts_up(cells) else free


def _guess_label(
    layout: Layout, free: list[int], file: File, options: Options
) -> tuple[int | None, str | None]:
    if header := layout.header:
        named = [c for c in free if bare_name(header[c]) in LABEL_NAMES]
        if len(named) == 1:
            return named[0], None
        if options.shape and not named and fits_a_picture(len(free), options):
            return None, None
        odd = named or sorted(set(free) - set(_named_as_pixels(header, free, file, options)))
        if odd and options.without_labels:
            return None, None
        if len(odd) == 1:
            return odd[0], "name"
        if odd:
            raise DataError(
                f"{file}: cannot tell which column holds the labels, since these are not named "
                f"like the pixels: {listed(column_title(c, layout) for c in odd)}. "
                "Name it with `label=`."
            )
    # Only the first column is taken on trust; the last must prove itself by holding text.
    if free and all(row[free[-1]] and not is_number(row[free[-1]]) for row in layout.sample):
        return free[-1], "position"
    if fits_a_picture(len(free) - 1, options):
        return free[0], "position"
    if not (header or options.without_labels or any(row[-1] for row in layout.sample)):
        raise DataError(
            f"{file}: {column_title(layout.width - 1, layout)} is empty, so either it lacks its "
            'values or the table has no labels. If it has none, pass `label="none"`.'
        )
    return None, None


def _named_as_pixels(names: list[str], free: list[int], file: File, options: Options) -> list[int]:
    """Four columns would fill a square whatever they hold, so their names must vouch for them."""
    series = [free[at] for at in numbered_series([names[c] for c in free])]
    if options.shape:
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
