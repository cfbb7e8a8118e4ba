"""Where the caches of data, kernels and programs lie."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """The folder of purenet's caches: `$PURENET_CACHE`, or else the user's. It may not exist."""
    import platformdirs

    folder = os.environ.get("PURENET_CACHE") or platformdirs.user_cache_dir("purenet")
    return Path(folder).expanduser()
