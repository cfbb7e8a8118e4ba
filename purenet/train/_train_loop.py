"""`train_loop`: any step, with all that `fit` gives."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purenet.core import (
    Keyring,
    analysing,
    as_data,
    check_no_draws,
    check_precision,
    for_device,
    is_array,
    key_from_seed,
    up_to_date,
)
from purenet.text import printable
from purenet.train._device_loop import Constants, Step, inner_steps
from purenet.train._devices import off_mesh, own_mesh
from purenet.train._identity import step_identity
from purenet.train._job import Job
from purenet.train._loop import Loop
from purenet.train._measures import check_names, check_numbers, example_means, own_scores
from purenet.train._plan import OnSteps, Options, Plan
from purenet.train._result import EpochEnd, LoopResult, Stop
from purenet.train._step import step_key

UserStep = Callable[[Any, Any, jax.Array], tuple[Any, Mapping[str, Any]]]
"""`f(carry, batch, key) -> (carry, values)`."""


def train_loop(
    step: Callable[[Any, Any, jax.Array], tuple[Any, Mapping[str, Any]]],
    carry: Any,
    data: Any,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    validate: Callable[[Any], Mapping[str, Any]] | None = None,
    validate_every: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    drop_remainder: bool = False,
    stop: Stop | None = None,
    mesh: jax.sharding.Mesh | None = None,
    stream: bool | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    checkpoint_seconds: float = 60.0,
    notes: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    on_epoch: Callable[[EpochEnd], object] | None = None,
    on_steps: OnSteps | None = None,
    progress: bool | None = None,
    deterministic: bool = True,
    cuda_graph: bool = True,
    steps_per_dispatch: int | None = None,
) -> LoopResult:
    """Compiles a step of your own, and runs it over `data`. The other options are `fit`'s.

        def step(carry, batch, key):
            ...
            return carry, {"generator": g, "critic": c}

        result = pn.train_loop(step, carry, images, batch_size=64, steps=10_000)

    Args:
        step: a pure function. `key` is new for each step, and follows from `seed` and the step's
            number. Each value that it returns is one number, such as the batch's mean loss.
        carry: any pytree of arrays and numbers, such as two models and two optimizers' states.
        data: any pytree of arrays with the examples first, a source of examples, or a function
            from a step's number (from 0) to its batch.
        validate: `f(carry) -> {name: number}`, called in Python for each record.

    Raises:
        NonFiniteLossError: a value, a validation score or the final carry is NaN or infinite.
        RunError: `run_dir` is in use, or holds a run that this call would overwrite or change.
    """
    options = Options(
        batch_size=batch_size,
        epochs=epochs,
        steps=steps,
        validate=validate,
        seed=seed,
        validate_every=validate_every,
        shuffle=shuffle,
        drop_remainder=drop_remainder,
        stop=stop,
        mesh=mesh,
        stream=stream,
        run_dir=run_dir,
        resume=resume,
        checkpoint_seconds=checkpoint_seconds,
        notes=notes,
        tensorboard=tensorboard,
        on_epoch=on_epoch,
        on_steps=on_steps,
        progress=progress,
        deterministic=deterministic,
        cuda_graph=cuda_graph,
        steps_per_dispatch=steps_per_dispatch,
    )
    with own_mesh(mesh):
        outcome = Loop(_job(step, carry, data, options)).run()
    return LoopResult(**outcome.weights, **vars(outcome.result))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _State:
    carry: Any
    step: jax.Array
    key: jax.Array
    opt_state = None  # This is no field: the carry holds the user's optimizers.


def _job(step: UserStep, carry: Any, data: Any, options: Options) -> Job:
    plan = Plan.of(options, as_data(data, pairs=False))
    if not callable(step):
        raise TypeError(f"step must be a function f(carry, batch, key), got {step!r:.80}")
    if options.stop and options.validate is None:
        raise ValueError("stop watches the validation scores; pass validate=")
    carry = jax.tree.map_with_path(_as_array, for_device("carry", carry))
    carry = off_mesh(carry, any_mesh=options.mesh is not None)
    key, batch = key_from_seed(options.seed), plan.examples.shapes(plan.batch_rows)
    keys, names = Keyring(key), list[str]()

    def first_step(carry: Any, batch: Any) -> Any:
        carry, values = _checked(step, carry, batch, keys)
        names[:] = values  # In the user's order: JAX would sort them.
        return carry, values

    def trace(*arguments: Any) -> Any:
        return jax.jit(functools.partial(first_step)).trace(*arguments)

    with analysing():
        traced = up_to_date(trace, carry, batch)
        check_no_draws("step", functools.partial(trace, carry, batch), traced)
    check_precision(plan.examples, lambda batch: first_step(carry, batch), plan.batch_rows)
    # A Python number takes the type that the step gives it, as in `lax.scan`.
    carry = jax.tree.map(
        lambda a, after: a.astype(after.dtype) if jax.typeof(a).weak_type else a,
        carry,
        traced.out_info[0],
    )
    return Job(
        plan=plan,
        step=Step(
            function=functools.partial(_take_step, step),
            names=tuple(names),
            losses=tuple(names),
            inner_steps=inner_steps(traced.jaxpr, whole=True),
            key_paths=tuple(sorted(keys.missed)),
            devices=plan.devices,
        ),
        forward=functools.partial(_take_step, step),
        start=_State(carry, jnp.zeros((), jnp.int32), key),
        constants={},
        validate=lambda weights, constants, between: _scores(options, weights["carry"]),
        identity=functools.partial(step_identity, plan, step, carry, names),
        weights=lambda state: {"carry": state.carry},
        summarize=functools.partial(example_means, names),
        show=lambda state, constants: {"carry": state.carry},
    )


def _take_step(
    step: UserStep, state: _State, constants: Constants, batch: Any, keys: Keyring | None
) -> tuple[_State, dict[str, Any]]:
    keys = keys or Keyring(step_key(state.key, state.step))
    carry, values = _checked(step, state.carry, batch, keys)
    return _State(carry, state.step + 1, state.key), values


def _scores(options: Options, carry: Any) -> dict[str, float]:
    if options.validate is None:
        return {}
    scores = own_scores(options.validate, carry)
    if (stop := options.stop) and stop.metric not in scores:
        raise ValueError(
            f"stop watches {stop.metric!r}, but validate returns {list(scores)}; name one of "
            "those in pn.Stop(metric=...)"
        )
    return scores


def _checked(step: UserStep, carry: Any, batch: Any, keys: Keyring) -> tuple[Any, dict[str, Any]]:
    with keys.in_use() as key:
        returned = step(jax.tree.map(lambda leaf: leaf, carry), batch, key)
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(f"step must return (carry, values), got {type(returned).__name__}")
    check_numbers("step", values := returned[1])
    check_names("a value of step", values)
    if (was := str(jax.tree.structure(carry))) != (now := str(jax.tree.structure(returned[0]))):
        raise TypeError(f"step must return a carry like the one that it gets, {was}, not {now}")
    return jax.tree.map_with_path(_same_type, carry, returned[0]), dict(values)


def _same_type(path: Any, leaf: jax.Array, new: Any) -> Any:
    """A Python number, on either side, takes the other's type if that can hold it."""
    before, after = jax.typeof(leaf), jax.typeof(new)
    if before.shape == after.shape:
        if before.dtype == after.dtype:
            return new
        other = after if before.weak_type else before
        if (before.weak_type or after.weak_type) and jnp.result_type(leaf, new) == other.dtype:
            return jnp.asarray(new, other.dtype)
    raise TypeError(
        f"step changes carry{printable(jax.tree_util.keystr(path))} from {before.dtype}"
        f"{list(before.shape)} to {after.dtype}{list(after.shape)}; each leaf must keep its shape "
        "and type"
    )


def _as_array(path: Any, leaf: Any) -> jax.Array:
    if not (is_array(leaf) or isinstance(leaf, numbers.Number)):
        raise TypeError(
            f"carry{printable(jax.tree_util.keystr(path))} is a {type(leaf).__name__}, but the "
            "carry holds only arrays and numbers; let step find models and optimizers in its "
            "closure"
        )
    return leaf if isinstance(leaf, jax.Array) else jnp.array(leaf)
