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

from purenet.program._command import UsageError

FREE = {"on_resume": "free"}
"""The `metadata` of a setting that a resumed run may change, since no result depends on it."""
CHECKED = {"on_resume": "checked"}
"""The `metadata` of a setting that says where the data is, or how to read it. A resumed run may
change it as long as the data's digest stays the same."""


class Setting:
    """One field's value, with the form in which a manifest stores it."""

    def __init__(self, value: Any, field: dataclasses.Field[Any], hint: Any) -> None:
        self.value, self.field, self.hint = value, field, hint
        self.stored = field.metadata.get("stored", _to_stored)(value)
        self.on_resume: str | None = field.metadata.get("on_resume")


def flattened(settings: Any, prefix: str = "") -> dict[str, Setting]:
    """Returns the settings by name. A nested dataclass gives names such as `optimizer.rate`."""
    found, hints = dict[str, Setting](), typing.get_type_hints(type(settings))
    for field in (field for field in dataclasses.fields(settings) if field.init):
        name, value, hint = prefix + field.name, getattr(settings, field.name), hints[field.name]
        if _is_group(value):
            if hint is not type(value):  # Another run might have another class here.
                found[name] = Setting(type(value), field, hint)
            found |= flattened(value, f"{name}.")
        else:
            found[name] = Setting(value, field, hint)
    return found


def stored(settings: Any) -> dict[str, Any]:
    return {name: setting.stored for name, setting in flattened(settings).items()}


def replaced(settings: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """Does what `dataclasses.replace` does, with values by their dotted names."""
    changes = {}
    for field in (field for field in dataclasses.fields(settings) if field.init):
        name, value = prefix + field.name, getattr(settings, field.name)
        if _is_group(value):
            changes[field.name] = replaced(value, values, f"{name}.")
        elif name in values:
            changes[field.name] = values[name]
    try:
        return dataclasses.replace(settings, **changes)
    except ValueError as error:  # The dataclass's own checks raise it.
        raise UsageError(str(error)) from None


def with_stored(settings: Any, values: Mapping[str, Any]) -> Any:
    """Returns the settings with these stored values, as far as those can be restored."""
    changes = {
        name: from_stored(values[name], setting.hint)
        for name, setting in flattened(settings).items()
        if values.get(name, setting.stored) != setting.stored and _is_plain(setting.value)
    }
    return replaced(settings, changes)


def from_stored(value: Any, hint: Any) -> Any:
    """Turns a stored value back into one of the annotated type."""
    types = list(types_in(hint))

    def subclass(*bases: type) -> Any:
        return next((t for t in types if isinstance(t, type) and issubclass(t, bases)), None)

    if isinstance(value, list):
        return (subclass(list, set, frozenset) or tuple)(from_stored(v, hint) for v in value)
    if isinstance(value, dict):
        return {name: from_stored(inner, hint) for name, inner in value.items()}
    if isinstance(value, str) and str not in types and value not in types:
        if float in types and value in ("Infinity", "-Infinity", "NaN"):
            return float(value)
        if path := subclass(PurePath):
            return path(value)
        if choice := subclass(enum.Enum):
            return choice[value]
    return value


def types_in(hint: Any) -> Iterator[Any]:
    """Yields all the types in an annotation, and the values of a `Literal`."""
    if inner := getattr(hint, "__value__", None) or getattr(hint, "__supertype__", None):
        yield from types_in(inner)  # An alias, or a `NewType`.
        return
    yield type(hint) if isinstance(hint, enum.Enum) else typing.get_origin(hint) or hint
    for inner in typing.get_args(hint):
        yield from types_in(inner)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_group(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not callable(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(name, str) and _is_plain(inner) for name, inner in value.items())
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | PurePath | enum.Enum)


def _to_stored(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, PurePath):  # So that the run resumes from any working folder.
        return os.path.abspath(os.path.expanduser(value))
    if isinstance(value, tuple | list | set | frozenset):
        return list(map(_to_stored, value if isinstance(value, tuple | list) else sorted(value)))
    if isinstance(value, float) and not math.isfinite(value):  # As the manifest has it.
        return json.dumps(value)
    if isinstance(value, np.generic):
        return value.item()
    if _is_plain(value):
        return {k: _to_stored(v) for k, v in value.items()} if isinstance(value, dict) else value
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))
