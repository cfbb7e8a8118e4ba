"""What makes two runs the same run, and how two manifests differ.

A manifest identifies a run by its settings, a digest of its data, and a digest of each traced
program. It also records the environment, which may change from one resume to the next.
"""

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
import optax

from purenet import __version__
from purenet.core import (
    Examples,
    core_count,
    example_bytes,
    in_background,
    leaf_name,
    on_host,
    raw_bytes,
    slices,
)
from purenet.runs._fingerprint import Digest
from purenet.runs._folder import RunError
from purenet.text import printable

_PIECE_BYTES, _WHOLE_BYTES = 2**23, 2**29
_DIGEST = re.compile(r"[0-9a-f-]{64,}")
_IDLE_FLAGS = re.compile(r"--xla_(dump_|force_host_platform_device_count)\S*")  # No bit changes.


def environment(mesh: jax.sharding.Mesh | None, *, splits: bool = False) -> dict[str, Any]:
    """The software and hardware on which a run's bits depend."""
    device = jax.local_devices()[0] if mesh is None else mesh.local_devices[0]
    devices = [device] if mesh is None else list(mesh.devices.flat)
    return {
        "purenet": __version__,
        **tracers(),
        "jaxlib": jaxlib.version.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _cpu_info("model name") or platform.processor(),
        "cores": core_count(),
        "device": device.device_kind,
        "runtime": " ".join(device.client.platform_version.split()),
        "devices": len(devices),
        "processes": len({device.process_index for device in devices}),
        "shard_params": splits or None,  # As in the runs from before there was such a thing.
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        **_git(),
    }


def tracers() -> dict[str, Any]:
    """The part of the environment that decides how code is traced."""
    return {
        "purenet_source": _source_digest(),
        "jax": jax.__version__,
        "optax": optax.__version__,
        "x64": bool(jax.config.values["jax_enable_x64"]),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"],
    }


@functools.cache
def _source_digest() -> str:
    """Tells apart two commits of one version."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _cpu_info(field: str) -> str:
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return ""


def unportable_processor() -> list[str]:
    """Names this processor, unless it is known to be of the kind on which all bits agree."""
    if jax.default_backend() != "cpu" or {"avx2", "fma"} <= set(_cpu_info("flags").split()):
        return []
    return ["a processor that is not known to have AVX2 and FMA"]


def changes_of_bits(
    was: Mapping[str, Any], now: Mapping[str, Any], manifests: Sequence[Mapping[str, Any]]
) -> list[str]:
    """A clause for each difference of two environments that can change these runs' bits."""
    causes = sorted({name for each in manifests for name in each.get("unportable", ())})
    harmless: list[str] = []
    if not causes and all("unportable" in each for each in manifests):
        harmless += ["cores", "processor"]
    is_whole = not (was.get("shard_params") or now.get("shard_params"))
    on_cpus = was.get("device") == now.get("device") == "cpu"
    if is_whole and on_cpus and all(each["settings"].get("replicas") for each in manifests):
        harmless += ["devices", "processes"]

    def relevant(entries: Mapping[str, Any]) -> dict[str, Any]:
        flags = _IDLE_FLAGS.sub("", entries.get("xla_flags") or "").split()
        kept = {name: value for name, value in entries.items() if name not in harmless}
        return kept | {"xla_flags": " ".join(flags)}

    clauses = list(differences(relevant(was), relevant(now)))
    if causes and any(was.get(name) != now.get(name) for name in ("cores", "processor")):
        names = printable(", ".join(causes))
        clauses.append(f"the cores and the processor can change the bits because of {names}")
    return clauses


def _git() -> dict[str, Any]:
    """The commit of the repository that holds the main program, or else the working folder."""
    program = getattr(sys.modules.get("__main__"), "__file__", None)
    for folder in [*([Path(program).parent] if program else []), Path()]:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            options = ["--porcelain=v2", "--branch", "--untracked-files=no"]
            command = ["git", "--no-optional-locks", "status", *options]
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
            if commit := re.search(rb"^# branch\.oid (\w+)", done.stdout, re.M):
                changed = re.search(rb"^[^#\n]", done.stdout, re.M) is not None
                return {"git_commit": commit[1].decode(), "git_has_changes": changed}
    return {"git_commit": None, "git_has_changes": None}


def another_run(folder: Path, cause: str, evidence: str = "") -> RunError:
    advice = "Go back to what it had, or start a new run in another folder"
    sentences = f"cannot resume the run in {folder}, as {cause}", advice, evidence
    return RunError(". ".join(filter(None, sentences)))


def compare_programs(old: Mapping[str, Any], new: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """A clause for each program of two manifests that changed, and the names of those in doubt.

    A program is in doubt if its digest differs, and an upgrade between the two may be the cause.
    """
    first, second = last_environment(old), last_environment(new)
    has_new_libraries = any(first[name] != second[name] for name in ("jax", "optax"))
    is_upgraded = has_new_libraries or first["purenet_source"] != second["purenet_source"]
    was, now = ({n: Digest.parse(d) for n, d in each["programs"].items()} for each in (old, new))
    other = [name for name in was if name in now and was[name].program != now[name].program]

    def may_be_the_same(name: str) -> bool:
        if name.startswith("score of "):  # It is Python, but gets what the metric's program gives.
            return is_upgraded and f"metric {name.removeprefix('score of ')}" in other
        if not was[name].operands or was[name].operands != now[name].operands:
            return is_upgraded
        # An optimizer's trace does not depend on purenet's source.
        is_excused = has_new_libraries if name.startswith("optimizer") else is_upgraded
        return is_excused and was[name].constants == now[name].constants

    changed = [name for name in other if not may_be_the_same(name)]
    # A wider layer gives the optimizer other operands, and so another program.
    causes = [name for name in changed if was[name].operands == now[name].operands] or changed
    named = [name for name in {**was, **now} if name in causes or (name in was) != (name in now)]
    before, after = ({name: each["programs"].get(name) for name in named} for each in (old, new))
    return list(differences(before, after)), [name for name in other if name not in changed]


def last_environment(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The one in which the run last trained. Each resume lists only what changed."""
    found = dict(manifest["environment"])
    for resume in manifest.get("resumes", ()):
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


def data_digest(examples: Examples, *, pairs: bool) -> Future[dict[str, Any]]:
    """Describes and hashes the values that the device gets, in a thread if they lie in memory."""
    shapes = examples.shapes(examples.count)
    named = {"inputs": shapes[0], "targets": shapes[1]} if pairs else {"batch": shapes}
    types = {
        leaf_name(path): f"{leaf.dtype}{list(leaf.shape[1:])}"
        for path, leaf in jax.tree.leaves_with_path(named)
    }
    leaves = jax.tree.leaves_with_path(shapes)
    digests = [hashlib.sha256(f"{leaf_name(p)} {s.dtype} {s.shape}".encode()) for p, s in leaves]

    def describe(pieces: Iterable[Any]) -> dict[str, Any]:
        for piece in pieces:
            for digest, leaf in zip(digests, jax.tree.leaves(piece), strict=True):
                digest.update(raw_bytes(on_host(leaf)))
        whole = hashlib.sha256(b"".join(digest.digest() for digest in digests))
        return {"examples": examples.count, **types, "sha256": whole.hexdigest()}

    size = max(1, example_bytes(examples))
    if examples.in_memory and size * examples.count <= _WHOLE_BYTES:
        return in_background(functools.partial(describe, [examples.read(slice(None))]))
    pieces = map(examples.read, slices(examples.count, max(1, _PIECE_BYTES // size)))
    return in_background(functools.partial(describe, pieces), now=True)
