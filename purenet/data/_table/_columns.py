"""Which of a table's columns hold the pixels, which the label, and which neither."""

import dataclasses
import re

from purenet.data._errors import DataError, listed, quoted
from purenet.data._files import File
from purenet.data._labels import in_natural_order
from purenet.data._options import Options
from purenet.data._pixels import fits_a_picture, shape_error
from purenet.data._table._label_column import guess_label, named_unlike_the_rest
from purenet.data._table._layout import INDEX_NAMES, Layout, bare_name, counts_up


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    """Column numbers, from 0."""

    pixels: list[int]
    label: int | None
    empty: list[int]  # Margins, which must stay empty.
    ignored: list[int]
    guessed_by: str | None  # "name", "text" or "position", where the label was guessed.


def find_columns(layout: Layout, file: File, options: Options, *, may_lack_labels: bool) -> Columns:
    """`may_lack_labels`: the options were written for the training table, and this is another."""
    names = layout.header or [""] * layout.width
    filled = [c for c, name in enumerate(names) if name or any(row[c] for row in layout.sample)]
    inside = range(min(filled, default=0), max(filled, default=0) + 1)
    free = list(inside)  # The columns that may still be pixels or the label.

    def find(option: str, wanted: str) -> int | None:
        found = _matching(wanted, free, names)
        if len(found) == 1 or (not found and may_lack_labels):
            return found[0] if found else None
        known = listed(map(quoted, names)) if layout.header else f"1 to {layout.width:,}"
        raise DataError(
            f"{file}: `{option}=` names {wanted!r}, which {len(found) or 'none'} of its columns "
            f"match. They are {known}.",
            option=option,
        )

    unwanted = {find("ignore", wanted) for wanted in options.ignore}
    wanted = None if options.without_labels else options.label
    by_place = wanted is not None and wanted.lower() in ("first", "last")
    label = find("label", wanted) if wanted is not None and not by_place else None
    free = [c for c in free if c not in unwanted]
    unwanted.update(
        _index_columns(layout, [c for c in free if c != label], options, label is not None)
    )
    free = [c for c in free if c not in unwanted]
    guessed_by = None
    if wanted is None:
        label, guessed_by = guess_label(layout, free, file, options)
    elif may_lack_labels and fits_a_picture(len(free), options):
        label = None
    elif by_place:
        label = find("label", wanted)

    pixels = [c for c in free if c != label]
    if layout.header and not fits_a_picture(len(pixels), options):
        odd = set(named_unlike_the_rest(layout.header, pixels))  # Such as a column of notes.
        if fits_a_picture(len(pixels) - len(odd), options):
            pixels = [c for c in pixels if c not in odd]
    if not fits_a_picture(len(pixels), options):
        advice = " `ignore=` leaves out columns that are no pixels, and `label=` names the labels."
        raise shape_error(str(file), len(pixels), options, advice)
    label = None if options.without_labels else label
    return Columns(
        pixels=_in_order(pixels, names),
        label=label,
        empty=[c for c in range(layout.width) if c not in inside],
        ignored=sorted(set(inside) - {*pixels, label}),
        guessed_by=guessed_by,
    )


def _matching(wanted: str, columns: list[int], names: list[str]) -> list[int]:
    if wanted.isdecimal():
        return [c for c in columns if str(c + 1) == wanted]
    return (
        [c for c in columns if names[c] == wanted]
        or [c for c in columns if names[c].casefold() == wanted.casefold()]
        or {"first": columns[:1], "last": columns[-1:]}.get(wanted.lower(), [])
    )


def _index_columns(layout: Layout, free: list[int], options: Options, has_label: bool) -> list[int]:
    """The columns that only number or name the rows."""
    if header := layout.header:
        # A nameless column is pandas's index only at the start.
        named_so = [c for c in free if bare_name(header[c]) in INDEX_NAMES]
        return [c for c in named_so if header[c] or c == free[0]]
    cells = [row[free[0]] for row in layout.sample] if free else []
    others = len(free) - 1 - (not has_label and not options.without_labels)
    is_index = counts_up(cells) and len(cells) > 1 and fits_a_picture(others, options)
    return free[:1] if is_index else []


def _in_order(pixels: list[int], names: list[str]) -> list[int]:
    """Undoes a sorting of the columns as text: pixel1, pixel10, pixel2, or 1x1, 1x10, 1x2."""
    matches = {c: re.fullmatch(r"([^0-9]*)([0-9]{1,9})", names[c].lower()) for c in pixels}
    keys = {c: (match[1], int(match[2])) for c, match in matches.items() if match}
    if len(set(keys.values())) == len(pixels) and len({stem for stem, _ in keys.values()}) == 1:
        return sorted(pixels, key=keys.__getitem__)
    columns = {names[c]: c for c in pixels}
    patterns = {re.sub(r"[0-9]+", "0", name) for name in columns}
    if len(columns) == len(pixels) and len(patterns) == 1 and list(columns) == sorted(columns):
        return [columns[name] for name in in_natural_order(set(columns))]
    return pixels
