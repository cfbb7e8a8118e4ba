"""`tfds:NAME[:SPLIT]`: a set that we can download ourselves, or any that tfds has prepared."""

import dataclasses
import fnmatch
import re
from pathlib import Path

import numpy as np

from purenet.data._errors import DataError, DataUnavailableError
from purenet.data._mnist import REMOTE, own_copy
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data._published import DIGITS, FASHION, emnist_set, mark_as_emnist
from purenet.data.download._prepared import data_folder, find_prepared, read_prepared, unshuffled
from purenet.data.download._remote import Remote

FASHION_REMOTE = Remote(
    url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    files={
        "train-images-idx3-ubyte.gz": (
            26421880,
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        ),
        "train-labels-idx1-ubyte.gz": (
            29515,
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        ),
        "t10k-images-idx3-ubyte.gz": (
            4422102,
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        ),
        "t10k-labels-idx1-ubyte.gz": (
            5148,
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    },
    class_count=len(FASHION),
)
# The sets that we download and prepare ourselves. name: (title, server, classes)
OWN = {
    "mnist": ("MNIST", REMOTE, DIGITS),
    "fashion_mnist": ("Fashion-MNIST", FASHION_REMOTE, FASHION),
}
_OWN_VERSION = "3.0.1"  # tfds's, for both.
_SOURCE = re.compile(r"tfds:(\w+)(?:/(\w[\w.-]*))?(?::([0-9]+\.[0-9*]+\.[0-9*]+))?(?::(.+))?")
_BOUND = r"(-?[0-9][0-9_]{0,12}(?:(?:\.[0-9]{0,12})?%)?)?"
_SLICE = re.compile(rf"(train|test)(?:\[{_BOUND}:{_BOUND}\])?")


def read_tfds(source: str, options: Options) -> tuple[dict[str, Part], str]:
    """The splits, and a description for `Dataset.source`."""
    if not (match := _SOURCE.fullmatch(source)):
        raise DataError(f"{source}: expected tfds:NAME[/CONFIG][:VERSION][:SPLIT].")
    name, config, version, split = match.groups()
    folder = find_prepared(name, config, version)
    wanted = folder.name if folder else version or "*"
    if name in OWN and not config and fnmatch.fnmatch(_OWN_VERSION, wanted):
        return _read_own(name, folder, split, source, options)
    if folder is None:
        full_name = source.removeprefix("tfds:").removesuffix(f":{split}")
        raise DataUnavailableError(
            f"{source}: no such set is prepared in {data_folder()} (set TFDS_DATA_DIR if it is "
            f"elsewhere). purenet prepares only {' and '.join(OWN)}, at version {_OWN_VERSION}; "
            "preparing other sets needs TensorFlow. Where that is installed, run: "
            f"tfds build {full_name} --file_format=array_record"
        )
    parts = read_prepared(folder, split, source, options)
    if which := emnist_set(f"{name}-{folder.parent.name}-train"):
        for part in parts.values():
            mark_as_emnist(part, which)
    return parts, f"{source}, prepared in {folder}"


def _read_own(
    name: str, folder: Path | None, split: str | None, source: str, options: Options
) -> tuple[dict[str, Part], str]:
    """The examples stand in their published order, so a slice is the same from every copy."""
    title, remote, classes = OWN[name]
    terms = (split or "all").replace(" ", "").replace("all", "train+test").split("+")
    # tfds's own parser would cost its import, which takes longer than loading MNIST.
    slices = [match for term in terms if (match := _SLICE.fullmatch(term))]
    if len(slices) < len(terms) or "all[" in source:
        raise DataError(f"{source}: expected train, test, all, or a slice such as train[:10%].")
    if folder:
        parts = read_prepared(folder, None, f"tfds:{name}", options)
        origin = f"prepared in {folder}"
        for key, part in parts.items():
            parts[key] = _joined((part, unshuffled(folder, key, len(part.images))))
    else:
        stored, origin = own_copy(name, title, remote, None)
        parts = {
            key: Part(images=images, labels=labels, name=source, white=255, classes=classes)
            for key, (images, labels) in stored.items()
        }
    if split:
        pieces = [(parts[s[1]], _rows(s, len(parts[s[1]].images), source)) for s in slices]
        parts = {"train": _joined(*pieces)}
        if not len(parts["train"].images):
            raise DataError(f"{source}: that slice holds no examples.")
    for part in parts.values() if options.without_labels else ():
        part.labels = None
    return parts, f"{source}, {origin}"


def _joined(*pieces: tuple[Part, slice | np.ndarray]) -> Part:
    images = np.concatenate([part.images[rows] for part, rows in pieces])
    labels = [part.labels[rows] for part, rows in pieces if part.labels is not None]
    joined = np.concatenate(labels) if labels else None
    return dataclasses.replace(pieces[0][0], images=images, labels=joined)


def _rows(term: re.Match[str], count: int, source: str) -> slice:
    def row(text: str) -> int:
        number = float(re.sub("[_%]", "", text))
        # To tfds, one percent sign serves both ends.
        if abs(found := round(number * count / 100 if "%" in term[0] else number)) > count:
            raise DataError(f"{source}: {text} lies outside the split's {count:,} examples.")
        return found

    return slice(*(row(text) if text else None for text in term.group(2, 3)))
