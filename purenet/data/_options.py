"""The options of `load`, checked and in one form each. `load` says what they mean."""

import dataclasses
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from purenet.data._errors import DataError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    label: str | None = None
    inputs: str | None = None
    ignore: tuple[str, ...] = ()
    header: bool | None = None
    skip_lines: int = 0
    encoding: str | None = None
    classes: tuple[str, ...] | None = None
    subset: str | None = None
    shape: tuple[int, ...] | None = None
    transpose: bool | None = None
    scale: float | None = None
    size: tuple[int, int] | None = None
    channels: int | None = None
    max_bytes: int = 16 << 30  # All of EMNIST's largest set takes 2.4 GiB as float32.
    max_ratio: float = 200  # MNIST as CSV packs to an eighth; zeros pack to a thousandth.
    max_pixels: int = 150_000_000

    @property
    def without_labels(self) -> bool:
        return self.label is not None and self.label.lower() == "none"

    def check_bytes(self, count: int, what: str) -> None:
        if count > self.max_bytes:
            raise DataError(
                f"{what} {count:,} bytes, past the limit of {self.max_bytes:,}. "
                "If that is meant, raise `max_bytes=`.",
                option="max_bytes",
            )


def checked_options(**given: Any) -> Options:
    """None stands for an option's default."""
    values = {}
    for name, value in given.items():
        if value is not None:
            convert, expected = _FORMS[name]
            try:
                values[name] = convert(value)
            except (TypeError, ValueError, LookupError, OverflowError):
                message = f"`{name}=` must be {expected}, not {value!r}."
                raise DataError(message, option=name) from None
    return Options(**values)


def _only_if(holds: bool, value: Any) -> Any:
    """`value`, if the condition `holds`. `checked_options` words the error."""
    if not holds:
        raise ValueError
    return value


def _name(value: Any) -> str:
    return value.strip() if isinstance(value, str) else str(operator.index(value))


def _names(value: Any) -> tuple[str, ...]:
    items = str(value).split(",") if isinstance(value, str | int) else value
    names = tuple(map(_name, items))
    return _only_if(len(set(names)) == len(names), names)


def _sizes(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        value = [int(size) for size in re.split(r"[x, ]+", value.strip("() ").lower())]
    sizes = tuple(map(operator.index, value if hasattr(value, "__len__") else [value]))
    sizes = sizes * 2 if len(sizes) == 1 else sizes
    return _only_if(min(sizes) > 0, sizes)


def _shape(value: Any) -> tuple[int, ...]:
    return _only_if(len(sizes := _sizes(value)) <= 3, sizes)


def _size(value: Any) -> tuple[int, ...]:
    return _only_if(len(sizes := _sizes(value)) == 2, sizes)


def _encoding(value: Any) -> str:
    str.encode("", value)  # Refuses what is unknown, and codecs that are not for text.
    return value


def _positive(value: Any) -> float:
    return _only_if(0 < value < math.inf, float(value))


def _limit(value: Any) -> int:
    return _only_if(value >= 1, int(min(value, 2**62)))


_YES_OR_NO = (lambda value: _only_if(value in (True, False), bool(value)), "True or False")
# option: (its conversion, what the error says that it must be)
_FORMS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "label": (_name, 'a name, a column\'s number, "first", "last" or "none"'),
    "inputs": (_name, "a name"),
    "ignore": (_names, "names or numbers of columns, each once"),
    "header": _YES_OR_NO,
    "skip_lines": (lambda value: _only_if(value >= 0, operator.index(value)), "0 or more"),
    "encoding": (_encoding, 'the name of a text encoding, such as "cp1252"'),
    "classes": (_names, "names of classes, each once"),
    "subset": (_name, "a name"),
    "shape": (_shape, "(height, width), (height, width, channels) or (channels, height, width)"),
    "transpose": _YES_OR_NO,
    "scale": (_positive, "a number above 0"),
    "size": (_size, "one size or (height, width)"),
    "channels": (lambda value: _only_if(value in (1, 3), int(value)), "1 or 3"),
    "max_bytes": (_limit, "a number above 0"),
    "max_ratio": (_limit, "a number above 0"),
    "max_pixels": (_limit, "a number above 0"),
}
