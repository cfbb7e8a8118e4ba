"""Checkpoints, and the journal that holds their history.

The journal only grows, and a checkpoint names the start of it that is its own. So a record costs
the same however many came before it.
"""

import codecs
import dataclasses
import hashlib
import itertools
import json
import warnings
from pathlib import Path
from typing import Any, Self

import numpy as np

from purenet.core import DamagedFileError, TreeFile, write_atomically
from purenet.runs._folder import (
    FORMAT_VERSION,
    Folder,
    RunError,
    append,
    as_record,
    json_line,
    upgraded,
)
from purenet.runs._shards import has_its_shards
from purenet.text import printable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """A record of the history, and what is kept beside it."""

    record: dict[str, Any]
    seconds: float
    losses: dict[str, Any]
    """For each name, its value at each step since the last record."""
    weights_sha256: str | None = None
    """With frozen weights: that of the others, a hyphen, and theirs."""

    def line(self) -> bytes:
        losses = {name: np.asarray(values).tolist() for name, values in self.losses.items()}
        fields = {**vars(self), "losses": losses, "format_version": FORMAT_VERSION}
        return (json_line(fields) + "\n").encode()

    @classmethod
    def of(cls, line: bytes) -> Self:
        fields = json.loads(line)
        del fields["format_version"]
        return cls(**fields | {"record": as_record(fields["record"])})


def joined_losses(entries: list[Entry]) -> dict[str, np.ndarray]:
    names = entries[0].losses if entries else ()
    return {name: np.concatenate([entry.losses[name] for entry in entries]) for name in names}


class Journal:
    def __init__(self, path: Path, content: bytes) -> None:
        write_atomically(path, content)
        self._path, self._size, self._digest = path, len(content), hashlib.sha256(content)

    def add(self, entry: Entry) -> None:
        append(self._path, line := entry.line())
        self._size += len(line)
        self._digest.update(line)

    def mark(self) -> dict[str, Any]:
        """By which a checkpoint finds and checks its lines."""
        return {"bytes": self._size, "sha256": self._digest.hexdigest()}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    file: TreeFile
    """Its notes have the manifest, without the epochs and the result, and the loop's `ledger`."""
    journal: bytes

    @property
    def entries(self) -> list[Entry]:
        return [Entry.of(line) for line in self.journal.splitlines()]

    @property
    def holds_frozen(self) -> bool:
        """Before version 3, each has the frozen weights, and an optimizer's state for them."""
        return self.file.notes["format_version"] < 3

    @classmethod
    def newest(cls, folder: Folder, *, with_history: bool = True) -> Self | None:
        """The newest one that is whole and, `with_history`, whose lines the journal has."""
        passed_over, lacks_lines, found = [], False, None
        for _, path in folder.checkpoints():
            try:
                file = TreeFile.decode(path.read_bytes(), str(path))
            except DamagedFileError:
                file = None
            except ValueError as error:
                raise RunError(str(error)) from None
            if file is None or file.notes is None or not has_its_shards(file):
                passed_over.append(f"the checkpoint {path} is damaged, and is passed over")
                continue
            upgraded(path, file.notes)
            found = cls.of(file, _as_written(folder.journal)) if with_history else cls(file, b"")
            if found:
                break
            lacks_lines = True
        if lacks_lines and not found:
            raise RunError(
                f"{folder.journal} is missing or damaged, and the run needs its history; copy it "
                "again, or take the weights out with pn.read_run"
            )
        if lacks_lines:
            passed_over.append(f"{folder.journal} has lost its end, so the run goes back a record")
        for message in passed_over:
            warnings.warn(printable(message), stacklevel=2)
        return found

    @classmethod
    def of(cls, file: TreeFile, journal: bytes) -> Self | None:
        """None if `journal` does not begin with the file's lines."""
        notes = upgraded(file.source, file.notes)
        if notes["format_version"] == 1:
            return cls(*_with_history_apart(file))
        own = journal[: notes["journal"]["bytes"]]
        return (
            cls(file, own)
            if hashlib.sha256(own).hexdigest() == notes["journal"]["sha256"]
            else None
        )


def _as_written(journal: Path) -> bytes:
    """Without what Git or an editor does to a text file: other ends of lines, and a first mark."""
    content = journal.read_bytes() if journal.exists() else b""
    return b"".join(line + b"\n" for line in content.removeprefix(codecs.BOM_UTF8).splitlines())


def _with_history_apart(file: TreeFile) -> tuple[TreeFile, bytes]:
    """A checkpoint of version 1 holds all of it."""
    leaves, ledger = dict(file.leaves), dict(file.notes["ledger"])
    history, seconds, digests = (ledger.pop(n) for n in ("history", "epoch_seconds", "digests"))
    losses, ends = leaves.pop("step_losses"), [0, *(record["step"] for record in history)]
    entries = (
        Entry(record=record, seconds=time, losses={"loss": losses[a:b]}, weights_sha256=digest)
        for record, time, digest, (a, b) in zip(
            history, seconds, digests, itertools.pairwise(ends), strict=True
        )
    )
    structure = {"dict": [pair for pair in file.structure["dict"] if pair[0] != "step_losses"]}
    notes = file.notes | {"ledger": ledger}
    return TreeFile(file.source, leaves, structure, notes), b"".join(map(Entry.line, entries))
