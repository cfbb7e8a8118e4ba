"""The small versioned JSON files that the kernels keep, and the folder that holds them."""

import json
import os
from pathlib import Path
from typing import Any

VERSIONS = {"choices": 1, "verdict": 2}  # What is written. Every earlier version is read too.


def folder() -> Path:
    from purenet.core import cache_folder  # Late: `import purenet` loads this file.

    return cache_folder() / "kernels"


def write(path: str | os.PathLike[str], kind: str, content: dict[str, Any]) -> None:
    from purenet.core import write_atomically  # Late: `import purenet` loads this file.

    header = {"format": f"purenet kernel {kind}", "version": VERSIONS[kind]}
    text = json.dumps(header | content, indent=1)
    write_atomically(path, f"{text}\n".encode())


def read(path: str | os.PathLike[str], kind: str) -> dict[str, Any]:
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
