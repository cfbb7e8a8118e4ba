"""What makes two runs the same run: settings, data and programs, each part apart."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purenet.core import (
    Examples,
    example_bytes,
    in_background,
    leaf_name,
    on_host,
    raw_bytes,
    slices,
)
from purenet.runs._folder import RunError
from purenet.text import printable

_PIECE_BYTES, _WHOLE_BYTES = 2**23, 2**29
_DIGEST = re.compile(r"[0-9a-f-]{64,}")
_LIMITS = {"epochs": None, "steps": None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Identity:
    """What a resume compares. docs/formats.md describes the parts that a manifest holds."""

    settings: dict[str, Any]
    data: dict[str, Any]
    programs: dict[str, str]
    inference: dict[str, Any] | None
    environment: dict[str, Any]
    as_released: Mapping[str, Callable[[], Any]]
    """By name, what traces a program in the form of which purenet 0.1 and 0.2 stored a digest."""
    has_narrow_floats: bool
    """Whether a program computes with floats of 16 bits or fewer."""


def check_same_run(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Refuses a resume that would be another run. Only its length is free.

    Returns the names of the programs that an upgrade has left in doubt.
    """
    clauses = [
        *differences(old["settings"] | _LIMITS, new["settings"] | _LIMITS),
        *differences(old["data"], new["data"]),
    ]
    # Other shapes give other programs, which would only hide the cause.
    clauses, doubtful = (clauses, []) if clauses else compare_programs(old, new)
    if clauses:
        raise another_run(folder, "; ".join(clauses))
    return doubtful


def another_run(folder: Path, cause: str, evidence: str = "") -> RunError:
    return RunError(
        f"cannot resume the run in {folder}, as {cause}. "
        f"Go back to what it had, or start a new run in another folder{evidence and '. '}{evidence}"
    )


def compare_programs(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Of two manifests: a clause for each program that changed, and the names of those in doubt."""
    first, second = last_environment(old), last_environment(new)
    has_new_libraries = any(first[name] != second[name] for name in ("jax", "optax"))
    is_upgraded = has_new_libraries or first["purenet_source"] != second["purenet_source"]
    was, now = ({n: d.split("-") for n, d in head["programs"].items()} for head in (old, new))
    other = [name for name in was if name in now and was[name][0] != now[name][0]]

    def may_be_the_same(name: str) -> bool:
        if name.startswith("score of "):  # It is Python, but gets what the metric's program gives.
            return is_upgraded and f"metric {name.removeprefix('score of ')}" in other
        if not was[name][2:] or was[name][2:] != now[name][2:]:
            return is_upgraded
        # An optimizer's trace does not depend on purenet's source.
        is_excused = has_new_libraries if name.startswith("optimizer") else is_upgraded
        return is_excused and was[name][1] == now[name][1]

    changed = [name for name in other if not may_be_the_same(name)]
    # A wider layer gives the optimizer other operands, and so another program.
    causes = [name for name in changed if was[name][2:] == now[name][2:]] or changed
    named = [name for name in {**was, **now} if name in causes or (name in was) != (name in now)]
    before, after = ({name: head["programs"].get(name) for name in named} for head in (old, new))
    return list(differences(before, after)), [name for name in other if name not in changed]


def last_environment(head: Mapping[str, Any]) -> dict[str, Any]:
    """Each resume lists only what changed."""
    found = dict(head["environment"])
    for resume in head["resumes"]:
        found |= resume["environment"]
    return found


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """A clause for each entry that differs. Digests mean nothing to a reader, and are left out."""
    for name in {**old, **new}:
        was, now = old.get(name), new.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from differences(was, now, f"{prefix}{name}'s ")
        elif was != now:
            opaque = any(isinstance(v, dict) or _DIGEST.fullmatch(str(v)) for v in (was, now))
            change = "is new" if was is None else "is gone" if now is None else "changed"
            what = printable(f"{prefix}{name}").replace("sha256", "content")
            yield f"the {what} {change}" if opaque else f"{what} was {was!r} and is {now!r}"


def as_json(value: Any) -> Any:
    """The value as it will be read back."""

    def plain(other: Any) -> Any:
        if isinstance(other, np.generic | np.ndarray | jax.Array):
            return other.tolist()
        if isinstance(other, Mapping):
            return dict(other)
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        raise TypeError(f"notes must be numbers, text, lists and dicts, but they hold {other!r}")

    return json.loads(json.dumps(value, default=plain))


def data_digest(examples: Examples, named: Mapping[str, Any]) -> Future[dict[str, Any]]:
    """Of the values that the device gets. `named` has a batch's shapes under their names.

    Data that lies in memory is hashed while the caller goes on.
    """
    shapes = jax.tree.leaves_with_path(examples.shapes(examples.count))
    digests = [hashlib.sha256(f"{leaf_name(p)} {s.dtype} {s.shape}".encode()) for p, s in shapes]

    def digest(pieces: Iterable[Any]) -> dict[str, Any]:
        for piece in pieces:
            for own, leaf in zip(digests, jax.tree.leaves(piece), strict=True):
                own.update(raw_bytes(on_host(leaf)))
        leaves = jax.tree.leaves_with_path(named)
        return {
            "examples": examples.count,
            **{leaf_name(path): f"{leaf.dtype}{list(leaf.shape[1:])}" for path, leaf in leaves},
            "sha256": hashlib.sha256(b"".join(own.digest() for own in digests)).hexdigest(),
        }

    size = max(1, example_bytes(examples))
    if examples.in_memory and size * examples.count <= _WHOLE_BYTES:
        return in_background(functools.partial(digest, [examples.read(slice(None))]))
    pieces = map(examples.read, slices(examples.count, max(1, _PIECE_BYTES // size)))
    return in_background(functools.partial(digest, pieces), now=True)
