"""Makes, extends or mends a virtual environment under .venvs/, with the pinned versions.

It runs before anything is installed, so it uses the standard library only.
"""

import argparse
import dataclasses
import fcntl
import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.cuda import cuda_extra
from scripts.pythons import find_pythons

ROOT = Path(__file__).resolve().parents[1]
_RECORD = "finished.json"
_LIST_PACKAGES = "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"
# With no wheel for a Python, pip would compile for an hour; fail instead, and try the next Python.
# tfds's `promise` is pure Python, but has no wheel at all.
_PIP_INSTALL = ["-m", "pip", "install", "--quiet", "--only-binary=:all:", "--no-binary=promise"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What an environment must hold."""

    installs: list[list[str]]  # The arguments of each `pip install`.
    constraints: str
    minimum_python: tuple[int, int] = (3, 11)
    # Anything else whose change calls for a new environment.
    depends_on: tuple[str, ...] = ()


def project_plan(extras: list[str], cuda: str | None) -> Plan:
    """purenet itself, editable, with these extras."""
    return Plan(
        installs=[
            ["--editable", f"{ROOT}[{extra}]" if extra else str(ROOT)] for extra in [cuda, *extras]
        ],
        constraints=(ROOT / "constraints.txt").read_text(),
        # The two CUDA plugins cannot share an environment.
        depends_on=((ROOT / "pyproject.toml").read_text(), str(cuda)),
    )


def gates_plan(jax_version: str) -> Plan:
    """Enough to interpret and compile the GPU kernels with no GPU, and no gigabytes of CUDA."""
    pins = (ROOT / "constraints.txt").read_text()
    plugins = [f"jax-cuda13-{part}=={jax_version}" for part in ("plugin", "pjrt")]
    libraries = ["optax", "llvmlite", "filelock", "platformdirs"]
    libraries += ["pytest", "pytest-xdist", "hypothesis"]
    return Plan(
        installs=[
            [f"jax=={jax_version}", "nvidia-cuda-nvcc", *libraries],
            ["--no-deps", *plugins],
        ],
        constraints=re.sub(r"(?m)^jax(lib|-cuda[\w-]+)?==.*\n", "", pins),
        minimum_python=(3, 12),
    )


def ensure(folder: Path, plan: Plan, wanted_python: str = "") -> None:
    """Does nothing if `folder` is ready, adds what it lacks if it is sound, else starts anew."""
    facts = (str(folder), wanted_python, plan.constraints, plan.depends_on)
    fingerprint = hashlib.sha256(repr(facts).encode()).hexdigest()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = _finished_installs(folder, fingerprint)
        if done is not None and _install(folder, plan, fingerprint, done):
            return
        pythons = find_pythons(minimum=plan.minimum_python, wanted=wanted_python)
        for python in pythons:
            if Path(python.path).is_relative_to(folder):
                continue  # It is about to be deleted.
            _say(f"Setting up {folder} with {python}. This can take a few minutes.")
            shutil.rmtree(folder, ignore_errors=True)
            made = subprocess.run([python.path, "-m", "venv", folder]).returncode == 0
            if made and _install(folder, plan, fingerprint, []):
                return
            problem = "install the pinned versions" if made else "make a virtual environment"
            _say(f"Passing over {python}: it could not {problem}.")
    minimum = ".".join(map(str, plan.minimum_python))
    matching = f" that matches {wanted_python!r}" if wanted_python else ""
    sys.exit(
        "No Python worked; see the errors above. Debian and Ubuntu need the package python3-venv."
        if pythons
        else f"Found no Python {minimum} or newer{matching}, on PATH or in pyenv."
    )


def _finished_installs(folder: Path, fingerprint: str) -> list[list[str]] | None:
    """None for an environment that is absent, half made, out of date, or has lost something."""
    try:
        record = json.loads((folder / _RECORD).read_text())
        if record["fingerprint"] == fingerprint and set(record["packages"]) <= _packages(folder):
            return record["installs"]
    except (OSError, ValueError, KeyError, subprocess.CalledProcessError):
        pass
    return None


def _install(folder: Path, plan: Plan, fingerprint: str, done: list[list[str]]) -> bool:
    missing = [arguments for arguments in plan.installs if arguments not in done]
    if not missing:
        return True
    # The record goes first and comes back last, so an interruption leaves none.
    (folder / _RECORD).unlink(missing_ok=True)
    constraints = folder / "constraints.txt"
    constraints.write_text(plan.constraints)
    for arguments in missing:
        _say(f"pip install {' '.join(arguments)}")
        command = [str(folder / "bin" / "python"), *_PIP_INSTALL, "-c", str(constraints)]
        if subprocess.run([*command, *arguments]).returncode != 0:
            return False
    packages = sorted(_packages(folder))
    record = {"fingerprint": fingerprint, "installs": done + missing, "packages": packages}
    (folder / _RECORD).write_text(json.dumps(record))
    return True


def _packages(folder: Path) -> set[str]:
    command = [str(folder / "bin" / "python"), "-I", "-c", _LIST_PACKAGES]
    return set(subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split())


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the folder's name under .venvs/")
    parser.add_argument("--python", default="", help="a version or a command; default: the newest")
    parser.add_argument("--cuda", choices=["auto", "cuda", "cuda12", "none"], default="auto")
    parser.add_argument("--extra", action="append", default=[], help="an extra of purenet")
    parser.add_argument("--gates", metavar="JAX_VERSION", help="install the kernel gates instead")
    options = parser.parse_args()
    if not re.fullmatch(r"\w[\w.-]*", options.name):
        parser.error(f"{options.name!r} is not a plain folder name")
    if options.gates:
        plan = gates_plan(options.gates)
    else:
        cuda = cuda_extra() if options.cuda == "auto" else options.cuda
        plan = project_plan(options.extra, None if cuda == "none" else cuda)
    ensure(ROOT / ".venvs" / options.name, plan, options.python)


if __name__ == "__main__":
    main()
