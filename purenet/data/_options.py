"""The options of `load`, checked and in one form each, and the errors that name them."""

import dataclasses
import math
import operator
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from purenet.data._normalization import Normalization
from purenet.text import printable, without_url_secrets


class DataError(Exception):
    """A file is missing, damaged, or not what its name says. The message names it and the cause.

    Attributes:
        option: The option of `load` that settles the matter, or None: by default the first that
            the message names. It spells each in backticks, as `label="first"`, so a command line
            can put its own flag there.
    """

    def __init__(self, *lines: object, option: str | None = None) -> None:
        # The lines name the user's files, in whose names anything may stand.
        super().__init__(*(printable(without_url_secrets(str(line))) for line in lines))
        self.option = option or next(iter(re.findall(r"`([a-z_]+)=", str(self))), None)

    def __str__(self) -> str:
        return "\n".join(self.args)


class DataUnavailableError(DataError):
    """The data set is not on this machine and cannot be downloaded.

    Nothing that the caller supplied is at fault, so this is the one error after which falling
    back to other data can be right.
    """


def quoted(text: str) -> str:
    """Quotes a file's text for a message: short, and with no control characters."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listed(names: Iterable[str], most: int = 8) -> str:
    """Lists names for a message: the first `most`, and a count of the rest."""
    names = [name if name.isprintable() else repr(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _only_if(holds: bool, value: Any) -> Any:
    """Returns `value` if the condition `holds`. `checked_options` words the error."""
    if not holds:
        raise ValueError
    return value


def _name(value: Any) -> str:
    return value.strip() if isinstance(value, str) else str(operator.index(value))


def _names(value: Any) -> tuple[str, ...]:
    items = map(_name, str(value).split(",")) if isinstance(value, str | int) else value
    names = tuple(str(item) if isinstance(item, str) else _name(item) for item in items)
    return _only_if(len(set(names)) == len(names), names)


def _sizes(value: Any, most: int = 3) -> tuple[int, ...]:
    if isinstance(value, str):
        value = [int(size) for size in re.split(r"[x, ]+", value.strip("() ").lower())]
    sizes = tuple(map(operator.index, value if hasattr(value, "__len__") else [value]))
    return _only_if(min(sizes) > 0 and len(sizes) <= most, sizes * 2 if len(sizes) == 1 else sizes)


def _one_of(*choices: Any) -> tuple[Callable[[Any], Any], str]:
    return lambda value: choices[choices.index(value)], " or ".join(map(repr, choices))


def _encoding(value: Any) -> str:
    str.encode("", value)  # Refuses what is unknown, and codecs that are not for text.
    return value


def _option(convert: Callable[[Any], Any], expected: str, default: Any = None) -> Any:
    """Declares a field with its conversion, and with what an error says that it must be."""
    return dataclasses.field(default=default, metadata={"convert": convert, "expected": expected})


_POSITIVE = (lambda value: _only_if(0 < value < math.inf, float(value)), "a number above 0")
_SHARE = (lambda value: _only_if(0.01 <= value <= 1, float(value)), "a share from 0.01 to 1")
_COUNT = (lambda value: _only_if(value >= 0, operator.index(value)), "0 or more")
_LIMIT = (lambda value: _only_if(value >= 1, int(min(value, 2**62))), "a number above 0")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `load`, whose docstring says what they mean."""

    source: str = _option(os.fspath, "a path", "")  # As it was typed.
    label: str | None = _option(_name, 'a name, a column\'s number, "first", "last" or "none"')
    inputs: str | None = _option(_name, "a name")
    ignore: tuple[str, ...] = _option(_names, "columns or paths, each once", ())
    header: bool | None = _option(*_one_of(True, False))
    skip_lines: int = _option(*_COUNT, 0)
    encoding: str | None = _option(_encoding, 'the name of a text encoding, such as "cp1252"')
    classes: tuple[str, ...] | None = _option(_names, "names of classes, each once")
    subset: str | None = _option(_name, "a name")
    shape: tuple[int, ...] | None = _option(_sizes, "(height, width), or that with channels")
    transpose: bool | None = _option(*_one_of(True, False))
    scale: float | None = _option(*_POSITIVE)
    size: tuple[int, int] | None = _option(lambda size: _sizes(size, 2), "one size or two")
    crop: float | None = _option(*_SHARE)
    interpolation: str | None = _option(*_one_of("nearest", "bilinear", "bicubic", "lanczos"))
    normalization: Normalization | None = _option(  # noqa: RUF009
        lambda value: _only_if(isinstance(value, Normalization), value), "a pn.data.Normalization"
    )
    lazy: bool = _option(*_one_of(True, False), False)
    channels: int | None = _option(*_one_of(1, 3))
    max_bytes: int = _option(*_LIMIT, 16 << 30)  # EMNIST's largest set takes 2.4 GiB as float32.
    max_ratio: float = _option(*_LIMIT, 200)  # MNIST as CSV packs to 1/8, and zeros to 1/1000.
    max_pixels: int = _option(*_LIMIT, 150_000_000)

    @property
    def without_labels(self) -> bool:
        return self.label is not None and self.label.lower() == "none"

    @property
    def as_published(self) -> bool:
        """Whether to resize as timm and torchvision do: bytes as bytes, from the full image."""
        return bool(self.crop or self.interpolation)

    def check_bytes(self, count: int, what: str, *, has_lazy_form: bool = False) -> None:
        if count > self.max_bytes:
            problem = f"{what} {count:,} bytes, past the limit of {self.max_bytes:,}."
            advice = "If that is meant, raise `max_bytes=`."
            if has_lazy_form and not self.lazy:
                advice += " With `lazy=True`, only a batch is in memory."
            raise DataError(f"{problem} {advice}", option="max_bytes")


def checked_options(**given: Any) -> Options:
    """None stands for an option's default."""
    values = {}
    for field in dataclasses.fields(Options):
        try:
            if (value := given.get(field.name)) is not None:
                values[field.name] = field.metadata["convert"](value)
        except (TypeError, ValueError, LookupError, OverflowError):
            message = f"`{field.name}=` must be {field.metadata['expected']}, not {value!r}."
            raise DataError(message) from None
    if "normalization" in values and len(values["normalization"].mean) == 3:
        values.setdefault("channels", 3)
    options = Options(**values)
    if options.as_published and not options.size:
        raise DataError("Pass `size=` too: `crop=` and `interpolation=` say how to reach it.")
    return options
