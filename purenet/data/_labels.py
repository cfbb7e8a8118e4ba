"""From stored labels, numbers or text, to indices into one tuple of classes for all splits."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from purenet.data._errors import DataError, listed, quoted
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data._tags import tags_to_rows

_LARGEST_INDEX = 2**16 - 1  # Larger numbers are codes, and a class for each one below is absurd.
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]*)?|[.,][0-9]+)([eE][+-][0-9]{1,2})?")
_MARK = re.compile(r"n\.?a\.?|<na>|\\n|missing|\?|--?|-1|(totals|subtotal|grand total)\W*", re.I)
_MARK_IF_RARE = re.compile(r"none|(total|sum|mean|average)\b.*", re.I)
_MISSING = {"", "nan", "n/a", "null", "inf", "-inf", "#n/a", "#ref!", "#value!", "#div/0!"}


def to_labels(
    parts: dict[str, Part], options: Options
) -> tuple[dict[str, NDArray[np.int32]], tuple[str, ...]]:
    """The labels of the splits that have some, and the classes."""
    labelled = {split: part for split, part in parts.items() if part.labels is not None}
    if not labelled:
        return {}, ()
    tags_to_rows([part for part in labelled.values() if not part.has_folders], options)
    if any(list(map(_has_several, labelled.values()))):
        return _rows(labelled, options)
    found = {split: _distinct(part, options) for split, part in labelled.items()}
    names = {name for distinct, _ in found.values() for name in distinct}
    first = next(iter(parts.values()))
    classes = first.classes
    are_indices = not first.has_folders and all(map(_is_index, names))
    if not options.classes and not (classes and are_indices):
        _check_classes(parts, found, are_indices)
    if are_indices and not classes and not any(map(_is_index, options.classes or ())):
        classes = options.classes  # They name the numbers.
    if not classes and are_indices:
        classes = _numerals(max(map(int, names)) + 1)
    classes = classes or tuple(sorted(names, key=natural_key))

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
            f"of {listed(known)}. `classes=` lists the labels that may occur."
        )
    return labels


def natural_key(name: str) -> tuple[object, ...]:
    """Sorts numbers by their value, also inside a name: 2 before 10."""
    if re.fullmatch(r"-[0-9]{1,30}", name):
        return ["", int(name), ""], name
    pieces = re.split(r"([0-9]{1,30})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def _numerals(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _is_index(name: str) -> bool:
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,4}", name)) and int(name) <= _LARGEST_INDEX


def _distinct(part: Part, options: Options) -> tuple[list[str], np.ndarray]:
    """Each label once, with 7, 7.0 and " 07" all as "7"; and each example's index into those."""
    values, firsts, inverse = np.unique(_flat(part), return_index=True, return_inverse=True)
    if part.has_folders:
        return values.tolist(), inverse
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
                'Name the encoding, as in `encoding="cp1252"` for Western Windows.'
            )
        elif _NUMBER.fullmatch(name):
            if (number := Decimal(name.replace(",", "."))) != int(number):
                raise DataError(
                    f"{part.place_of_label(example)}: the label {quoted(name)} is no whole number. "
                    "If the labels are elsewhere, say where with `label=`."
                )
            name = str(int(number))
        names.append(name)
    return names, inverse


def _flat(part: Part) -> np.ndarray:
    """One label an example. One-hot rows become numbers, and give the part its classes."""
    labels = np.asarray(part.labels)
    labels = labels.astype(np.uint8) if labels.dtype == bool else labels
    if labels.size == len(labels):
        return labels.ravel()
    part.classes = part.classes or _numerals(labels.shape[1])
    return labels.argmax(axis=1)


def _has_several(part: Part) -> bool:
    """Checks the labels' shape, and says whether they are rows that are not all one-hot."""
    labels, name = np.asarray(part.labels), part.labels_name or part.name
    if labels.shape[:1] != part.images.shape[:1]:
        raise DataError(
            f"{part.name} holds {len(part.images):,} images, "
            f"but {name} holds {len(labels) if labels.ndim else 1:,} labels."
        )
    if labels.size == len(labels):
        return False
    if labels.ndim != 2 or labels.dtype.kind not in "biuf":
        raise DataError(f"{name}: has shape {labels.shape}, not one label an example.")
    if not (are_bits := ((labels == 0) | (labels == 1)).all(axis=1)).all():
        place = part.place_of_label(int(are_bits.argmin()))
        raise DataError(f"{place}: {labels.shape[1]} labels an example must be zeros and ones.")
    return bool((np.count_nonzero(labels, axis=1) != 1).any())


def _rows(
    parts: dict[str, Part], options: Options
) -> tuple[dict[str, NDArray[np.int32]], tuple[str, ...]]:
    """Several labels an example: a 0 or a 1 for each class."""
    first, *_ = parts.values()
    shape = np.asarray(first.labels).shape[1:]
    for part in parts.values():
        if (own := np.asarray(part.labels).shape[1:]) != shape:
            raise DataError(
                f"{part.labels_name or part.name}: an example's labels have shape {own}, but those "
                f"in {first.labels_name or first.name} have {shape}."
            )
    stored = first.classes or options.classes or _numerals(shape[0])
    classes = options.classes or stored
    if len(stored) != shape[0] or set(classes) != set(stored):
        raise DataError(
            f"{first.labels_name or first.name}: an example has {shape[0]} labels, and `classes=` "
            f"must name each, but the names are {listed(classes)}."
        )
    order = list(map({name: at for at, name in enumerate(stored)}.__getitem__, classes))
    return {
        s: np.asarray(part.labels, np.int32).take(order, 1) for s, part in parts.items()
    }, classes


def _check_classes(
    parts: dict[str, Part], found: dict[str, tuple[list[str], np.ndarray]], are_indices: bool
) -> None:
    """A typo, a mark for "missing" or a row of totals would become a class of its own."""
    counts = Counter(distinct[index] for distinct, inverse in found.values() for index in inverse)
    trained = found["train"][0]
    untrained = set() if are_indices else set(counts) - set(trained)
    doubts = dict.fromkeys(untrained, f"is none of the training split's ({listed(trained)})")
    spellings: dict[str, str] = {}
    for name in counts:
        bare = re.sub(r"[\s_]|(?<=\w\w)\.$", "", unicodedata.normalize("NFKC", name))
        if (other := spellings.setdefault(bare.casefold() if bare[1:] else bare, name)) != name:
            doubts[name] = f"differs from {quoted(other)} only in letter case or spacing"
    for name in [] if parts["train"].has_folders else _strays(counts):
        doubts[name] = "looks out of place, like a total or a mark for a missing label"
    for split, (distinct, inverse) in found.items():
        is_doubtful = np.array([name in doubts for name in distinct])[inverse]
        if is_doubtful[example := int(is_doubtful.argmax())]:
            name = distinct[inverse[example]]
            raise DataError(
                f"{parts[split].place_of_label(example)}: the label {quoted(name)} {doubts[name]}. "
                "Mend it or, if it is a class, list all classes in `classes=`."
            )


def _strays(counts: Counter[str]) -> list[str]:
    """The labels that are of another kind than the rest."""
    numbers = sorted(int(name) for name in counts if _NUMBER.fullmatch(name))
    words = [name for name in counts if not _NUMBER.fullmatch(name)]
    if numbers and 0 < sum(map(counts.__getitem__, words)) <= max(1, counts.total() // 10):
        return words
    if len(numbers) > 2 and numbers[0] < 0 <= numbers[1]:
        return [str(numbers[0])]
    for at in range(len(numbers) - len(numbers) // 3, len(numbers)):  # The largest third.
        if numbers[at] > 2 * max(numbers[at - 1], 9):
            return [str(numbers[at])]
    # Two classes are often -1 and 1. Among syllables or symbols, "na" and "?" are ones too.
    others = [w for w in words if not (_MARK.fullmatch(w) or _MARK_IF_RARE.fullmatch(w))]
    marks = [name for name in counts if _MARK.fullmatch(name) and numbers != [-1, 1]]
    # Beside "good" and "bad", "average" is a class if it has at least half of an even share.
    few = max(2, counts.total() / len(counts) / 2) if others else counts.total() + 1
    marks += [name for name in words if _MARK_IF_RARE.fullmatch(name) and counts[name] < few]
    are_short = 2 * sum(len(name) < 3 for name in others) > len(others)
    return [name for name in marks if not (are_short and name.lower() == name and len(name) < 3)]
