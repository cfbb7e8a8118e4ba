"""What the digests of purenet 0.1 and 0.2 can tell. They cover a program and its floats alone."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purenet.core import equations
from purenet.runs._environment import tracers
from purenet.runs._fingerprint import callers, released_fingerprint
from purenet.runs._identity import Identity, another_run, last_environment

_RETRACED = re.compile(
    r"purenet/(data/|kernels/dot_attention/|layers/_resample|losses/_whole_set"
    r"|.*:(CrossEntropy|LoRA)\.)"
)
"""As `file:function`, the code that purenet 0.2.0 traced otherwise. So it did a fused dropout."""


def check_released(folder: Path, name: str, old: Mapping[str, Any], new: Identity) -> bool:
    """Whether a digest of those releases shows that this program is the same.

    It refuses one that the digest shows to be another, since the first steps may hide a change.
    Other shapes of the weights give the optimizer another digest too, so check the shapes first.
    """
    if len(was := old["programs"][name].split("-")) != 2 or name not in new.as_released:
        return False
    program = new.as_released[name]()
    if (now := released_fingerprint(program).split("-")) == was:
        return True
    if name.startswith("optimizer"):
        is_other = _is_as_then(old, "jax", "optax") or was[1] != now[1]
    else:
        is_other = differs_from_released(old, name, program)
    if is_other:
        raise another_run(folder, f"the {name} changed")
    return False


def differs_from_released(head: Mapping[str, Any], name: str, program: Any) -> bool:
    """Whether `program` has another digest than purenet 0.2.0 stored, and no upgrade can be why."""
    return (
        last_environment(head).get("purenet") == "0.2.0"
        and _is_as_then(head, *tracers().keys() - {"purenet_source"})
        and released_fingerprint(program) != head["programs"][name]
        and not any(map(_is_retraced, equations(program)))
    )


def _is_as_then(head: Mapping[str, Any], *names: str) -> bool:
    was, now = last_environment(head), tracers()
    return all(was[name] == now[name] for name in names)


def _is_retraced(equation: Any) -> bool:
    places = (f"{c.co_filename}:{c.co_qualname}".replace("\\", "/") for c in callers(equation))
    drop = getattr(getattr(equation.params.get("op"), "geometry", None), "drop", None)
    return drop is not None or any(map(_RETRACED.search, places))
