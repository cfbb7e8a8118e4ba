"""The members of a sweep, a study or an experiment: their labels, folders and order of training."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from purenet.core import check_seed, write_atomically
from purenet.report import Member, Sweep, plain_settings
from purenet.runs import json_text
from purenet.text import as_text, printable, without_absolute_paths
from purenet.train._progress import HEADING
from purenet.train._result import NonFiniteLossError

MEMBER_FILE = "member.json"
_LONGEST_NAME = 255


def points_of(axes: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Returns every combination of the axes' values, with the last axis changing fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def listed(what: str, values: Iterable[Any]) -> list[Any]:
    """Returns the values of one axis, and refuses an empty axis or a repeated value."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list or a range, got {values!r}")
    found = [v.item() if getattr(v, "shape", None) == () else v for v in values]
    if not found:
        raise ValueError(f"{what} is empty; list at least one value")
    if len(set(map(repr, found))) < len(found):
        shown = as_text(found, what)
        raise ValueError(f"{what} has a value twice, which would count one run as two: {shown}")
    return found


def members_of(
    points: Sequence[Mapping[str, Any]],
    own: Sequence[Mapping[str, Any]],
    seeds: Iterable[int],
    run_dir: str | os.PathLike[str] | None,
) -> list[Member]:
    """Makes a member for each point with each seed. `own` has more fields for each point."""
    seeds = [check_seed(seed) for seed in listed("seeds", seeds)]
    labels = labels_of(points)
    shown = [{name: printable(label) for name, label in each.items()} for each in labels]
    members = [
        Member(seed=seed, hyperparams=dict(point), labels=shown[n], **own[n])
        for n, point in enumerate(points)
        for seed in seeds
    ]
    if run_dir is None:
        return members
    # A folder is named by value and not by place, so that a grid can resume with more values.
    names = [_folder_name(*each.items(), ("seed", seed)) for each in labels for seed in seeds]
    if len(set(map(str.lower, names))) < len(names):
        raise ValueError(
            "two members would get one folder; give hyperparams distinct names or numbers"
        )
    folders = [Path(run_dir, name).expanduser() for name in names]
    # purenet 0.1 and 0.2 spelled a secret in a folder's name, and left out a setting named seed.
    spelled = labels_of(points, lambda value, _: str(value))
    former = [_folder_name(*{**each, "seed": seed}.items()) for each in spelled for seed in seeds]
    for name, folder in zip(former, folders, strict=True):
        if name not in names and not folder.exists():
            with contextlib.suppress(FileNotFoundError):
                folder.with_name(name).rename(folder)
    return [dataclasses.replace(m, folder=f) for m, f in zip(members, folders, strict=True)]


def labels_of(
    points: Sequence[Mapping[str, Any]], text: Callable[[Any, str], str] = as_text
) -> list[dict[str, str]]:
    """Returns the values' names if those tell them apart in any process, else `#0`, `#1`, ..."""
    axes = {}
    for axis in points[0]:
        values = [point[axis] for point in points]
        distinct = list(dict.fromkeys(map(repr, values)))
        names = [
            getattr(v, "__name__", None) or without_absolute_paths(text(v, axis)) for v in values
        ]
        if len(set(names)) != len(distinct) or any(" at 0x" in name for name in names):
            names = [f"#{distinct.index(repr(value))}" for value in values]
        axes[axis] = names
    return [{name: axes[name][n] for name in point} for n, point in enumerate(points)]


def _folder_name(*settings: tuple[str, object]) -> str:
    text = "_".join(f"{name} {label}" for name, label in settings)
    name = re.sub(r"[^\w.+-]+", "-", text.replace(", ", "_"))
    if len(encoded := name.encode()) <= _LONGEST_NAME:
        return name
    return f"{name[:40]}-{hashlib.sha256(encoded).hexdigest()[:12]}-{name[-20:]}"


def run_grid(
    members: list[Member],
    train: Callable[[Member], Member],
    say: Callable[[str], None] | None = None,
) -> Sweep:
    """Trains the members in turn, so each has the bits of a run by itself.

    `train` returns its member with the result. A member whose loss blows up stops no other.
    A member is named by `say`, or else above its progress, if it shows any.
    """
    done: dict[Member, Member] = {}
    # Runs that have begun come first, so that a refused resume costs no new run's training.
    ordered = sorted(members, key=lambda member: not (member.folder and member.folder.exists()))
    for number, member in enumerate(ordered, 1):
        if say:
            say(f"\n{member.title} ({number} of {len(members)})")
        before = HEADING.set(None if say else f"member {number}/{len(members)}: {member.title}")
        try:
            done[member] = train(member)
        except NonFiniteLossError as error:
            done[member] = dataclasses.replace(member, error=str(error))
        except Exception as error:
            error.add_note(f"This was in the run of {member.title}.")
            raise
        finally:
            HEADING.reset(before)
    return Sweep([done[member] for member in members])


def write_member_files(sweep: Sweep) -> None:
    """Keeps in each folder what `read_study` cannot learn from the run that `fit` has left."""
    for place, member in enumerate(sweep.members):
        if member.folder and member.folder.is_dir():
            record = {name: getattr(member, name) for name in ("seed", "labels", "error")}
            record |= {"format_version": 1, "place": place, "settings": plain_settings(member)}
            for name in ("compile_seconds", "epoch_seconds"):
                record[name] = getattr(member.result, name, None)
            write_atomically(member.folder / MEMBER_FILE, json_text(record).encode())
