"""The flags that choose and read labelled images, for an experiment's settings to inherit."""

import dataclasses
import os
import re
import shlex
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
import tyro

from purenet import data as sets
from purenet.program import CHECKED, FREE, UsageError, flag, warn
from purenet.program.flags import Number, OptionalNumber, check_seed, optional

Examples = tuple[np.ndarray, np.ndarray]
_IMAGES_JUDGED = 2000
BUILT_IN = ("mnist", "sample")

_TrueOrFalse = Annotated[bool | None, optional("{True,False}"), tyro.conf.FlagConversionOff]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """The options of `pn.data.load`, under their own names."""

    label: Annotated[str | None, optional("NAME")] = dataclasses.field(
        default=None, metadata=CHECKED
    )
    """The column (its name, its number from 1, first or last), array or feature of the labels."""
    inputs: Annotated[str | None, optional("NAME")] = None
    """The array or tfds feature that holds the pictures."""
    ignore: Annotated[str | None, optional("A,B")] = dataclasses.field(
        default=None, metadata=CHECKED
    )
    """Columns to leave out, by name or number; or files and folders."""
    header: _TrueOrFalse = None
    """Whether a table's first row names its columns."""
    skip_lines: OptionalNumber = None
    """Lines to pass over at the top of a table."""
    encoding: Annotated[str | None, optional("NAME")] = None
    """A table's encoding, if it is not Unicode."""
    classes: Annotated[str | None, optional("A,B")] = dataclasses.field(
        default=None, metadata=CHECKED
    )
    """The labels that may occur, in order."""
    subset: Annotated[str | None, optional("NAME")] = None
    """Which of several sets in one folder, such as EMNIST's letters."""
    shape: Annotated[str | None, optional("HxW")] = dataclasses.field(
        default=None, metadata=CHECKED
    )
    """How a picture is stored: 28x28, 32x32x3 or 3x32x32."""
    transpose: _TrueOrFalse = None
    """Whether to swap rows and columns. Without it: only for EMNIST."""
    scale: Annotated[float | None, optional("X")] = dataclasses.field(
        default=None, metadata=CHECKED
    )
    """The value of white in a table or an array."""
    size: Annotated[str | None, optional("HxW")] = None
    """Resize every picture; one number gives a square."""
    channels: Annotated[int | None, optional("{1,3}")] = None
    """Convert every picture to grey or to colour."""
    max_bytes: OptionalNumber = dataclasses.field(default=None, metadata=FREE)
    """Raise the limit on a file once unpacked, and on all the pictures in memory."""
    max_ratio: Annotated[float | None, optional("X")] = dataclasses.field(
        default=None, metadata=FREE
    )
    """Raise the limit on how many times larger a file unpacks."""
    max_pixels: OptionalNumber = dataclasses.field(default=None, metadata=FREE)
    """Raise the limit on one picture file."""


def in_flags(message: str) -> str:
    """Respells the options in a message of `pn.data.load`: `shape=(28, 28)` is --shape 28x28."""

    def respelled(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in Reading.__dataclass_fields__:
            return match[0]
        value = (
            value[1:-1].upper().replace(", ", "x") if value.startswith("(") else value.strip('"')
        )
        return shlex.join([flag(name), value]) if value else flag(name)

    return re.sub(r"`(\w+)=([^`]*)`", respelled, message)


def _absolute(source: str | None) -> str | None:
    """A run stores an absolute path, so that it resumes from any working folder."""
    is_path = source and source not in BUILT_IN and not source.startswith("tfds:")
    return os.path.abspath(os.path.expanduser(source)) if source and is_path else source


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Source:
    data: Annotated[str | None, optional("SOURCE")] = dataclasses.field(
        default=None, repr=False, metadata=CHECKED | {"stored": _absolute}
    )
    """mnist, sample (10,000 bundled digits), tfds:NAME[:SPLIT], or a path.
    A file, folder or zip may hold IDX, NumPy, CSV, or pictures in a folder a class.
    Without it: MNIST, or the sample where MNIST cannot be had."""
    train_examples: OptionalNumber = dataclasses.field(default=None, repr=False)
    """Train on only the first N examples."""
    test_examples: OptionalNumber = dataclasses.field(default=None, repr=False)
    """Test on only the first N examples."""
    test_share: Annotated[float, tyro.conf.arg(metavar="X")] = dataclasses.field(
        default=0.2, repr=False
    )
    """The share that is held out where the data has no test split."""
    split_seed: Number = dataclasses.field(default=0, repr=False)
    """Decides which examples are held out, so that every --seed is tested on the same ones."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSettings(Reading, _Source):
    def __post_init__(self) -> None:
        self.check_counts("train_examples", "test_examples")
        check_seed("--split-seed", self.split_seed)
        if not 0 < self.test_share < 1:
            raise UsageError(f"--test-share must lie between 0 and 1, got {self.test_share}")

    def check_counts(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"{flag(name)} must be at least 1, got {value}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """What a model may know of the training images. It is stored with the run."""

    shape: tuple[int, int, int]
    """Height, width and channels."""
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    """Each channel has a mean, and a deviation."""
    deviation: tuple[float, ...]
    mnist_form: bool
    """Whether they are light, centred figures on black, 28 x 28 x 1."""

    @classmethod
    def of(cls, images: np.ndarray, classes: Sequence[str]) -> Self:
        statistics = sets.Normalization.fit(images)
        return cls(
            shape=images.shape[1:],
            classes=tuple(classes),
            mean=statistics.mean,
            deviation=statistics.deviation,
            mnist_form=have_mnist_form(images),
        )

    @classmethod
    def from_notes(cls, notes: dict[str, Any]) -> Self:
        values = {field.name: notes["pictures"][field.name] for field in dataclasses.fields(cls)}
        return cls(**{n: tuple(v) if isinstance(v, list) else v for n, v in values.items()})  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Images:
    parts: dict[str, Examples]
    """Under "train", perhaps "validation", and "test"."""
    profile: Profile
    details: dict[str, Any]
    """For an `Outcome`. Its "data" describes them, with all that was guessed or held out."""

    @classmethod
    def load(
        cls,
        settings: ImageSettings,
        notes: dict[str, Any] | None,
        *,
        shuffled: bool = True,
        validation_share: float | None = None,
    ) -> Self:
        """Loads the data with a test split, cuts it to the limits, and describes it in `notes`.

        The last `validation_share` of the training images validates. Unless the run is `shuffled`
        and needs none, images that are stored class by class are mixed once.
        """
        (data, fallback), notes = _dataset(settings), notes or {"flags": {}}
        train, test, source = _split(data, settings)
        x, y = _first(train, settings.train_examples, "--train-examples")
        if (validation_share or not shuffled) and _is_in_class_order(y):
            # The legacy generator's stream is frozen, so this order outlives NumPy's versions.
            order = np.random.RandomState(settings.split_seed).permutation(len(y))
            x, y = x[order], y[order]
            source += "; it is stored class by class, so it is shuffled once"
        cut = len(y) - (max(round(validation_share * len(y)), 1) if validation_share else 0)
        if cut < 1:
            raise UsageError("this recipe needs at least 2 training examples: one must validate")
        parts = {"train": (x[:cut], y[:cut]), "validation": (x[cut:], y[cut:])}
        parts["test"] = _first(test, settings.test_examples, "--test-examples")
        typed, path = settings.data, _absolute(settings.data) or ("sample" if fallback else "mnist")
        if typed == notes.get("data_path", typed) == path:  # A resumed run gets the stored path.
            typed, fallback = notes.get("data_as_typed") or typed, notes.get("data_fallback")
            source = source.replace(path, typed or path)
        profile = Profile.of(x[:cut], data.classes)
        details: dict[str, Any] = {"data": source, "data_fallback": fallback}
        notes |= details | {"pictures": dataclasses.asdict(profile), "scale": data.scale}
        notes["flags"]["data"], notes["data_path"], notes["data_as_typed"] = path, path, typed
        parts = {name: part for name, part in parts.items() if len(part[1])}
        details |= {f"{name}_examples": len(part[1]) for name, part in parts.items()}
        return cls(parts=parts, profile=profile, details=details | {"classes": profile.classes})


def have_mnist_form(images: np.ndarray) -> bool:
    """True of MNIST's strokes, and false of Fashion-MNIST's clothes, which reach the edge."""
    if images.shape[1:] != (28, 28, 1):
        return False
    some = images[:: max(len(images) // _IMAGES_JUDGED, 1), :, :, 0]
    edge = np.ones((28, 28), bool)
    edge[1:-1, 1:-1] = False
    if some[:, edge].mean() > 0.005 or not 0.02 < some.mean() < 0.25:
        return False
    ink, places = np.maximum(some.sum((1, 2)), 1e-6), np.arange(28) - 13.5
    off_centre = np.hypot(some.sum(2) @ places / ink, some.sum(1) @ places / ink)
    return bool(np.median(off_centre) < 2.5 and np.median(some.max((1, 2))) > 0.5)


def _split(data: sets.Dataset, settings: ImageSettings) -> tuple[Examples, Examples, str]:
    train: Any = data.train
    test: Any = data.test
    source, share, seed = data.source, settings.test_share, settings.split_seed
    if train[1] is None:
        raise UsageError(f"{source} has no labels to train on; say where with --label")
    if train[1].ndim > 1:
        raise UsageError(f"{source} has several labels an example, and this program needs one")
    if len(data.classes) < 2:
        raise UsageError(f"{source} has only one class, and two or more are needed")
    if test is None:
        count = len(train[1])
        try:
            train, test = sets.split(train, share, seed=seed, stratify=True)
        except ValueError:
            raise UsageError(
                f"{source} has no test split, and too few examples in each class to hold some out "
                f"({count:,} in all); add examples, or raise --test-share"
            ) from None
        source += (
            f"; it has no test split, so {len(test[1]):,} of {count:,} examples are held out to "
            f"test (--split-seed {seed})"
        )
    if data.validation is not None:
        source += "; its validation split is not used"
    return train, test, source


def _dataset(settings: ImageSettings) -> tuple[sets.Dataset, str | None]:
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Reading)}
    source, reading = settings.data, {name: v for name, v in values.items() if v is not None}
    if source is not None and source not in BUILT_IN:
        return _read(source, reading), None
    if reading:
        raise UsageError(
            f"{flag(next(iter(reading)))} says how to read a file, a folder or a tfds set; "
            "name one with --data, or leave it off"
        )
    if source == "sample":
        return sets.mnist_sample(), None
    try:
        return sets.mnist(), None
    except sets.DataUnavailableError as error:
        if source is not None:
            raise
        warn(f"training on the bundled SAMPLE, not on full MNIST.\n{error}")
        return sets.mnist_sample(), str(error)


def _read(source: str, reading: dict[str, Any]) -> sets.Dataset:
    if not source.startswith("tfds:") and not os.path.lexists(os.path.expanduser(source)):
        raise UsageError(
            "--data must be mnist, sample or a folder, a file or tfds:NAME, "
            f"and there is nothing at {source!r}"
        )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            data = sets.load(source, **reading)
        except sets.DataError as error:
            raise UsageError(in_flags(str(error))) from None
    for warning in caught:
        warn(in_flags(str(warning.message)))
    return dataclasses.replace(data, source=in_flags(data.source))


def _first(examples: Any, count: int | None, name: str) -> Examples:
    images, labels = examples
    if count is not None and _is_in_class_order(labels):
        kept, total = len(np.unique(labels[:count])), len(np.unique(labels))
        if kept < total:
            warn(f"the data is stored class by class, so {name} leaves {kept} of {total} classes.")
    return images[:count], labels[:count]


def _is_in_class_order(labels: np.ndarray) -> bool:
    """Whether each class is one unbroken stretch."""
    return 0 < int(np.count_nonzero(np.diff(labels))) < len(np.unique(labels))
