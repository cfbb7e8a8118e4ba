"""What the figures were measured on, and how much memory a worker has needed."""

import importlib.metadata
import os
import platform
import re
import resource
import sys
from pathlib import Path
from typing import Any


def has_gpu() -> bool:
    import jax

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Here and in the workers, who share it.
    return jax.default_backend() == "gpu"


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_host() -> dict[str, str]:
    return {
        "processor": _proc_field("cpuinfo", "model name") or platform.machine(),
        "cores": f"{core_count()} cores",
        "system": f"{platform.system()} {platform.machine()}",
        "python": f"Python {platform.python_version()}",
    }


def peak_resident_bytes() -> int:
    # Linux's ru_maxrss starts from the parent's peak, so it is only the fallback.
    if peak := _proc_field("self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def cpu_facts() -> dict[str, Any]:
    return {"device": "cpu", "peak_bytes": peak_resident_bytes()}


def jax_facts(*packages: str) -> dict[str, Any]:
    import jax  # PyTorch's workers use this file too, and must not pay for JAX.

    device = jax.devices()[0]
    if device.platform == "cpu":
        facts = cpu_facts()
    else:
        peak_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use")
        facts = {"device": device.device_kind, "peak_bytes": peak_bytes}
    return facts | version_facts(*packages, "jax", "optax")


def version_facts(*packages: str) -> dict[str, Any]:
    return {"versions": {name: _version(name) for name in packages}}


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "from source"


def _proc_field(file: str, name: str) -> str | None:
    path = Path("/proc", file)
    found = path.exists() and re.search(rf"(?m)^{name}\s*:\s*(.+)$", path.read_text())
    return found[1] if found else None
