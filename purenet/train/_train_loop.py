"""`train_loop`: any step, with all that `fit` gives."""

import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import (
    Keyring,
    analysing,
    as_data,
    check_no_draws,
    for_device,
    is_array,
    key_from_seed,
    tree_sha256,
    up_to_date,
)
from purenet.runs import Identity, RunError, data_digest
from purenet.text import printable
from purenet.train import _compile
from purenet.train._device_loop import Step
from purenet.train._devices import off_mesh, own_mesh
from purenet.train._identity import Programs
from purenet.train._loop import Loop
from purenet.train._measures import check_names
from purenet.train._plan import Options, Plan
from purenet.train._result import EpochEnd, LoopResult
from purenet.train._step import step_key
from purenet.train._stop import Stop
from purenet.train._task import Task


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
    progress: bool | None = None,
    deterministic: bool = True,
    cuda_graph: bool = True,
    steps_per_dispatch: int | None = None,
) -> LoopResult:
    """Compiles a step of your own, and runs it over `data`. The other options are `fit`'s.

        def step(carry, batch, key):
            ...
            return carry, {"generator": g, "critic": c}

        result = pn.train_loop(step, carry, pictures, batch_size=64, steps=10_000)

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
    options = Options.among(locals())
    with own_mesh(mesh):
        plan = Plan.of(options, as_data(data, pairs=False))
        weights, fields = Loop(plan, _OwnTask(plan, step, carry, validate)).run()
    return LoopResult(**weights, **fields)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _State:
    carry: Any
    step: jax.Array
    key: jax.Array


class _OwnTask(Task):
    def __init__(self, plan: Plan, step: Any, carry: Any, validate: Any) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function f(carry, batch, key), got {step!r:.80}")
        if validate is not None and not callable(validate):
            raise TypeError("validate must be a function f(carry) that returns scores by name")
        if plan.options.stop and validate is None:
            raise ValueError("stop watches the validation scores; pass validate=")
        self._plan, self._own, self._validate = plan, step, validate
        self.shows_state = validate is not None
        carry = off_mesh(_as_arrays(carry), any_mesh=plan.options.mesh is not None)
        start = _State(carry, jnp.zeros((), jnp.int32), key_from_seed(plan.options.seed))
        batch, keys = plan.examples.shapes(plan.rows), Keyring(start.key)

        def first(carry: Any, batch: Any) -> Any:
            carry, values = _checked(step, carry, batch, keys)
            self.losses = tuple(values)  # In the user's order: JAX would sort them.
            return carry, values

        def trace(*arguments: Any) -> Any:
            return jax.jit(functools.partial(first)).trace(*arguments)

        with analysing():
            traced = up_to_date(trace, carry, batch)
            check_no_draws("step", functools.partial(trace, carry, batch), traced)
        # A Python number takes the type that the step gives it, as in `lax.scan`.
        carry = jax.tree.map(
            lambda a, after: a.astype(after.dtype) if jax.typeof(a).weak_type else a,
            carry,
            traced.out_info[0],
        )
        self.start = dataclasses.replace(start, carry=carry)
        length, paths = _compile.inner_steps(traced.jaxpr, whole=True), tuple(sorted(keys.missed))
        self.step = Step(self._function, self.losses, length, paths, plan.devices)

    def weights(self, state: _State) -> dict[str, Any]:
        return {"carry": state.carry}

    def validation(self, state: _State, between: Callable[[], None]) -> dict[str, float]:
        return self._scores(state.carry)

    def check_best(self, weights: dict[str, Any], score: float) -> None:
        stop: Any = self._plan.options.stop
        if not math.isclose(
            now := self._scores(weights["carry"])[stop.metric], score, rel_tol=1e-3
        ):
            raise RunError(
                f"cannot resume, as validate changed: the {stop.metric} of the best carry was "
                f"{score:g} and is {now:g}. Go back to what it was, or use another folder"
            )

    def identity(self, settings: dict[str, Any], environment: dict[str, Any]) -> Identity:
        examples, programs = self._plan.examples, Programs()
        programs.add_step(self._own, self.start.carry, examples, self._plan.rows)
        own = {"starting_carry": tree_sha256(self.start.carry), "values": sorted(self.losses)}
        data = {"data": data_digest(examples, {"batch": examples.shapes(1)})}
        return programs.identity(settings | own, data, environment)

    def _scores(self, carry: Any) -> dict[str, float]:
        own = jax.tree.map(lambda leaf: leaf, carry)  # Its dicts are not the run's.
        scores = {} if self._validate is None else self._validate(own)
        _check_numbers("validate", scores)
        if (stop := self._plan.options.stop) and stop.metric not in scores:
            raise ValueError(
                f"stop watches {stop.metric!r}, but validate returns {list(scores)}; name one of "
                "those in pn.Stop(metric=...)"
            )
        return {name: float(score) for name, score in scores.items()}

    def _function(self, state: _State, batch: Any, keys: Keyring | None) -> tuple[_State, Any]:
        keys = keys or Keyring(step_key(state.key, state.step))
        carry, values = _checked(self._own, state.carry, batch, keys)
        return _State(carry, state.step + 1, state.key), values


def _checked(step: Any, carry: Any, batch: Any, keys: Keyring) -> tuple[Any, dict[str, Any]]:
    with keys.in_use() as key:
        returned = step(jax.tree.map(lambda leaf: leaf, carry), batch, key)
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(f"step must return (carry, values), got {type(returned).__name__}")
    _check_numbers("step", values := returned[1])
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
        if (before.weak_type or after.weak_type) and (common := jnp.result_type(leaf, new)) == (
            after if before.weak_type else before
        ).dtype:
            return jnp.asarray(new, common)
    raise TypeError(
        f"step changes carry{printable(jax.tree_util.keystr(path))} from {before.dtype}"
        f"{list(before.shape)} to {after.dtype}{list(after.shape)}; each leaf must keep its shape "
        "and type"
    )


def _as_arrays(carry: Any) -> Any:
    def checked(path: Any, leaf: Any) -> jax.Array:
        if not (is_array(leaf) or isinstance(leaf, numbers.Number)):
            raise TypeError(
                f"carry{printable(jax.tree_util.keystr(path))} is a {type(leaf).__name__}, but the "
                "carry holds only arrays and numbers; let step find models and optimizers in its "
                "closure"
            )
        return leaf if isinstance(leaf, jax.Array) else jnp.array(leaf)

    return jax.tree.map_with_path(checked, for_device("carry", carry))


def _check_numbers(what: str, values: Any) -> None:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise TypeError(
            f"{what} must return numbers by name, such as {{'loss': loss}}, got "
            f"{type(values).__name__}"
        )
    for name, value in values.items():
        if not (is_array(value) or isinstance(value, numbers.Real)) or np.shape(value):
            got = f"shape {np.shape(value)}" if is_array(value) else f"a {type(value).__name__}"
            raise TypeError(
                f"{what} must return one number for {name!r}, such as a mean; got {got}"
            )
