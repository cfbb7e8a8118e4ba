"""A dataclass of settings as flat values that JSON holds, and back."""

import dataclasses
import enum
import json
import math
import os
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

RUN_FLAGS = ("seed", "seeds", "kernels", "tensorboard")
"""Those that a run stores beside its settings."""
FREE = {"on_resume": "free"}
"""The `metadata` of a setting that a resumed run may change, since no result depends on it."""
CHECKED = {"on_resume": "checked"}
"""That of one which says where the data is, or how to read it. The data's digest then decides."""


@dataclasses.dataclass(frozen=True)
class Setting:
    value: Any
    field: dataclasses.Field[Any]
    kinds: list[Any]
    """All the types in its annotation, and the values of a `Literal`."""

    @property
    def stored(self) -> Any:
        return self.field.metadata.get("stored", _plain)(self.value)

    @property
    def on_resume(self) -> str | None:
        return self.field.metadata.get("on_resume")

    def revived(self, stored: Any) -> Any:
        if stored == self.stored or not _is_plain(self.value):
            return self.value
        return self._revived(stored)

    def _revived(self, stored: Any) -> Any:
        if isinstance(stored, list):
            return (self._kind(list, set, frozenset) or tuple)(map(self._revived, stored))
        if isinstance(stored, dict):
            return {name: self._revived(inner) for name, inner in stored.items()}
        if isinstance(stored, str) and str not in self.kinds and stored not in self.kinds:
            if float in self.kinds and stored in ("Infinity", "-Infinity", "NaN"):
                return float(stored)
            if path := self._kind(PurePath):
                return path(stored)
            if choice := self._kind(enum.Enum):
                return choice[stored]
        return stored

    def _kind(self, *bases: type) -> Any:
        return next((k for k in self.kinds if isinstance(k, type) and issubclass(k, bases)), None)


def flattened(settings: Any, prefix: str = "") -> dict[str, Setting]:
    """A dataclass inside it gives names such as `optimizer.rate`."""
    found, hints = dict[str, Setting](), typing.get_type_hints(type(settings))
    for field in (field for field in dataclasses.fields(settings) if field.init):
        value = getattr(settings, field.name)
        if _is_group(value):
            if hints[field.name] is not type(value):  # It might be one of another kind.
                found[prefix + field.name] = Setting(type(value), field, [])
            found |= flattened(value, f"{prefix}{field.name}.")
        else:
            found[prefix + field.name] = Setting(value, field, list(_kinds(hints[field.name])))
    return found


def stored(settings: Any) -> dict[str, Any]:
    return {name: setting.stored for name, setting in flattened(settings).items()}


def with_stored(settings: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    own, changes = flattened(settings), {}
    for field in dataclasses.fields(settings):
        if _is_group(value := getattr(settings, name := field.name)):
            changes[name] = with_stored(value, values, f"{prefix}{name}.")
        elif name in own and prefix + name in values:
            changes[name] = own[name].revived(values[prefix + name])
    return dataclasses.replace(settings, **changes)


def kinds_of(settings: type, name: str) -> list[Any]:
    """The `Setting.kinds` of one of a dataclass's settings; none if it has no such setting."""
    first, _, rest = name.partition(".")
    hints = typing.get_type_hints(settings)
    kinds = list(_kinds(hints[first])) if first in hints else []
    if not rest:
        return kinds
    return [k for kind in kinds if isinstance(kind, type) for k in kinds_of(kind, rest)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_group(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not callable(value)


def _kinds(hint: Any) -> Iterator[Any]:
    if inner := getattr(hint, "__value__", None) or getattr(hint, "__supertype__", None):
        yield from _kinds(inner)  # An alias, or a `NewType`.
        return
    yield type(hint) if isinstance(hint, enum.Enum) else typing.get_origin(hint) or hint
    for inner in typing.get_args(hint):
        yield from _kinds(inner)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(name, str) and _is_plain(inner) for name, inner in value.items())
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | PurePath | enum.Enum)


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, PurePath):  # So that the run resumes from any working folder.
        return os.path.abspath(os.path.expanduser(value))
    if isinstance(value, tuple | list | set | frozenset):
        return list(map(_plain, value if isinstance(value, tuple | list) else sorted(value)))
    if isinstance(value, float) and not math.isfinite(value):  # As the manifest has it.
        return json.dumps(value)
    if isinstance(value, np.generic):
        return value.item()
    if _is_plain(value):
        return {k: _plain(v) for k, v in value.items()} if isinstance(value, dict) else value
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))
