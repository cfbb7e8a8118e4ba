"""`sweep`: one run for each seed and each combination of hyper-parameters."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from purenet.core import check_seed
from purenet.layers import Layer
from purenet.train._fit import fit
from purenet.train._measures import Measure
from purenet.train._progress import Progress
from purenet.train._result import NonFiniteLossError
from purenet.train._sweep_table import Member, Sweep
from purenet.train._tunable import tunable
from purenet.train._vectorized import fit_together, obstacle


def sweep(
    model: Layer,
    loss: Measure,
    make_optimizer: Callable[..., Any],
    data: Any,
    *,
    seeds: Iterable[int],
    hyperparams: Mapping[str, Iterable[Any]] | None = None,
    vectorize: bool | None = None,
    **options: Any,
) -> Sweep:
    """Trains the grid of `seeds` and `hyperparams`. A member whose loss blows up stops no other.

        print(pn.sweep(model, pn.losses.cross_entropy, optax.adam, data.train, seeds=range(8),
                       hyperparams={"learning_rate": [1e-3, 3e-3]}, batch_size=128, epochs=5))

    Args:
        make_optimizer: gets one value of each hyper-parameter by name, and returns an optimizer
            or a ladder. Floats reach it as arrays, so all their values share one compiled step.
        vectorize: train all members at once under `vmap`, each equal to its solo run within
            rounding only. By default it does on a GPU, unless an option rules it out.
        options: those of `fit`. With `run_dir`, each member has its own folder in there.
    """
    if "seed" in options:
        raise TypeError("sweep takes seeds=[...] in place of seed")
    if not callable(make_optimizer):
        raise TypeError(
            "make_optimizer must be a function, such as optax.adam with "
            "hyperparams={'learning_rate': [...]}, or lambda: optax.adam(1e-3)"
        )
    call = inspect.signature(fit).bind(model, loss, None, data, **options)
    call.apply_defaults()
    arguments = call.arguments
    members = _grid(make_optimizer, seeds, hyperparams or {}, arguments["run_dir"])

    reason = obstacle(arguments, members)
    if vectorize and reason:
        raise ValueError(f"vectorize=True cannot go with {reason}; leave it out")
    if vectorize or (vectorize is None and not reason and jax.default_backend() != "cpu"):
        return Sweep(fit_together(arguments, members))
    display = Progress(arguments["progress"], epochs=None, sizes=())
    for number, member in enumerate(members):
        display.say(f"member {number + 1}/{len(members)}: {member.title}")
        own = {"optimizer": member.optimizer, "seed": member.seed, "run_dir": member.folder}
        try:
            members[number] = dataclasses.replace(member, result=fit(**arguments | own))
        except NonFiniteLossError as error:
            members[number] = dataclasses.replace(member, error=str(error))
    return Sweep(members)


def _grid(
    make_optimizer: Callable[..., Any],
    seeds: Iterable[int],
    hyperparams: Mapping[str, Iterable[Any]],
    run_dir: Any,
) -> list[Member]:
    seeds = [check_seed(seed) for seed in _values("seeds", seeds)]
    if not isinstance(hyperparams, Mapping):
        raise TypeError("hyperparams must be a dict such as {'learning_rate': [1e-3, 1e-2]}")
    axes = [_values(f"hyperparams[{name!r}]", values) for name, values in hyperparams.items()]
    points = [dict(zip(hyperparams, values, strict=True)) for values in itertools.product(*axes)]
    members = [
        Member(
            seed=seed,
            hyperparams=point,
            labels=dict(zip(hyperparams, labels, strict=True)),
            optimizer=optimizer,
        )
        for point, labels, optimizer in zip(
            points,
            itertools.product(*map(_labels, axes)),
            tunable(make_optimizer, points),
            strict=True,
        )
        for seed in seeds
    ]
    if run_dir is None:
        return members
    folders = [Path(run_dir, _folder_name(member)) for member in members]
    if len({str(folder).lower() for folder in folders}) < len(folders):
        raise ValueError(
            "two members would get one folder; give hyperparams distinct names or numbers"
        )
    return [dataclasses.replace(m, folder=f) for m, f in zip(members, folders, strict=True)]


def _values(what: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list or a range, got {values!r}")
    found = [v.item() if getattr(v, "shape", None) == () else v for v in values]
    if not found:
        raise ValueError(f"{what} is empty; list at least one value")
    if len(set(map(repr, found))) < len(found):
        raise ValueError(f"{what} has a value twice, which would count one run as two: {found}")
    return found


def _labels(values: list[Any]) -> list[str]:
    """Names where they tell the values apart in any process, else places in the list."""
    names = [getattr(value, "__name__", None) or str(value) for value in values]
    if len(set(names)) == len(names) and not any(" at 0x" in name for name in names):
        return names
    return [f"#{place}" for place in range(len(values))]


def _folder_name(member: Member) -> str:
    """By value and not by place, so that a sweep can resume with a wider grid."""
    return re.sub(r"[^\w.+-]+", "-", member.title.replace(", ", "_"))
