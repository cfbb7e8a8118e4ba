"""From stored labels, numbers or text, to indices into one tuple of classes for all splits.

A label may also list several tags, as `dent chip` or `dent|chip` do. "sea lion" is one class, so
only `classes=` can make a label a list. Without it, labels that look like lists are refused.
"""

import functools
import re
import unicodedata
from collections import Counter
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from purenet.data._dataset import RawSplit
from purenet.data._options import DataError, Options, listed, quoted

Names = dict[RawSplit, list[str]]  # The label of each example of each split, as text.
Labels = dict[RawSplit, NDArray[np.int32]]
Classes = tuple[str, ...]
_LARGEST_INDEX = 2**16 - 1  # Larger numbers are codes, and a class for each one below is absurd.
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]*)?|[.,][0-9]+)([eE][+-][0-9]{1,2})?")
_MARK = re.compile(r"n\.?a\.?|<na>|\\n|missing|\?|--?|-1|(totals|subtotal|grand total)\W*", re.I)
_MARK_IF_RARE = re.compile(r"none|(total|sum|mean|average)\b.*", re.I)
_MISSING = {"", "nan", "n/a", "null", "inf", "-inf", "#n/a", "#ref!", "#value!", "#div/0!"}
_SEPARATORS = "|;,+/ "
_NEVER_IN_A_NAME = "|;"
_DECIMAL = re.compile(r"[0-9]+,0+")  # A whole number with a decimal comma is no list.
_MOST_TAGS_SHOWN = 40


def to_labels(splits: list[RawSplit], options: Options) -> tuple[Labels, Classes]:
    """Returns the labels of the splits that have some, and the classes. The first is trained on."""
    stored = {raw: _checked(raw) for raw in splits if raw.labels is not None}
    if not stored:
        return {}, ()
    if any(labels.ndim == 2 and (labels.sum(1) != 1).any() for labels in stored.values()):
        return _several_an_example(stored, options)
    names: Names = {}
    for raw, labels in stored.items():
        if labels.ndim == 2:  # One-hot rows.
            raw.classes = raw.classes or _numerals(labels.shape[1])
            labels = labels.argmax(axis=1)
        values = labels.tolist()
        names[raw] = values if raw.has_folders else list(map(functools.cache(_as_text), values))
    if rows := _lists_of_tags(names, options.classes or ()):
        return rows, options.classes or ()
    names |= _in_one_spelling({raw: names[raw] for raw in names if not raw.has_folders}, options)

    present = _distinct(names)
    classes = splits[0].classes
    are_indices = not splits[0].has_folders and all(map(_is_index, present))
    if not options.classes and not (classes and are_indices):
        _check_classes(names, are_indices)
    if are_indices and not classes and not any(map(_is_index, options.classes or ())):
        classes = options.classes  # The option gives names to the labels 0, 1, 2 and so on.
    if are_indices and not classes:
        classes = _numerals(max(map(int, present)) + 1)
    classes = classes or tuple(sorted(present, key=natural_key))
    indices = _indices(names, _numerals(len(classes)) if are_indices else classes)
    if not options.classes or options.classes == classes:
        return indices, classes
    names = {raw: [classes[index] for index in own] for raw, own in indices.items()}
    return _indices(names, options.classes), options.classes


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


def _as_text(value: object) -> str:
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text.strip())


def _distinct(names: Names) -> list[str]:
    return list(dict.fromkeys(name for own in names.values() for name in dict.fromkeys(own)))


def _refuse(names: Names, problems: dict[str, str]) -> None:
    """Names the first example whose label has one of the `problems`."""
    for raw, own in names.items():
        if not problems.keys().isdisjoint(own):
            example = next(at for at, name in enumerate(own) if name in problems)
            raise DataError(f"{raw.place_of_label(example)}: the {problems[own[example]]}.")


def _indices(names: Names, classes: Classes) -> Labels:
    places = {name: index for index, name in enumerate(classes)}
    problem = f"is none of {listed(classes)}. `classes=` lists the labels that may occur"
    _refuse(names, {n: f"label {quoted(n)} {problem}" for n in _distinct(names) if n not in places})
    return {raw: np.array([places[name] for name in own], np.int32) for raw, own in names.items()}


def _checked(raw: RawSplit) -> np.ndarray:
    """Returns (examples,) of numbers or text, or (examples, classes) of zeros and ones."""
    raw.check_label_count()
    labels = np.asarray(raw.labels)
    if labels.size == len(labels):
        return labels.ravel().astype(np.uint8) if labels.dtype == bool else labels.ravel()
    if labels.ndim != 2 or labels.dtype.kind not in "biuf":
        raise DataError(f"{raw.labels_name}: has shape {labels.shape}, not one label an example.")
    if not (are_bits := ((labels == 0) | (labels == 1)).all(axis=1)).all():
        place = raw.place_of_label(int(are_bits.argmin()))
        raise DataError(f"{place}: {labels.shape[1]} labels an example must be zeros and ones.")
    return labels


def _in_one_spelling(names: Names, options: Options) -> Names:
    """7, 7.0 and 07 all become "7". Refuses what is missing, or can be no class's name."""
    present = _distinct(names)
    numbers: dict[str, str] = {}
    problems: dict[str, str] = {}
    for name in set(present).difference(options.classes or ()):
        if name.lower() in _MISSING:
            problems[name] = f"label is missing ({name!r})"
        elif re.search(r"[\ud800-\udfff]", name):
            advice = 'Name the encoding, as in `encoding="cp1252"` for Western Windows'
            problems[name] = f"label {quoted(name)} is not UTF-8. {advice}"
        elif re.fullmatch(r"[+-]?[1-9][0-9]{0,2},000", name) and "0,000" not in present:
            advice = "Save it with no comma, or list all classes in `classes=`"
            problems[name] = f"comma in the label {name!r} may mark thousands or decimals. {advice}"
        elif _NUMBER.fullmatch(name):
            numbers[name] = str(int(number := Decimal(name.replace(",", "."))))
            if number != int(number):
                advice = "If the labels are elsewhere, say where with `label=`"
                problems[name] = f"label {quoted(name)} is no whole number. {advice}"
    _refuse(names, problems)
    return {raw: [numbers.get(name, name) for name in own] for raw, own in names.items()}


def _several_an_example(
    stored: dict[RawSplit, np.ndarray], options: Options
) -> tuple[Labels, Classes]:
    first = next(iter(stored))
    shape = stored[first].shape[1:]
    for raw, labels in stored.items():
        if labels.shape[1:] != shape:
            raise DataError(
                f"{raw.labels_name}: an example's labels have shape {labels.shape[1:]}, but those "
                f"in {first.labels_name} have {shape}."
            )
    columns = first.classes or options.classes or _numerals(shape[0])
    classes = options.classes or columns
    if len(columns) != shape[0] or set(classes) != set(columns):
        raise DataError(
            f"{first.labels_name}: an example has {shape[0]} labels, and `classes=` "
            f"must name each, but the names are {listed(classes)}."
        )
    order = list(map({name: at for at, name in enumerate(columns)}.__getitem__, classes))
    return {raw: own.astype(np.int32).take(order, 1) for raw, own in stored.items()}, classes


def _check_classes(names: Names, are_indices: bool) -> None:
    """Refuses a typo, a mark for "missing" or a row of totals: each would become a class."""
    counts = Counter(name for own in names.values() for name in own)
    first = next(iter(names))
    trained = sorted(set(names[first]))
    untrained = set() if are_indices else set(counts) - set(trained)
    doubts = dict.fromkeys(untrained, f"is none of the training split's ({listed(trained)})")
    spellings: dict[str, str] = {}
    for name in counts:
        bare = re.sub(r"[\s_]|(?<=\w\w)\.$", "", unicodedata.normalize("NFKC", name))
        if (other := spellings.setdefault(bare.casefold() if bare[1:] else bare, name)) != name:
            doubts[name] = f"differs from {quoted(other)} only in letter case or spacing"
    if not first.has_folders:
        doubt = "looks out of place, like a total or a mark for a missing label"
        doubts |= dict.fromkeys(_strays(counts), doubt)
    advice = "Mend it or, if it is a class, list all classes in `classes=`"
    _refuse(names, {name: f"label {quoted(name)} {doubts[name]}. {advice}" for name in doubts})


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


def _lists_of_tags(names: Names, classes: Classes) -> Labels | None:
    """If the labels list `classes`, returns a 0 or a 1 for each of those."""
    present = _distinct({raw: own for raw, own in names.items() if not raw.has_folders})
    known = set(classes)
    for separator in (s for s in _SEPARATORS if not any(s in name for name in classes)):
        lists = {name: _tags(name, separator) for name in present}
        several = [n for n in lists if len(lists[n]) > 1 and not _DECIMAL.fullmatch(n)]
        if any(known.issuperset(lists[name]) for name in several):
            lists = {name: _tags(name, separator) for name in _distinct(names)}
            advice = f"is none of {listed(classes)}. `classes=` lists the tags that may occur"
            odd = {name: tag for name in lists for tag in lists[name] if tag not in known}
            _refuse(names, {name: f"tag {quoted(tag)} {advice}" for name, tag in odd.items()})
            return {raw: _as_rows([lists[n] for n in own], classes) for raw, own in names.items()}
        if several and not classes and (name := _evident_list(lists, separator)):
            tags = sorted({tag for own in lists.values() for tag in own})
            shown = ",".join(tags[:_MOST_TAGS_SHOWN]) + (",..." if tags[_MOST_TAGS_SHOWN:] else "")
            problem = (
                f"label {quoted(name)} seems to list several tags. For a 0 or a 1 for each tag, "
                f'name the tags, as in `classes="{shown}"`. If each label is one class, list them'
            )
            _refuse(names, {name: problem})
    return None


def _as_rows(examples: list[tuple[str, ...]], classes: Classes) -> NDArray[np.int32]:
    columns = {tag: column for column, tag in enumerate(classes)}
    rows = np.zeros((len(examples), len(classes)), np.int32)
    for row, tags in zip(rows, examples, strict=True):
        row[[columns[tag] for tag in tags]] = 1
    return rows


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
