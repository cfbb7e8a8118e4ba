"""From stored labels, numbers or text, to indices into one tuple of classes for all splits."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from purenet.data._errors import DataError, listed, quoted
from purenet.data._options import Options
from purenet.data._part import Part

_LARGEST_INDEX = 2**16 - 1  # Larger numbers are codes, and a class for each one below is absurd.
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]*)?|[.,][0-9]+)([eE][+-][0-9]{1,2})?")
_MAYBE_MISSING = {"na", "none", "?", "-", "-1"}
_MISSING = {"", "nan", "n/a", "null", "inf", "-inf", "#n/a", "#ref!", "#value!", "#div/0!"}


def to_labels(
    parts: dict[str, Part], options: Options
) -> tuple[dict[str, NDArray[np.int32]], tuple[str, ...]]:
    """The labels of the splits that have some, and the classes."""
    found = {
        split: _distinct(part, options) for split, part in parts.items() if part.labels is not None
    }
    if not found:
        return {}, ()
    names = {name for distinct, _ in found.values() for name in distinct}
    classes = next(iter(parts.values())).classes
    are_indices = all(map(_is_index, names))
    if are_indices and not classes and not any(map(_is_index, options.classes or ())):
        classes = options.classes  # They name the numbers.
    if not classes:
        classes = _numerals(max(map(int, names)) + 1) if are_indices else in_natural_order(names)
    if not are_indices and not options.classes:
        _check_text(parts, found)

    known = _numerals(len(classes)) if are_indices else classes
    labels = {split: _indices(*found[split], known, parts[split]) for split in found}
    if not options.classes or options.classes == classes:
        return labels, classes
    renumbered = {
        split: _indices(classes, labels[split], options.classes, parts[split]) for split in found
    }
    return renumbered, options.classes


def _indices(
    names: Sequence[str], chosen: np.ndarray, known: tuple[str, ...], part: Part
) -> NDArray[np.int32]:
    """Where each example's name, `names[chosen[example]]`, stands in `known`."""
    places = {name: index for index, name in enumerate(known)}
    labels = np.array([places.get(name, -1) for name in names], np.int32)[chosen]
    if labels[example := int(labels.argmin())] < 0:
        raise DataError(
            f"{part.place_of_label(example)}: the label {quoted(names[chosen[example]])} is none "
            f"of {listed(known)}. `classes=` lists the labels that may occur.",
            option="classes",
        )
    return labels


def in_natural_order(names: set[str]) -> tuple[str, ...]:
    """Numbers by their value, also inside a name: 2 before 10."""

    def key(name: str) -> tuple[object, ...]:
        if re.fullmatch(r"-[0-9]{1,30}", name):
            return ["", int(name), ""], name
        pieces = re.split(r"([0-9]{1,30})", name)
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name

    return tuple(sorted(names, key=key))


def _numerals(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _is_index(name: str) -> bool:
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,4}", name)) and int(name) <= _LARGEST_INDEX


def _distinct(part: Part, options: Options) -> tuple[list[str], np.ndarray]:
    """Each label once, with 7, 7.0 and " 07" all as "7"; and each example's index into those."""
    values, firsts, inverse = np.unique(_flat(part), return_index=True, return_inverse=True)
    names = []
    for value, example in zip(values.tolist(), firsts.tolist(), strict=True):
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        name = unicodedata.normalize("NFC", text.strip())
        if name in (options.classes or ()):
            pass
        elif name.lower() in _MISSING:
            raise DataError(f"{part.place_of_label(example)}: the label is missing ({text!r}).")
        elif re.search(r"[\ud800-\udfff]", name):
            raise DataError(
                f"{part.place_of_label(example)}: the label {quoted(name)} is not UTF-8. "
                'Name the encoding, as in `encoding="cp1252"` for Western Windows.',
                option="encoding",
            )
        elif _NUMBER.fullmatch(name):
            if (number := Decimal(name.replace(",", "."))) != int(number):
                raise DataError(
                    f"{part.place_of_label(example)}: the label {quoted(name)} is no whole number. "
                    "If the labels are elsewhere, say where with `label=`.",
                    option="label",
                )
            name = str(int(number))
        names.append(name)
    return names, inverse


def _flat(part: Part) -> np.ndarray:
    """One label an example. One-hot rows become numbers, and give the part its classes."""
    labels, name = np.asarray(part.labels), part.labels_name or part.name
    if labels.shape[:1] != part.images.shape[:1]:
        raise DataError(
            f"{part.name} holds {len(part.images):,} images, "
            f"but {name} holds {len(labels) if labels.ndim else 1:,} labels."
        )
    labels = labels.astype(np.uint8) if labels.dtype == bool else labels
    if labels.size == len(labels):
        return labels.ravel()
    if labels.ndim != 2 or labels.dtype.kind not in "iuf":
        raise DataError(f"{name}: has shape {labels.shape}, not one label an example.")
    is_one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
    if not is_one_hot.all():
        place = part.place_of_label(int(is_one_hot.argmin()))
        raise DataError(f"{place}: {labels.shape[1]} labels an example must be zeros with one 1.")
    part.classes = part.classes or _numerals(labels.shape[1])
    return labels.argmax(axis=1)


def _check_text(parts: dict[str, Part], found: dict[str, tuple[list[str], np.ndarray]]) -> None:
    """A typo or a row of totals would become a class, and move the others' numbers."""
    for split, (distinct, inverse) in found.items():
        is_text = np.array([not _NUMBER.fullmatch(name) for name in distinct])[inverse]
        # Two classes are often -1 and 1, and "na" is a syllable.
        marks = set() if is_text.all() or set(distinct) <= {"-1", "1"} else _MAYBE_MISSING
        is_stray = np.array([name.lower() in marks for name in distinct])[inverse]
        if is_text.sum() <= max(1, len(is_text) // 10) and not is_text.all():
            is_stray |= is_text
        if is_stray[example := int(is_stray.argmax())]:
            raise DataError(
                f"{parts[split].place_of_label(example)}: the label "
                f"{quoted(distinct[inverse[example]])} looks out of place among numbers of "
                "classes. If it is a class, list them all in `classes=`.",
                option="classes",
            )
    spellings: dict[str, str] = {}
    for split, (distinct, _) in found.items():
        for name in distinct:
            if len(name) > 1 and (other := spellings.setdefault(name.casefold(), name)) != name:
                raise DataError(
                    f"{parts[split].name}: the labels {quoted(other)} and {quoted(name)} differ "
                    "only in letter case. Spell them alike, or list all classes in `classes=`.",
                    option="classes",
                )
