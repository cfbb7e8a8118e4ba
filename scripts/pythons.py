"""Finds the Pythons on this machine."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"python(3(\.\d+)?)?")
_DESCRIBE = "import sys; print(*sys.version_info[:3], sys.executable)"


class Python(NamedTuple):
    version: tuple[int, ...]
    path: str

    def __str__(self) -> str:
        return f"Python {'.'.join(map(str, self.version))} ({self.path})"


def find_pythons(*, minimum: tuple[int, int], wanted: str = "") -> list[Python]:
    """Those on PATH and in pyenv, newest first. `wanted` is a version, as "3.12", or a command."""
    is_version = re.fullmatch(r"\d+(\.\d+)*", wanted)
    prefix = tuple(map(int, wanted.split("."))) if is_version else ()
    commands = [wanted] if wanted and not is_version else _commands()
    found = dict.fromkeys(
        python
        for python in map(_describe, commands)
        if python and python.version >= minimum and python.version[: len(prefix)] == prefix
    )
    return sorted(found, key=lambda python: python.version, reverse=True)


def _commands() -> list[str]:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    folders = [*map(Path, os.get_exec_path()), *sorted(pyenv.glob("versions/*/bin"))]
    return [
        str(file)
        for folder in folders
        for file in sorted(folder.glob("python*"))
        if _NAME.fullmatch(file.name)
    ]


def _describe(command: str) -> Python | None:
    """Asks the program itself, since a name says little: pyenv's shims exist and yet fail."""
    try:
        answer = subprocess.check_output(
            [command, "-c", _DESCRIBE], text=True, stderr=subprocess.DEVNULL, timeout=30
        )
        *version, path = answer.strip().split(" ", 3)
        return Python(tuple(map(int, version)), os.path.realpath(path))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
