"""Sets that were cut into numbered archives, and WebDataset's label in a file beside each image."""

import os
import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from purenet.data._errors import DataError, quoted
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data.readers._files import File
from purenet.data.readers._names import is_role, split_of
from purenet.data.readers._stream import opened

Path = tuple[str, ...]

_ARCHIVE = re.compile(r"(?i)(.*)\.(?:zip|tar|tgz)(?:\.gz)?")
_NUMBER = re.compile(r"(?i)[0-9]+(?:[-_ ]?of[-_ ]?[0-9]+)?")
_SHARD = re.compile(
    r"(?i)(?<![a-z])(?:shard|part|chunk|batch|vol|volume)"
    r"(?:[\W_]*(?=[0-9])|[\W_]+[a-z]$|(?-i:[A-Z])$)"
)
_UNPACKED = re.compile(r"(?i)(?:shard|chunk)[\W_]*[0-9]+$")  # The folder of an unpacked one.
_CLASS = re.compile(r"(?i)n[0-9]{8}|(?:class|label|digit)[\W_]*[0-9]+")  # The first is ImageNet's.
_LONGEST_LABEL = 1024


def without_shards(paths: Collection[Path], classes: Collection[str]) -> dict[Path, Path]:
    """Takes the numbers off the shards among images' folders, so that a set's shards become one.

    `pets-train-007.tar` becomes `pets-train`, and nothing is left of `part7.zip`.
    """
    numbered = in_a_series({name for path in paths for name in path})
    inner = {path[at + 1 :] for path in paths for at, name in enumerate(path) if name in numbered}

    def joined(path: Path) -> Path:
        kept: list[str] = []
        for depth, name in enumerate(path):
            stem = "" if name in classes else _stem(name)
            is_named = name in numbered and not all(map(is_role, path[depth + 1 :]))
            holds_classes = is_named and len(inner) > 1
            is_split = _NUMBER.search(stem) and split_of(stem)
            if not (stem and (is_split or holds_classes or _SHARD.search(stem))):
                kept.append(name)
            elif not (is_split and any(map(split_of, kept))):
                kept.append(_NUMBER.sub("", _SHARD.sub("", stem)).strip("-_. "))
        return tuple(filter(None, kept))

    return {path: joined(path) for path in paths}


def in_a_series(names: Collection[str]) -> set[str]:
    """The archives whose names differ only in their numbers, unless those name classes."""
    stems = {name: name if _UNPACKED.search(name) else _stem(name) for name in names}
    stems = {name: stem for name, stem in stems.items() if stem and not _CLASS.fullmatch(stem)}
    counts = Counter(_NUMBER.sub("0", stem) for stem in stems.values())
    return {name for name, stem in stems.items() if counts[_NUMBER.sub("0", stem)] > 1}


def label_files(others: list[File]) -> dict[Path, File]:
    return {_key(file): file for file in others if file.suffix == ".cls"}


def with_labels(part: Part, labels: dict[Path, File], options: Options) -> Part:
    """Gives each image the label in its `.cls` file. A whole split may lack them."""
    found = {image: _label_file(image, labels) for image in part.images}
    if not any(found.values()):
        return Part(images=part.images, labels=None, name=part.name)
    files, texts = [], []
    for image, file in found.items():
        if file is None:
            raise DataError(
                f"{image}: has no .cls file with its label, as the other images have. "
                "Add one, or leave the image out with `ignore=`."
            )
        with opened(file, options) as stream:
            text = stream.read(_LONGEST_LABEL + 1).decode(options.encoding or "utf-8-sig").strip()
        if len(text.splitlines()) > 1 or len(text) >= _LONGEST_LABEL:
            raise DataError(f"{file}: must hold one label, but it holds {quoted(text)}.")
        files.append(file)
        texts.append(text)
    return Part(
        images=part.images,
        labels=np.array(texts, object),
        name=part.name,
        notes=("labels from its .cls files",),
        cell=lambda example, _: "/".join(files[example].parts),
    )


def _stem(name: str) -> str:
    """An archive's name without its extension; nothing for any other name."""
    return found[1] if (found := _ARCHIVE.fullmatch(name)) else ""


def _label_file(image: File, labels: dict[Path, File]) -> File | None:
    """WebDataset's own key ends at the first dot, so `7.cls` also serves `7.rgb.png`."""
    *folders, name = image.parts
    return labels.get(_key(image)) or labels.get((*folders, name.partition(".")[0]))


def _key(file: File) -> Path:
    return (*file.parts[:-1], os.path.splitext(file.parts[-1])[0])
