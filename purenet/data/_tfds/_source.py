"""`tfds:NAME[:SPLIT]`: a set that we can download ourselves, or any that tfds has prepared."""

import os
import re

import numpy as np

from purenet.data._cache import cache_path
from purenet.data._download import Remote
from purenet.data._errors import DataError, DataUnavailableError
from purenet.data._idx_folder import read_idx_folder
from purenet.data._mnist import REMOTE, cached_or_downloaded, configured_folder
from purenet.data._options import Options
from purenet.data._part import Part
from purenet.data._published import DIGITS, FASHION, emnist_set, mark_as_emnist, recognised
from purenet.data._tfds._prepared import data_folder, find_prepared, read_prepared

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
_SOURCE = re.compile(r"tfds:(\w+)(?:/(\w[\w.-]*))?(?::([0-9]+\.[0-9*]+\.[0-9*]+))?(?::(.+))?")
_SLICE = re.compile(r"(train|test|all)(?:\[(-?[0-9][0-9_]{0,12}%?)?:(-?[0-9][0-9_]{0,12}%?)?\])?")


def read_tfds(source: str, options: Options) -> tuple[dict[str, Part], str]:
    """The splits, and a description for `Dataset.source`."""
    if not (match := _SOURCE.fullmatch(source)):
        raise DataError(f"{source}: expected tfds:NAME[/CONFIG][:VERSION][:SPLIT].")
    name, config, version, split = match.groups()
    folder = find_prepared(name, config, version)
    if name in OWN and not config and (folder is None or (not version and _is_at_hand(name))):
        return _read_own(name, split, source, options)
    if folder is None:
        full_name = source.removeprefix("tfds:").removesuffix(f":{split}")
        raise DataUnavailableError(
            f"{source}: no such set is prepared in {data_folder()} (set TFDS_DATA_DIR if it is "
            f"elsewhere). purenet prepares only {' and '.join(OWN)}; preparing other sets needs "
            f"TensorFlow. Where that is installed, run: tfds build {full_name} "
            "--file_format=array_record"
        )
    parts = read_prepared(folder, split, source, options)
    if which := emnist_set(f"{name}-{folder.parent.name}-train"):
        for part in parts.values():
            mark_as_emnist(part, which)
    return parts, f"{source}, prepared in {folder}"


def _is_at_hand(name: str) -> bool:
    folder = configured_folder(name)
    return (folder is not None and os.path.lexists(folder)) or os.path.exists(cache_path(name))


def _read_own(
    name: str, split: str | None, source: str, options: Options
) -> tuple[dict[str, Part], str]:
    title, remote, classes = OWN[name]
    slices = _parse_slices(split, source) if split else []
    if (folder := configured_folder(name)) is not None and os.path.lexists(folder):
        stored = read_idx_folder(folder, class_count=len(classes))
        is_published = recognised(array for pair in stored.values() for array in pair)[0] == title
        caveat = "" if is_published else f" (not the published {title})"
        origin = f"from IDX files in {folder}{caveat}"
    else:
        try:
            stored, origin = cached_or_downloaded(name, remote), "through tfds"
        except DataUnavailableError as error:
            raise DataUnavailableError(
                f"{title} is not on this machine, and {error}.\nTo supply it, put these files in a "
                f"folder DIR/{name}, then set PURENET_DATA=DIR:"
                + "".join(f"\n  {remote.url}{file}" for file in remote.files)
            ) from None
    arrays = {key: tuple(pair) for key, pair in stored.items()}
    if slices:
        pieces = [
            [array[_bounds(start, stop, len(array), source)] for array in stored[key]]
            for key, start, stop in slices
        ]
        arrays = {"train": tuple(np.concatenate(column) for column in zip(*pieces, strict=True))}
        if not len(arrays["train"][0]):
            raise DataError(f"{source}: that slice holds no examples.")
    parts = {
        key: Part(
            images=images,
            labels=None if options.without_labels else labels,
            name=source,
            white=255,
            classes=classes,
        )
        for key, (images, labels) in arrays.items()
    }
    return parts, f"{source}, {origin}"


def _parse_slices(split: str, source: str) -> list[tuple[str, str | None, str | None]]:
    """tfds's own parser would cost its import, which takes longer than loading MNIST."""
    slices: list[tuple[str, str | None, str | None]] = []
    for term in split.replace(" ", "").split("+"):
        if not (match := _SLICE.fullmatch(term)) or (match[1] == "all" and term != "all"):
            raise DataError(
                f"{source}: the split {term!r} is not train, test, all, or a slice such as "
                "train[:10%] or test[100:200]."
            )
        keys = ("train", "test") if term == "all" else (match[1],)
        slices += [(key, match[2], match[3]) for key in keys]
    return slices


def _bounds(start: str | None, stop: str | None, count: int, source: str) -> slice:
    def row(text: str) -> int:
        number = int(re.sub("[_%]", "", text))
        number = round(number * count / 100) if text.endswith("%") else number
        if abs(number) > count:
            raise DataError(f"{source}: {text} lies outside the split's {count:,} examples.")
        return number

    return slice(row(start) if start else None, row(stop) if stop else None)
