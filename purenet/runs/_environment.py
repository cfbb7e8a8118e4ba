"""The software and hardware around a run, on which its bits depend."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import subprocess
import sys
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
import optax

from purenet import __version__
from purenet.core import core_count


def environment(mesh: jax.sharding.Mesh | None, *, splits: bool = False) -> dict[str, Any]:
    device = jax.local_devices()[0] if mesh is None else mesh.local_devices[0]
    devices = [device] if mesh is None else list(mesh.devices.flat)
    return {
        "purenet": __version__,
        **tracers(),
        "jaxlib": jaxlib.version.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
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
    files = sorted(Path(str(resources.files("purenet"))).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.processor()


def _git() -> dict[str, Any]:
    """Of the repository that holds the main program, or else the working folder."""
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
