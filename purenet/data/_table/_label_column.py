"""Finds the column of labels when no option names it, and asks where that would be a gamble."""

import re
from collections import Counter

import numpy as np

from purenet.data._errors import DataError, listed
from purenet.data._files import File
from purenet.data._options import Options
from purenet.data._pixels import fits_a_picture
from purenet.data._table._layout import LABEL_NAMES, Layout, bare_name, column_title, is_number

_WHERE = 'Pass `label="first"`, `label="last"`, a column\'s name or number, or `label="none"`.'
_FEW_ROWS = 10  # Fewer say nothing about what a column holds.


def guess_label(
    layout: Layout, free: list[int], file: File, options: Options
) -> tuple[int | None, str | None]:
    """The column, and what a guess rests on: "name", "text" or "position"."""
    named = [c for c in free if layout.header and bare_name(layout.header[c]) in LABEL_NAMES]
    if len(named) == 1:
        return named[0], None
    if options.without_labels:
        return None, None
    odd = named_unlike_the_rest(layout.header, free) if layout.header else []
    if len(named or odd) > 1 or (odd and fits_a_picture(len(free), options)):
        candidates = listed(column_title(c, layout) for c in named or odd)
        raise DataError(
            f"{file}: cannot tell which column holds the labels, since these are not named like "
            f"the pixels: {candidates}. Name it with `label=`.",
            option="label",
        )
    if odd:
        return odd[0], "name"
    for end in free[:1] + free[-1:]:
        if layout.sample and not any(is_number(row[end]) or not row[end] for row in layout.sample):
            return end, "text"
    if fits_a_picture(len(free) - 1, options):
        return free[0], "position"
    has_margin = not any(row[-1] for row in layout.sample)
    if has_margin and not layout.header and fits_a_picture(len(free), options):
        raise DataError(
            f"{file}: {column_title(layout.width - 1, layout)} is empty, so either it lacks its "
            'values or the table has no labels. If it has none, pass `label="none"`.',
            option="label",
        )
    return None, None


def named_unlike_the_rest(header: list[str], columns: list[int]) -> list[int]:
    patterns = {c: re.sub(r"[0-9]+", "0", bare_name(header[c])) for c in columns}
    for usual, count in Counter(patterns.values()).most_common(1):
        if 2 * count > len(columns):
            return [c for c in columns if patterns[c] != usual]
    return []


def check_guess(
    labels: np.ndarray, last: np.ndarray, column: int, guessed_by: str, layout: Layout, file: File
) -> None:
    """Refuses a guess that the whole file does not bear out. `last` holds each row's last pixel."""
    distinct, inverse = np.unique(labels, return_inverse=True)
    problem = None
    if len(distinct) == len(labels) > _FEW_ROWS:
        problem = "differs in every row, like an index (which `ignore=` leaves out)"
    elif guessed_by == "position" and all(map(is_number, distinct)):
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
            f"{column_title(column, layout)} {problem}. {_WHERE}",
            option="label",
        )


def _like_labels(values: np.ndarray) -> bool:
    """A pixel in a corner is nearly always the same, or else reaches up to white."""
    counts = np.unique(values, return_counts=True)[1]
    return bool(counts.max() <= 0.9 * len(values) and values.max() < 200)
