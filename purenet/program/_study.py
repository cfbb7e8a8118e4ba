"""`study`: a training function, run for each of some settings with each of some seeds."""

import copy
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from purenet import kernels
from purenet.program import _earlier, _folder, _outcome
from purenet.program._console import Command
from purenet.program._outcome import Outcome
from purenet.program._settings import flattened, stored
from purenet.runs import Folder, RunError, read_run
from purenet.text import without_secrets
from purenet.train import Member, NonFiniteLossError, Sweep
from purenet.train.extend import listed, members_of

Train = Callable[..., Any]


def study(
    train: Train,
    settings: Iterable[Any],
    *,
    seeds: Iterable[int],
    run_dir: str | os.PathLike[str] | None = None,
) -> Sweep:
    """Calls `train(one, **run)` for each one of `settings` with each seed, as `experiment` would.

        print(pn.study(train, [Settings(width=32), Settings(width=64)], seeds=range(3)))

    A member whose loss blows up stops no other.

    Args:
        settings: instances of one dataclass. The fields that differ name the table's rows.
        run_dir: a folder for each member's run, and for a page that compares them. Runs that are
            there already go on, or are taken as they are if they have finished.
    """
    if dataclasses.is_dataclass(settings) or not isinstance(settings, Iterable):
        got = without_secrets(repr(settings))
        raise TypeError(f"settings must be a list, such as [Settings(width=32)], got {got}")
    settings = list(settings)
    if len(kinds := set(map(type, settings))) > 1 or not all(map(dataclasses.is_dataclass, kinds)):
        raise TypeError("settings must all be instances of one dataclass")
    points = listed(
        "settings", [{n: s.value for n, s in flattened(one).items()} for one in settings]
    )
    axes = [name for name in points[0] if len({repr(point.get(name)) for point in points}) > 1]
    points = [{name: point.get(name) for name in axes} for point in points]
    folder = None if run_dir is None else Path(run_dir).expanduser()
    members = members_of(points, [{"settings": one} for one in settings], seeds, folder)
    if folder is None:
        return train_all(train, members, {"resume": False, "notes": None})
    each = [stored(one) for one in settings]
    grid = {name: list({repr(one[name]): one[name] for one in each}.values()) for name in axes}
    flags = {"seeds": list(dict.fromkeys(member.seed for member in members)), "tensorboard": False}
    with _folder.claim(folder, resume=True, grid=True):
        earlier = _earlier.find_run(folder)
        if earlier and earlier.experiment != Command.running().name:
            raise RunError(f"{folder} holds runs of {earlier.experiment}; use another folder")
        members = in_their_folders(members, _folder.run_folders(folder))
        sweep = train_all(train, members, {"resume": True, "notes": notes_for(flags, grid)})
        _outcome.keep_all(sweep, Command.running().name, folder)
    return sweep


def notes_for(flags: Mapping[str, Any], grid: Mapping[str, list[Any]]) -> dict[str, Any]:
    """What each run's manifest keeps, so that `find_run` can make the call again."""
    return {
        "format_version": _earlier.FORMAT_VERSION,
        "experiment": Command.running().name,
        "flags": {**flags, "kernels": kernels.current_implementation()},
        "replay_of": None,
        **({"grid": dict(grid)} if grid else {}),
    }


def train_all(
    train: Train,
    members: list[Member],
    run: Mapping[str, Any],
    announce: Callable[[str], None] = lambda _: None,
) -> Sweep:
    """In turn, so that each gives the bits of a run by itself, and is kept once it is done."""
    done: dict[Member, Member] = {}
    # Those that have begun come first, so that what they refuse is refused before a new one trains.
    for member in sorted(members, key=lambda m: not (m.folder and m.folder.exists())):
        announce(f"\n{member.title} ({len(done) + 1} of {len(members)})")
        try:
            done[member] = train_one(train, member, run)[0]
        except NonFiniteLossError as error:
            done[member] = dataclasses.replace(member, error=str(error))
        except Exception as error:
            error.add_note(f"This was in the run of {member.title}.")
            raise
    return Sweep([done[member] for member in members])


def train_one(
    train: Train, member: Member, run: Mapping[str, Any]
) -> tuple[Member, dict[str, Any]]:
    """The member with its result, and what its result.json holds."""
    if notes := copy.deepcopy(run["notes"]):
        notes["flags"] |= stored(member.settings) | {"seed": member.seed}
    own = {"seed": member.seed, "run_dir": member.folder, "notes": notes}
    outcome = train(member.settings, **{**run, **own})
    outcome = outcome if isinstance(outcome, Outcome) else Outcome(outcome)
    folder = member.folder
    kept = read_run(folder) if folder and Folder(folder).manifest.exists() else None
    lacks_notes = folder and _earlier.NOTES - set(kept.notes if kept else ())
    if outcome.result.seed != member.seed or lacks_notes:
        raise TypeError("train must pass all of **run on to pn.fit or pn.train_loop")
    record = _outcome.keep(outcome, kept) if kept else {}
    scores = _outcome.named_test_scores(outcome)
    return dataclasses.replace(member, result=outcome.result, test_scores=scores), record


def in_their_folders(members: list[Member], folders: list[Path]) -> list[Member]:
    """Gives each member the one of `folders` that holds its run, which is found by its settings.

    A folder's name does not tell: it has only the settings that vary, and it spells no secret.
    """
    flags = {path: Folder(path).read_manifest()["notes"]["flags"] for path in folders}
    found: dict[Member, Path] = {}
    for member in members:
        own, usual = _deciding(member), Path(str(member.folder))
        candidates = itertools.chain([usual] if usual in flags else [], flags)
        if path := next((p for p in candidates if own.items() <= flags[p].items()), None):
            del flags[path]
            # The name that purenet 0.2 gave it may spell a secret, which a page would link to.
            spelled = (re.sub(r"[^\w.+-]+", "-", str(v)) for v in _secrets(member).values())
            is_renamed = any(secret in path.name for secret in spelled) and not usual.exists()
            found[member] = path.rename(usual) if is_renamed else path
    for member in (member for member in members if member not in found):
        secrets = _secrets(member).items()
        others = (path for path in flags if not secrets <= flags[path].items())
        taken = {*found.values(), *others}
        names = (Path(f"{member.folder}{'+' * count}") for count in itertools.count())
        found[member] = next(path for path in names if path not in taken)
    return [dataclasses.replace(member, folder=found[member]) for member in members]


def _deciding(member: Member) -> dict[str, Any]:
    """Its seed and its settings, without those that a resume may change for all members."""
    return {"seed": member.seed} | {
        name: setting.stored
        for name, setting in flattened(member.settings).items()
        if name in member.labels or not (setting.on_resume or name in _earlier.LENGTHS)
    }


def _secrets(member: Member) -> dict[str, Any]:
    """Its values on the grid's axes that hold a secret."""
    varying = {name: v for name, v in stored(member.settings).items() if name in member.labels}
    return {name: v for name, v in varying.items() if without_secrets(v, name) != v}
