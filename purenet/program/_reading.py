"""The options of `pn.data.load` as flags."""

import dataclasses
import re
import shlex
from typing import Annotated

import tyro

from purenet.program._flags import OptionalNumber, optional
from purenet.program._settings import CHECKED, FREE, flag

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
