"""Labels that list several tags in one text, as `dent chip` or `dent|chip` do.

"sea lion" is one class, so only `classes` can make a label a list. Without it, labels that look
like lists are refused.
"""

import re
import unicodedata
from collections import Counter

import numpy as np

from purenet.data._errors import DataError, listed, quoted
from purenet.data._options import Options
from purenet.data._part import Part

_SEPARATORS = "|;,+/ "
_NEVER_IN_A_NAME = "|;"
_DECIMAL = re.compile(r"[0-9]+,0+")
_MOST_TAGS_SHOWN = 40


def tags_to_rows(parts: list[Part], options: Options) -> None:
    """Where the labels list `options.classes`, it gives the parts a 0 or a 1 for each of those."""
    texts = {part: _texts(part) for part in parts}
    names = list(dict.fromkeys(text for own in texts.values() for text in own))
    classes = options.classes or ()
    for separator in (s for s in _SEPARATORS if not any(s in name for name in classes)):
        lists = {name: _tags(name, separator) for name in names}
        several = [n for n, tags in lists.items() if len(tags) > 1 and not _DECIMAL.fullmatch(n)]
        if any(set(lists[name]) <= set(classes) for name in several) and all(texts.values()):
            for part, own in texts.items():
                part.labels = _rows(part, [lists[text] for text in own], classes)
                part.classes = classes
            return
        if several and not classes and (name := _evident_list(lists, separator)):
            part = next(part for part in parts if name in texts[part])
            tags = sorted({tag for own in lists.values() for tag in own})
            shown = ",".join(tags[:_MOST_TAGS_SHOWN]) + (",..." if tags[_MOST_TAGS_SHOWN:] else "")
            raise DataError(
                f"{part.place_of_label(texts[part].index(name))}: the label {quoted(name)} seems "
                "to list several tags. For a 0 or a 1 for each tag, name the tags, as in "
                f'`classes="{shown}"`. If each label is one class, list the whole labels.'
            )


def _rows(part: Part, lists: list[tuple[str, ...]], classes: tuple[str, ...]) -> np.ndarray:
    columns = {tag: column for column, tag in enumerate(classes)}
    rows = np.zeros((len(lists), len(classes)), np.uint8)
    for example, tags in enumerate(lists):
        for tag in tags:
            if tag not in columns:
                raise DataError(
                    f"{part.place_of_label(example)}: the tag {quoted(tag)} is none of "
                    f"{listed(classes)}. `classes=` lists the tags that may occur."
                )
            rows[example, columns[tag]] = 1
    return rows


def _texts(part: Part) -> list[str]:
    """Its labels, if each example has one text."""
    labels = np.asarray(part.labels)
    if labels.dtype.kind not in "OSU" or labels.size != len(part.images):
        return []
    values = labels.ravel().tolist()
    texts = (v.decode(errors="surrogateescape") if isinstance(v, bytes) else str(v) for v in values)
    return [unicodedata.normalize("NFC", text.strip()) for text in texts]


def _tags(name: str, separator: str) -> tuple[str, ...]:
    """Also of a list as Python prints it."""
    pieces = name.strip("[]").split(None if separator == " " else separator)
    return tuple(tag for piece in pieces if (tag := piece.strip().strip("'\"")))


def _evident_list(lists: dict[str, tuple[str, ...]], separator: str) -> str | None:
    """A label that shows the labels to be lists, if there is one."""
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
