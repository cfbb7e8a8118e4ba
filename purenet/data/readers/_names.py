"""What a file's path says: its split, its set, and whether it holds images or labels."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from purenet.data._options import DataError, listed
from purenet.data.readers._files import File, opened

_SPLITS = {
    **dict.fromkeys(["train", "training", "trainset", "trainingset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "t10k"], "test"),
}
_LABELS = {"y", "label", "labels", "target", "targets", "idx1", "idx2"}
_IMAGES = {"x", "image", "images", "img", "imgs", "pictures", "inputs", "features", "data", "idx3"}
_FILLERS = {"ubyte", "int", "idx", "gz", "zip", "npy", "npz", "csv", "tsv", "raw", "set"}
_KNOWN = {*_SPLITS, *_LABELS, *_IMAGES, *_FILLERS, "txt"}
_PAIRED = re.compile(  # Words for what an image is paired with.
    r"(mask|label|annotation|gt|(?:ground)?truth|seg|segmentation|depth|noisy|lr|hr|input|output)s?"
)


class Name(NamedTuple):
    """What a path says. `emnist-letters-test-labels` has the set ("emnist", "letters")."""

    set: tuple[str, ...]  # The words that name no split, contents or format.
    split: str | None
    contents: str | None  # "images" or "labels"


def name_of(path: File | str) -> Name:
    words, contents = [], None
    for part in map(_words, (path,) if isinstance(path, str) else path.parts):
        words += part
        if not _LABELS.isdisjoint(part):  # The innermost name that tells has the say.
            contents = "labels"
        elif not _IMAGES.isdisjoint(part):
            contents = "images"
    others = tuple(dict.fromkeys(word for word in words if word not in _KNOWN))
    return Name(others, split_of(" ".join(words)), contents)


def split_of(name: str) -> str | None:
    return next((_SPLITS[word] for word in reversed(_words(name)) if word in _SPLITS), None)


def is_role(name: str) -> bool:
    """Whether a folder's name says what its images are for, and not what they show."""
    words = _words(name)
    return bool(words) and all(w in _KNOWN or w == "ground" or _PAIRED.fullmatch(w) for w in words)


def may_be_class(folder: str) -> bool:
    """The one folder of test/test/, test/images/ or test/unknown/ is no class."""
    return not (is_role(folder) or folder.lower().startswith(("unknown", "unlab")))


def pairing_words(folder: str) -> list[str]:
    """Finds what in a name hints at pairs: "mask" in `Lung masks`, or a bare `images`."""
    words = [found[1] for found in map(_PAIRED.fullmatch, _words(folder)) if found]
    return words or re.findall(r"^(img|image)s?$", folder.lower())


def choose_set(files: list[File]) -> list[File]:
    """Returns the files of the one set that is meant, such as one of EMNIST's six."""
    source, subset = files[0].options.source, files[0].options.subset
    sets = defaultdict(list)
    for file in files:
        sets[name_of(file).set].append(file)
    titles = {words: "-".join(words) or group[0].parts[-1] for words, group in sets.items()}
    if subset is not None and (len(files) > 1 or files[0].kind == "arrays"):
        found = [words for words in sets if set(_words(subset)) <= set(words)]
        found = [words for words in sets if titles[words].lower() == subset.lower()] or found
    else:
        trained = {name.set for name in map(name_of, files) if name.split == "train"}
        found = [words for words in sets if words in trained or not trained]
    if len(found) != 1:
        problem = "holds several sets" if found else f"has no set {subset!r}, only"
        names = [titles[words] for words in found or sets]
        raise DataError(
            f'{source} {problem}: {listed(names)}. Choose one, as in `subset="{names[0]}"`.'
        )
    return sets[found[0]]


def digest(file: File) -> bytes:
    with opened(file) as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def pair_up(
    files: list[File], digest: Callable[[File], bytes] = digest
) -> dict[str, dict[str, File]]:
    """Sorts the files of one set into {split: {"images": file, "labels": file}}.

    Downloads hold a file packed and unpacked, under two spellings, or again in a folder.
    """
    splits: dict[str, dict[str, File]] = defaultdict(dict)
    # Of a file and its packed twin, the shorter name is the unpacked one, which reads faster.
    for file in sorted(files, key=lambda file: len(file.parts[-1])):
        name = name_of(file)
        contents = name.contents if name.contents and len(files) > 1 else "images"
        first = splits[name.split or "train"].setdefault(contents, file)
        if first is not file and digest(first) != digest(file):
            raise two_readings(first, file)
    return dict(splits)


def two_readings(one: File, other: File) -> DataError:
    return DataError(
        f"{one} and {other} could each be data, but are not the same, nor two splits in one form. "
        f'Make them alike, or leave one out, as in `ignore="{other.path_to_ignore}"`.'
    )


def _words(name: str) -> list[str]:
    """Splits a name into words, also where they run together: xTrain, xtrain, train2017."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"(\b[xy](?=train|test|val)|(train|test|val)(?=[0-9]))", r"\1 ", name)
    return re.findall(r"[^\W_]+", name)
