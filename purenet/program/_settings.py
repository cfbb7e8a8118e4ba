"""A dataclass of settings as flat values that JSON holds, and back."""

import collections.abc
import dataclasses
import enum
import os
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

FREE = {"on_resume": "free"}
"""The `metadata` of a setting that a resumed run may change, since no result depends on it."""
CHECKED = {"on_resume": "checked"}
"""That of one which says where the data is, or how to read it. The data's digest then decides."""


@dataclasses.dataclass(frozen=True)
class Setting:
    value: Any
    field: dataclasses.Field[Any]
    kinds: list[Any]
    """All the types in its annotation."""

    @property
    def stored(self) -> Any:
        return self.field.metadata.get("stored", _plain)(self.value)

    @property
    def on_resume(self) -> str | None:
        return self.field.metadata.get("on_resume", "checked" if self._kind(PurePath) else None)

    def revived(self, stored: Any) -> Any:
        if stored == self.stored or not _is_plain(self.value):
            return self.value
        return self._revived(stored)

    def _revived(self, stored: Any) -> Any:
        if isinstance(stored, list):
            return (self._kind(list, set, frozenset) or tuple)(map(self._revived, stored))
        if isinstance(stored, str) and str not in self.kinds:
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


def takes_several(settings: type, name: str) -> bool:
    """Whether several words make one value of this setting, and not a grid."""
    first, _, rest = name.partition(".")
    kinds = [k for k in _kinds(typing.get_type_hints(settings).get(first)) if isinstance(k, type)]
    if rest:
        return any(takes_several(kind, rest) for kind in kinds if dataclasses.is_dataclass(kind))
    return any(issubclass(k, collections.abc.Collection) and not issubclass(k, str) for k in kinds)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_group(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not callable(value)


def _kinds(hint: Any) -> Iterator[Any]:
    yield typing.get_origin(hint) or hint
    for inner in typing.get_args(hint):
        yield from _kinds(inner)


def _is_plain(value: Any) -> bool:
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
    if isinstance(value, np.generic):
        return value.item()
    if _is_plain(value):
        return value
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))
