"""The flags of the experiments that take pictures."""

import dataclasses
import os
import re
import shlex
from typing import Annotated, Any

import tyro

from experiments import _command
from experiments._command import UsageError, optional
from experiments._options import RunOptions, check_seed, flag

BUILT_IN = ("mnist", "sample")

_TrueOrFalse = Annotated[bool | None, optional("{True,False}"), tyro.conf.FlagConversionOff]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Reading:
    """The options of `pn.data.load`, under their own names."""

    label: Annotated[str | None, optional("NAME")] = None
    """The column (its name, its number from 1, first or last), array or feature of the labels."""
    inputs: Annotated[str | None, optional("NAME")] = None
    """The array or tfds feature that holds the pictures."""
    ignore: Annotated[str | None, optional("A,B")] = None
    """Columns to leave out, by name or number; or files and folders."""
    header: _TrueOrFalse = None
    """Whether a table's first row names its columns."""
    skip_lines: _command.OptionalNumber = None
    """Lines to pass over at the top of a table."""
    encoding: Annotated[str | None, optional("NAME")] = None
    """A table's encoding, if it is not Unicode."""
    classes: Annotated[str | None, optional("A,B")] = None
    """The labels that may occur, in order."""
    subset: Annotated[str | None, optional("NAME")] = None
    """Which of several sets in one folder, such as EMNIST's letters."""
    shape: Annotated[str | None, optional("HxW")] = None
    """How a picture is stored: 28x28, 32x32x3 or 3x32x32."""
    transpose: _TrueOrFalse = None
    """Whether to swap rows and columns. Without it: only for EMNIST."""
    scale: Annotated[float | None, optional("X")] = None
    """The value of white in a table or an array."""
    size: Annotated[str | None, optional("HxW")] = None
    """Resize every picture; one number gives a square."""
    channels: Annotated[int | None, optional("{1,3}")] = None
    """Convert every picture to grey or to colour."""
    max_bytes: _command.OptionalNumber = None
    """Raise the limit on a file once unpacked, and on all the pictures in memory."""
    max_ratio: Annotated[float | None, optional("X")] = None
    """Raise the limit on how many times larger a file unpacks."""
    max_pixels: _command.OptionalNumber = None
    """Raise the limit on one picture file."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Choosing(RunOptions):
    recipe: str = ""
    data: _command.Source = None
    """mnist, sample (10,000 bundled digits), tfds:NAME[:SPLIT], or a path.
    A file, folder or zip may hold IDX, NumPy, CSV, or pictures in a folder a class.
    Without it: MNIST, or the sample where MNIST cannot be had."""
    train_examples: _command.OptionalNumber = None
    """Train on only the first N examples."""
    test_examples: _command.OptionalNumber = None
    """Test on only the first N examples."""
    test_share: Annotated[float, tyro.conf.arg(metavar="X")] = 0.2
    """The share that is held out where the data has no test split."""
    split_seed: _command.Number = 0
    """Decides which examples are held out, so that every --seed is tested on the same ones."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(_Reading, _Choosing):
    """An experiment's subclass narrows `recipe` to its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("train_examples", "test_examples")
        check_seed("--split-seed", self.split_seed)
        if not 0 < self.test_share < 1:
            raise UsageError(f"--test-share must lie between 0 and 1, got {self.test_share}")

    def reading(self) -> dict[str, Any]:
        """The options for `pn.data.load` that were given."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(_Reading)}
        return {name: value for name, value in values.items() if value is not None}

    def stored(self) -> dict[str, Any]:
        source = self.data
        if source and source not in BUILT_IN and not source.startswith("tfds:"):
            source = os.path.abspath(os.path.expanduser(source))
        return super().stored() | {"data": source}


def in_flags(message: str) -> str:
    """Respells the options in a message of `pn.data.load`: `shape=(28, 28)` is --shape 28x28."""

    def respelled(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in _Reading.__dataclass_fields__:
            return match[0]
        value = (
            value[1:-1].upper().replace(", ", "x") if value.startswith("(") else value.strip('"')
        )
        return shlex.join([flag(name), value]) if value else flag(name)

    return re.sub(r"`(\w+)=([^`]*)`", respelled, message)
