"""`sweep`: one run for each seed and each combination of hyper-parameters."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from purenet.layers import Layer
from purenet.train._fit import fit
from purenet.train._measures import Measure
from purenet.train._progress import Progress
from purenet.train._result import NonFiniteLossError
from purenet.train._sweep_table import Sweep, listed, members_of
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
    if options.get("opt_state") is not None:
        raise TypeError("sweep takes no opt_state: each member has an optimizer of its own")
    if not callable(make_optimizer):
        raise TypeError(
            "make_optimizer must be a function, such as optax.adam with "
            "hyperparams={'learning_rate': [...]}, or lambda: optax.adam(1e-3)"
        )
    call = inspect.signature(fit).bind(model, loss, None, data, **options)
    call.apply_defaults()
    arguments = call.arguments
    if not isinstance(hyperparams := hyperparams or {}, Mapping):
        raise TypeError("hyperparams must be a dict such as {'learning_rate': [1e-3, 1e-2]}")
    axes = [listed(f"hyperparams[{name!r}]", values) for name, values in hyperparams.items()]
    points = [dict(zip(hyperparams, values, strict=True)) for values in itertools.product(*axes)]
    optimizers = [{"optimizer": optimizer} for optimizer in tunable(make_optimizer, points)]
    members = members_of(points, optimizers, seeds, arguments["run_dir"])

    reason = obstacle(arguments, members)
    if vectorize and reason:
        raise ValueError(f"vectorize=True cannot go with {reason}; leave it out")
    if vectorize or (vectorize is None and not reason and jax.default_backend() != "cpu"):
        return Sweep(fit_together(arguments, members))
    display = Progress(arguments["progress"])
    for number, member in enumerate(members):
        display.say(f"member {number + 1}/{len(members)}: {member.title}")
        own = {"optimizer": member.optimizer, "seed": member.seed, "run_dir": member.folder}
        try:
            members[number] = dataclasses.replace(member, result=fit(**arguments | own))
        except NonFiniteLossError as error:
            members[number] = dataclasses.replace(member, error=str(error))
    return Sweep(members)
