"""What files' names say: the split, pictures or labels, and the set that they belong to."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from purenet.data._errors import DataError, listed
from purenet.data._files import File

_SPLITS = {
    **dict.fromkeys(["train", "training", "trainset", "trainingset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "t10k"], "test"),
}
_LABELS = {"y", "label", "labels", "target", "targets", "idx1"}
_IMAGES = {"x", "image", "images", "img", "imgs", "pictures", "inputs", "features", "data", "idx3"}
_FILLERS = {"ubyte", "idx", "gz", "zip", "npy", "npz", "csv", "tsv", "raw", "set"}


class Name(NamedTuple):
    """What a path says. `emnist-letters-test-labels` has the set ("emnist", "letters")."""

    set: tuple[str, ...]  # The words that name no split, contents or format.
    split: str | None
    contents: str | None  # "images" or "labels"


def split_of(name: str) -> str | None:
    return next((_SPLITS[word] for word in reversed(_words(name)) if word in _SPLITS), None)


def name_of(file: File) -> Name:
    words = [word for part in file.parts for word in _words(part)]
    known = {*_SPLITS, *_LABELS, *_IMAGES, *_FILLERS}
    contents = None
    for part in map(_words, file.parts):  # The innermost name that tells has the say.
        if _LABELS.intersection(part):
            contents = "labels"
        elif _IMAGES.intersection(part):
            contents = "images"
    others = tuple(dict.fromkeys(word for word in words if word not in known))
    return Name(others, split_of(" ".join(words)), contents)


def choose_set(files: list[File], source: object, subset: str | None) -> list[File]:
    """The files of the one set that is meant, such as one of EMNIST's six."""
    sets = defaultdict(list)
    for file in files:
        sets[name_of(file).set].append(file)
    titles = {words: "-".join(words) or group[0].parts[-1] for words, group in sets.items()}
    if subset is not None:
        found = [words for words in sets if set(_words(subset)) <= set(words)]
        exact = [words for words in sets if titles[words].lower() == subset.lower()]
        found = exact or found
    else:
        trained = {name.set for name in map(name_of, files) if name.split == "train"}
        found = [words for words in sets if words in trained or not trained]
    if len(found) != 1:
        problem = "holds several sets" if found else f"has no set {subset!r}, only"
        names = [titles[words] for words in found or sets]
        raise DataError(
            f'{source} {problem}: {listed(names)}. Choose one, as in `subset="{names[0]}"`.',
            option="subset",
        )
    if subset is None:
        others = (words for words in sets if words != found[0])
        warn_of_skipped([file for words in others for file in sets[words]], "of another set")
    return sets[found[0]]


def pair_up(files: Iterable[File]) -> dict[str, dict[str, File]]:
    """{split: {"images": file, "labels": file}}, for the files of one set."""
    splits: dict[str, dict[str, File]] = defaultdict(dict)
    # Of a file and its packed twin, the shorter name is the unpacked one, which reads faster.
    for file in sorted(files, key=lambda file: len(file.parts[-1])):
        name = name_of(file)
        split, contents = name.split or "train", name.contents or "images"
        first = splits[split].setdefault(contents, file)
        if first is not file and not _are_twins(first, file):
            raise DataError(
                f"{first} and {file} could each be the {contents} of the {split} split. "
                "Keep one in the folder, or load that file."
            )
    return dict(splits)


def warn_of_skipped(files: list[File], which: str) -> None:
    if files:
        count = f"{len(files):,} file{'s' * (len(files) > 1)}"
        warnings.warn(f"Left out {count} {which}: {listed(map(str, files), 3)}", stacklevel=2)


def _are_twins(first: File, second: File) -> bool:
    """Downloads hold a file packed and unpacked, under two spellings, or again in a folder."""
    one, other = _words(first.parts[-1]), _words(second.parts[-1])
    same_size = one == other and first.size == second.size
    return first.parts != second.parts and (same_size or [*one, "gz"] == other)


def _words(name: str) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W_]+", re.sub(r"\b([xy])(?=train|test|val)", r"\1 ", name))
