"""From stored labels, numbers or text, to indices into one tuple of classes for all splits.

A label may also list several tags, as `dent chip` or `dent|chip` do. "sea lion" is one class, so
only `classes=` can make a label a list. Without it, labels that look like lists are refused.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from purenet.data._dataset import RawSplit, Splits
from purenet.data._options import DataError, Options, listed, quoted

_LARGEST_INDEX = 2**16 - 1  # Larger numbers are codes, and a class for each one below is absurd.
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]*)?|[.,][0-9]+)([eE][+-][0-9]{1,2})?")
_MARK = re.compile(r"n\.?a\.?|<na>|\\n|missing|\?|--?|-1|(totals|subtotal|grand total)\W*", re.I)
_MARK_IF_RARE = re.compile(r"none|(total|sum|mean|average)\b.*", re.I)
_MISSING = {"", "nan", "n/a", "null", "inf", "-inf", "#n/a", "#ref!", "#value!", "#div/0!"}

Labelling = tuple[dict[str, NDArray[np.int32]], tuple[str, ...]]  # Each split's labels; classes.
_SEPARATORS = "|;,+/ "
_NEVER_IN_A_NAME = "|;"
_DECIMAL = re.compile(r"[0-9]+,0+")
_MOST_TAGS_SHOWN = 40


def to_labels(splits: Splits, options: Options) -> Labelling:
    """Returns the labels of the splits that have some, and the classes."""
    labelled = {split: raw for split, raw in splits.items() if raw.labels is not None}
    if not labelled:
        return {}, ()
    _tags_to_rows([raw for raw in labelled.values() if not raw.has_folders], options)
    if any(list(map(_has_several, labelled.values()))):
        return _rows(labelled, options)
    found = {split: _distinct(raw, options) for split, raw in labelled.items()}
    names = {name for distinct, _ in found.values() for name in distinct}
    first = next(iter(splits.values()))
    classes = first.classes
    are_indices = not first.has_folders and all(map(_is_index, names))
    if not options.classes and not (classes and are_indices):
        _check_classes(splits, found, are_indices)
    if are_indices and not classes and not any(map(_is_index, options.classes or ())):
        classes = options.classes  # The option gives names to the labels 0, 1, 2 and so on.
    if not classes and are_indices:
        classes = _numerals(max(map(int, names)) + 1)
    classes = classes or tuple(sorted(names, key=natural_key))

    known = _numerals(len(classes)) if are_indices else classes
    labels = {split: _indices(*found[split], known, splits[split]) for split in found}
    if not options.classes or options.classes == classes:
        return labels, classes
    renumbered = {
        split: _indices(classes, labels[split], options.classes, splits[split]) for split in found
    }
    return renumbered, options.classes


def _indices(
    names: Sequence[str], chosen: np.ndarray, known: tuple[str, ...], raw: RawSplit
) -> NDArray[np.int32]:
    """Finds each example's name, `names[chosen[example]]`, in `known`."""
    places = {name: index for index, name in enumerate(known)}
    labels = np.array([places.get(name, -1) for name in names], np.int32)[chosen]
    if labels[example := int(labels.argmin())] < 0:
        raise DataError(
            f"{raw.place_of_label(example)}: the label {quoted(names[chosen[example]])} is none "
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


def _distinct(raw: RawSplit, options: Options) -> tuple[list[str], np.ndarray]:
    """Returns each label once (7, 7.0 and " 07" are all "7"), and each example's index."""
    if (labels := np.asarray(raw.labels)).size != len(labels):  # One-hot rows.
        raw.classes, labels = raw.classes or _numerals(labels.shape[1]), labels.argmax(axis=1)
    labels = labels.astype(np.uint8) if labels.dtype == bool else labels
    values, firsts, inverse = np.unique(labels.ravel(), return_index=True, return_inverse=True)
    if raw.has_folders:
        return values.tolist(), inverse
    names = []
    for value, example in zip(values.tolist(), firsts.tolist(), strict=True):
        name, problem = _as_text(value), None
        if name in (options.classes or ()):
            pass
        elif name.lower() in _MISSING:
            problem = f"is missing ({name!r})"
        elif re.search(r"[\ud800-\udfff]", name):
            advice = 'Name the encoding, as in `encoding="cp1252"` for Western Windows'
            problem = f"{quoted(name)} is not UTF-8. {advice}"
        elif _NUMBER.fullmatch(name):
            if (number := Decimal(name.replace(",", "."))) != int(number):
                advice = "If the labels are elsewhere, say where with `label=`"
                problem = f"{quoted(name)} is no whole number. {advice}"
            name = str(int(number))
        if problem:
            raise DataError(f"{raw.place_of_label(example)}: the label {problem}.")
        names.append(name)
    return names, inverse


def _has_several(raw: RawSplit) -> bool:
    """Checks the labels' shape, and says whether they are rows that are not all one-hot."""
    raw.check_label_count()
    labels = np.asarray(raw.labels)
    if labels.size == len(labels):
        return False
    if labels.ndim != 2 or labels.dtype.kind not in "biuf":
        raise DataError(f"{raw.labels_name}: has shape {labels.shape}, not one label an example.")
    if not (are_bits := ((labels == 0) | (labels == 1)).all(axis=1)).all():
        place = raw.place_of_label(int(are_bits.argmin()))
        raise DataError(f"{place}: {labels.shape[1]} labels an example must be zeros and ones.")
    return bool((np.count_nonzero(labels, axis=1) != 1).any())


def _rows(splits: Splits, options: Options) -> Labelling:
    """Converts several labels an example: a 0 or a 1 for each class."""
    first, *_ = splits.values()
    shape = np.asarray(first.labels).shape[1:]
    for raw in splits.values():
        if (own := np.asarray(raw.labels).shape[1:]) != shape:
            raise DataError(
                f"{raw.labels_name}: an example's labels have shape {own}, but those "
                f"in {first.labels_name} have {shape}."
            )
    stored = first.classes or options.classes or _numerals(shape[0])
    classes = options.classes or stored
    if len(stored) != shape[0] or set(classes) != set(stored):
        raise DataError(
            f"{first.labels_name}: an example has {shape[0]} labels, and `classes=` "
            f"must name each, but the names are {listed(classes)}."
        )
    order = list(map({name: at for at, name in enumerate(stored)}.__getitem__, classes))
    labels = {s: np.asarray(raw.labels, np.int32).take(order, 1) for s, raw in splits.items()}
    return labels, classes


def _check_classes(
    splits: Splits, found: dict[str, tuple[list[str], np.ndarray]], are_indices: bool
) -> None:
    """Refuses a typo, a mark for "missing" or a row of totals: each would become a class."""
    counts = Counter(distinct[index] for distinct, inverse in found.values() for index in inverse)
    trained = found["train"][0]
    untrained = set() if are_indices else set(counts) - set(trained)
    doubts = dict.fromkeys(untrained, f"is none of the training split's ({listed(trained)})")
    spellings: dict[str, str] = {}
    for name in counts:
        bare = re.sub(r"[\s_]|(?<=\w\w)\.$", "", unicodedata.normalize("NFKC", name))
        if (other := spellings.setdefault(bare.casefold() if bare[1:] else bare, name)) != name:
            doubts[name] = f"differs from {quoted(other)} only in letter case or spacing"
    if not splits["train"].has_folders:
        doubt = "looks out of place, like a total or a mark for a missing label"
        doubts |= dict.fromkeys(_strays(counts), doubt)
    for split, (distinct, inverse) in found.items():
        is_doubtful = np.array([name in doubts for name in distinct])[inverse]
        if is_doubtful[example := int(is_doubtful.argmax())]:
            name, place = distinct[inverse[example]], splits[split].place_of_label(example)
            raise DataError(
                f"{place}: the label {quoted(name)} {doubts[name]}. "
                "Mend it or, if it is a class, list all classes in `classes=`."
            )


def _strays(counts: Counter[str]) -> list[str]:
    """Finds the labels that are of another kind than the rest."""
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


def _tags_to_rows(splits: list[RawSplit], options: Options) -> None:
    """Turns labels that list `options.classes` into a 0 or a 1 for each of those."""
    texts: dict[RawSplit, list[str]] = {}
    for raw in splits:
        labels = np.asarray(raw.labels).ravel()
        are_texts = labels.dtype.kind in "OSU" and len(labels) == len(raw.images)
        texts[raw] = list(map(_as_text, labels.tolist())) if are_texts else []
    names = list(dict.fromkeys(text for own in texts.values() for text in own))
    classes = options.classes or ()
    columns = {tag: column for column, tag in enumerate(classes)}
    for separator in (s for s in _SEPARATORS if not any(s in name for name in classes)):
        lists = {name: _tags(name, separator) for name in names}
        several = [n for n, tags in lists.items() if len(tags) > 1 and not _DECIMAL.fullmatch(n)]
        if any(set(lists[name]) <= columns.keys() for name in several) and all(texts.values()):
            for raw, own in texts.items():
                raw.labels, raw.classes = np.zeros((len(own), len(classes)), np.uint8), classes
                for example, text in enumerate(own):
                    if odd := [tag for tag in lists[text] if tag not in columns]:
                        raise DataError(
                            f"{raw.place_of_label(example)}: the tag {quoted(odd[0])} is none of "
                            f"{listed(classes)}. `classes=` lists the tags that may occur."
                        )
                    for tag in lists[text]:
                        raw.labels[example, columns[tag]] = 1
            return
        if several and not classes and (name := _evident_list(lists, separator)):
            raw = next(raw for raw in splits if name in texts[raw])
            tags = sorted({tag for own in lists.values() for tag in own})
            shown = ",".join(tags[:_MOST_TAGS_SHOWN]) + (",..." if tags[_MOST_TAGS_SHOWN:] else "")
            raise DataError(
                f"{raw.place_of_label(texts[raw].index(name))}: the label {quoted(name)} seems "
                "to list several tags. For a 0 or a 1 for each tag, name the tags, as in "
                f'`classes="{shown}"`. If each label is one class, list the whole labels.'
            )


def _as_text(value: object) -> str:
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text.strip())


def _tags(name: str, separator: str) -> tuple[str, ...]:
    """Splits a label into its tags, also a list as Python prints it."""
    pieces = name.strip("[]").split(None if separator == " " else separator)
    return tuple(tag for piece in pieces if (tag := piece.strip().strip("'\"")))


def _evident_list(lists: dict[str, tuple[str, ...]], separator: str) -> str | None:
    """Finds a label that shows the labels to be lists, if there is one."""
    several = {name: tags for name, tags in lists.items() if len(tags) > 1}
    alone = {tags[0] for tags in lists.values() if len(tags) == 1}
    uses = Counter(tag for tags in lists.values() for tag in set(tags))
    orders = Counter(frozenset(tags) for tags in set(several.values()))
    reordered = [name for name, tags in several.items() if orders[frozenset(tags)] > 1]
    joined = [name for name, tags in several.items() if alone.issuperset(tags)]
    if separator in _NEVER_IN_A_NAME and any(uses[t] > 1 for own in several.values() for t in own):
        return next(iter(several))
    if separator == " " and len(joined) == 1:  # As "sea lion" beside "sea" and "lion".
        joined = []
    # Among many names, a "house boat" beside a "boat house", or an "orange juice", proves nothing.
    if 10 * len(reordered) >= len(several) or 4 * len(joined) >= len(several):
        return [*reordered, *joined][0]
    # "red car" and "blue bus" combine few words too, but always as many.
    are_combinations = len(lists) > 2 * len(uses) or all(map(str.isdecimal, uses))
    has_lengths = len({len(tags) for tags in lists.values()}) > 1
    return next(iter(several)) if are_combinations and has_lengths else None
