"""The machine at hand: its cores, and where the caches of data, kernels and programs lie."""

import os
from pathlib import Path


def core_count() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cache_folder() -> Path:
    """The folder of purenet's caches: `$PURENET_CACHE`, or else the user's. It may not exist."""
    import platformdirs

    folder = os.environ.get("PURENET_CACHE") or platformdirs.user_cache_dir("purenet")
    return Path(folder).expanduser()
