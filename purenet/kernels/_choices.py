"""Which path each op takes, as values that can be printed, stored and pinned.

The kernels' files are JSON with `format` and `version`. Tables and verdicts are kept under
`kernels/` in the cache folder, and can be deleted at any time.

    choices and tables, version 1   `choices`, each with the fields of `Choice`
    verdicts, version 2             `op`, `failure`, and `unfinished` for a check that has not ended
"""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purenet.core import write_atomically

PATHS = ("pallas", "xla", "cpu", "blocks", "cudnn", "refused")
VERSIONS = {"choices": 1, "verdict": 2}  # What is written. Every earlier version is read too.


class NoKernelError(ValueError):
    """The implementation is "pallas", and no kernel fits an op. The message says why."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one op is computed.

    Attributes:
        op: the op with its geometry and its operands' types.
        target: "cpu", an architecture such as "sm_90", or the kind of another device.
        path: "pallas" (our kernel), "cpu" (ours for a CPU) or "xla" (the plain reference);
            for attention also "cudnn" or "blocks"; "refused" where the implementation is "pallas"
            and the call would raise.
        reason: why, in words.
        tile: the kernel's tile size, on the "pallas" path; the size of a block, on "blocks".
    """

    op: str
    target: str
    path: str
    reason: str
    tile: int | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Choices:
    """A sequence of `Choice`. Print it, `save` it, or hand it to `pin`."""

    entries: tuple[Choice, ...] = ()

    def __iter__(self) -> Iterator[Choice]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Choice:
        return self.entries[index]

    def __repr__(self) -> str:
        lines = [f"{c.path:7} {c.op}\n        on {c.target}: {c.reason}" for c in self]
        return "\n".join(lines) or "no ops of purenet.kernels"

    def find(self, op: str, target: str) -> Choice | None:
        return next((c for c in self if (c.op, c.target) == (op, target)), None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the choices as JSON, all or nothing."""
        write_json(path, "choices", {"choices": [dataclasses.asdict(c) for c in self]})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Choices":
        """Reads what `save` or `python -m purenet.kernels tune` wrote."""
        content = read_json(path, "choices")
        try:
            entries = tuple(Choice(**entry) for entry in content["choices"])
            hash(entries)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}); save the choices again") from None
        for choice in entries:
            if choice.path not in PATHS:
                raise ValueError(f"{path}: {choice.path!r} is no path; use one of {PATHS}")
        return cls(entries)


def write_json(path: str | os.PathLike[str], kind: str, content: dict[str, Any]) -> None:
    header = {"format": f"purenet kernel {kind}", "version": VERSIONS[kind]}
    text = json.dumps(header | content, indent=1)
    write_atomically(path, f"{text}\n".encode())


def read_json(path: str | os.PathLike[str], kind: str) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); write it again") from None
    if not isinstance(content, dict) or content.get("format") != f"purenet kernel {kind}":
        raise ValueError(f"{path} does not hold purenet's kernel {kind}; check the path")
    if content.get("version") not in range(1, VERSIONS[kind] + 1):
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, and this purenet reads "
            f"up to version {VERSIONS[kind]}; upgrade purenet"
        )
    return content
