"""What `--data` means."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np

import purenet as pn
from experiments._command import UsageError, warn
from experiments._data_options import BUILT_IN, DataOptions, in_flags
from experiments._options import flag

Examples = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Loaded:
    train: Examples
    test: Examples
    classes: tuple[str, ...]
    scale: float
    """The value of white, by which `predict` reads tables."""
    source: str
    """A description, with all that was guessed or held out."""
    flag: str
    """The `--data` that gives the same examples again."""
    fallback: str | None
    """Why the sample stands in for MNIST, if it does."""


def load(options: DataOptions) -> Loaded:
    """The data with a test split, cut to the limits."""
    data, fallback = _dataset(options)
    if data.train[1] is None:
        raise UsageError(f"{data.source} has no labels to train on; say where with --label")
    if len(data.classes) < 2:
        raise UsageError(f"{data.source} has only one class, and a classifier needs two or more")
    train: Any = data.train
    test, source = data.test, data.source
    if test is None:
        train, test = _hold_out(train, options, source)
        source += (
            f"; it has no test split, so {len(test[1]):,} of {len(data.train[1]):,} examples are "
            f"held out to test (--split-seed {options.split_seed})"
        )
    if data.validation is not None:
        source += "; its validation split is not used"
    return Loaded(
        train=_first(train, options.train_examples, "--train-examples"),
        test=_first(test, options.test_examples, "--test-examples"),
        classes=data.classes,
        scale=data.scale,
        source=source,
        flag=options.stored()["data"] or ("sample" if fallback else "mnist"),
        fallback=fallback,
    )


def mixed(loaded: Loaded, seed: int) -> tuple[Examples, str]:
    """The training set and its description, for a recipe that relies on a mixed order."""
    pictures, labels = loaded.train
    if not _is_in_class_order(labels):
        return loaded.train, loaded.source
    # The legacy generator's stream is frozen, so this order outlives NumPy's versions.
    order = np.random.RandomState(seed).permutation(len(labels))
    source = f"{loaded.source}; it is stored class by class, so it is shuffled once"
    return (pictures[order], labels[order]), source


def _dataset(options: DataOptions) -> tuple[pn.data.Dataset, str | None]:
    source, reading = options.data, options.reading()
    if source is not None and source not in BUILT_IN:
        return _read(source, reading), None
    if reading:
        raise UsageError(
            f"{flag(next(iter(reading)))} says how to read a file, a folder or a tfds set; "
            "name one with --data, or leave it off"
        )
    if source == "sample":
        return pn.data.mnist_sample(), None
    try:
        return pn.data.mnist(), None
    except pn.data.DataUnavailableError as error:
        if source is not None:
            raise
        warn(f"training on the bundled SAMPLE, not on full MNIST.\n{error}")
        return pn.data.mnist_sample(), str(error)


def _read(source: str, reading: dict[str, Any]) -> pn.data.Dataset:
    if not source.startswith("tfds:") and not os.path.lexists(os.path.expanduser(source)):
        raise UsageError(
            "--data must be mnist, sample or a folder, a file or tfds:NAME, "
            f"and there is nothing at {source!r}"
        )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            data = pn.data.load(source, **reading)
        except pn.data.DataError as error:
            raise UsageError(in_flags(str(error))) from None
    for warning in caught:
        warn(in_flags(str(warning.message)))
    return dataclasses.replace(data, source=in_flags(data.source))


def _hold_out(examples: Examples, options: DataOptions, source: str) -> tuple[Examples, Examples]:
    try:
        return pn.data.split(examples, options.test_share, seed=options.split_seed, stratify=True)
    except ValueError:
        raise UsageError(
            f"{source} has no test split, and too few examples in each class to hold some out "
            f"({len(examples[1]):,} in all); add examples, or raise --test-share"
        ) from None


def _first(examples: Any, count: int | None, name: str) -> Examples:
    pictures, labels = examples
    if count is not None and _is_in_class_order(labels):
        kept, total = len(np.unique(labels[:count])), len(np.unique(labels))
        if kept < total:
            warn(f"the data is stored class by class, so {name} leaves {kept} of {total} classes.")
    return pictures[:count], labels[:count]


def _is_in_class_order(labels: np.ndarray) -> bool:
    """Whether each class is one unbroken stretch."""
    return 0 < int(np.count_nonzero(np.diff(labels))) < len(np.unique(labels))
