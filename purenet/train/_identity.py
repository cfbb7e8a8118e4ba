"""The digest of each program of a run, under the manifest's names. Nothing here is compiled."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from purenet import kernels
from purenet.core import (
    Examples,
    Variables,
    as_paths,
    equations,
    in_background,
    jaxpr_of,
    joined,
    key_from_seed,
    leaf_name,
    tree_sha256,
    weights_sha256,
    widened,
)
from purenet.data.extend import augmented, changes_targets
from purenet.layers import Layer
from purenet.losses import Tally
from purenet.runs import (
    Identity,
    all_constants,
    as_json,
    data_digest,
    differs_from_released,
    environment,
    fingerprint,
    last_environment,
    optax_constants,
    schedule_constants,
    trace,
    tracers,
)
from purenet.train._measures import Measured, Measures, made_up_score, parts_of
from purenet.train._plan import Plan
from purenet.train._step import Trainer
from purenet.train._update import without

_FOLDERS = jax.__path__[0], optax.__path__[0], Path(__file__).parents[1]
_LIBRARIES = tuple(os.path.join(folder, "") for folder in _FOLDERS)


def fit_identity(
    plan: Plan,
    trainer: Trainer,
    optimizers: Sequence[optax.GradientTransformation],
    *,
    is_ladder: bool,
    validation: Examples | None,
    measured: Measured,
    weights: tuple[Variables, Variables],
    is_given: bool,
    opt_state: optax.OptState | None,
    frozen: str | Sequence[str],
    trainable: str | Sequence[str] | None,
    average: float | None,
) -> Callable[[], Identity] | None:
    """All processes call this, and the leader calls what it returns. None without a folder."""
    if plan.options.run_dir is None:
        return None

    def digests() -> dict[str, Any]:
        return {
            "starting_weights": weights_sha256(*weights) if is_given else None,
            "opt_state": None if opt_state is None else tree_sha256(opt_state),
        }

    # The digest of a split array takes all processes, which must ask in one order.
    given = in_background(digests, now=plan.devices.splits)

    def identity() -> Identity:
        own: dict[str, Any] = {"frozen": sorted(as_paths(frozen))}
        if trainable is not None:
            own["trainable"] = sorted(as_paths(trainable))
        own["average"] = None if average is None else float(average)
        parts = sorted(parts_of(measured.means).keys() - dict(trainer.measures).keys())
        rare = {"micro_batch_size": trainer.micro_batch_size, "parts": parts}
        own |= {name: value for name, value in rare.items() if value}
        data = {
            name: examples
            and data_digest(
                examples, dict(zip(("inputs", "targets"), examples.shapes(1), strict=True))
            )
            for name, examples in (("data", plan.examples), ("validation", validation))
        }
        programs = Programs()
        programs.add_model(
            plan,
            trainer.model,
            weights,
            trainer.augment,
            trainer.frozen,
            trainer.measures,
            is_given=is_given,
        )
        for name, tally in measured.tallies.items():
            programs.add_score(name, tally)
        for stage, optimizer in enumerate(optimizers, 1):
            name = f"optimizer {stage}" if is_ladder else "optimizer"
            programs.add_optimizer(name, optimizer, weights[0], trainer.frozen)
        settings = _settings(plan) | as_json(own) | given.result()
        return programs.identity(settings, data, _environment(plan))

    return identity


def step_identity(
    plan: Plan, step: Callable[..., Any], carry: Any, names: Sequence[str]
) -> Callable[[], Identity]:
    def identity() -> Identity:
        examples, programs = plan.examples, Programs()
        programs.add_step(step, carry, examples, plan.rows)
        own = {"starting_carry": tree_sha256(carry), "values": sorted(names)}
        data = {"data": data_digest(examples, {"batch": examples.shapes(1)})}
        return programs.identity(_settings(plan) | own, data, _environment(plan))

    return identity


def _settings(plan: Plan) -> dict[str, Any]:
    options = plan.options
    settings = {
        "seed": options.seed,
        "batch_size": plan.order.batch_size,
        "epochs": options.epochs,
        "steps": options.steps,
        "records": "by step" if plan.counts_steps else "by epoch",
        "validate_every": plan.every if plan.counts_steps else None,
        "shuffle": bool(plan.order.shuffle),
        "drop_remainder": bool(plan.order.drop_remainder),
        "stop": options.stop and dataclasses.asdict(options.stop),
        "kernels": kernels.current_implementation(),
        "deterministic": bool(options.deterministic),
    }
    return as_json(settings)


def _environment(plan: Plan) -> dict[str, Any]:
    return environment(plan.devices.mesh, splits=plan.devices.splits)


class Programs:
    def __init__(self) -> None:
        self._digests: dict[str, str] = {}
        self._inference: dict[str, Any] | None = None
        self._as_released: dict[str, Callable[[], Any]] = {}
        self._has_narrow_floats = False

    def add_step(self, step: Callable[..., Any], carry: Any, examples: Examples, rows: int) -> None:
        program = trace(step, carry, examples.shapes(rows), key_from_seed(0))[0]
        self._add("step", program, constants=schedule_constants(program) + optax_constants(program))
        self._as_released["step"] = lambda: program

    def add_model(
        self,
        plan: Plan,
        model: Layer,
        given: Any,
        augment: Callable[..., Any] | None,
        frozen: tuple[str, ...],
        measures: Measures,
        *,
        is_given: bool = False,
    ) -> None:
        """`given` is the first params and state. Unless `is_given`, the initializers made them."""
        key, (inputs, targets) = key_from_seed(0), plan.examples.shapes(plan.rows)
        given = _shapes(given)
        trained = jax.eval_shape(
            lambda tree: jax.tree.map(widened, tree), tuple(without(frozen, t) for t in given)
        )
        params, state = joined(trained, given)

        def training(params: Any, state: Any, key: Any, inputs: Any) -> Any:
            return model.apply(params, state, inputs, train=True, key=key)

        def outputs_of(inputs: Any) -> Any:  # Only their shapes are read.
            shapes = jax.eval_shape(training, params, state, key, inputs)[0]
            return jax.tree.map(jnp.zeros_like, shapes)

        def with_targets(key: Any, pair: Any) -> Any:
            return augmented(augment, key, pair, outputs_of)

        if changes_targets(augment):
            program, (inputs, targets) = trace(with_targets, key, (inputs, targets))
            self._add("augment", program)
        elif augment is not None:
            program, inputs = trace(augment, key, inputs)
            self._add("augment", program)

        forward, (outputs, _) = trace(training, params, state, key, inputs)
        programs = [forward, inference := _inference_digest(model, (params, state), inputs)]
        if _has_own_derivatives(forward):
            programs.append(trace(_with_gradient(training), params, state, key, inputs)[0])
        if not is_given:
            programs.append(trace(model.init, key, inputs)[0])
        # No loss shows a change in some settings, such as BatchNorm's momentum.
        floats = [f"{word:.6g}" for word in _words(model) if isinstance(word, float | np.floating)]
        constants = schedule_constants(forward) + floats
        self._add("model", *programs, operands=inputs, constants=constants)
        self._as_released["model"] = functools.partial(_model_as_released, model, inputs)
        self._inference = {
            "inputs": {
                leaf_name(path): f"{leaf.dtype}{list(leaf.shape)}"
                for path, leaf in jax.tree.leaves_with_path({"inputs": inputs})
            },
            "program": inference,
            "layers": _layers_digest(model),
        }
        for name, measure in measures:
            if name == "loss":
                self._add(name, trace(_with_gradient(measure), outputs, targets)[0])
            else:
                self._add(f"metric {name}", trace(measure, outputs, targets)[0])

    def add_score(self, name: str, tally: Tally) -> None:
        """It is Python for the host, which no trace shows."""
        score = made_up_score(tally)
        text = "" if score is None else " ".join(f"{value:.6g}" for value in np.ravel(score))
        self._digests[f"score of {name}"] = hashlib.sha256(text.encode()).hexdigest()

    def add_optimizer(
        self, name: str, optimizer: Any, params: Any, frozen: tuple[str, ...]
    ) -> None:
        params = jax.eval_shape(lambda tree: tree, params)  # The run must not keep the values.
        update, trained = functools.partial(_first_update, optimizer), without(frozen, params)
        self._as_released[name] = whole = lambda: trace(update, params, params)[0]
        program = None
        if frozen:
            with contextlib.suppress(Exception):  # It may have a label or a mask for every weight.
                program = trace(update, trained, trained)[0]
        program = program or whole()
        self._add(name, program, operands=trained, constants=all_constants(program))

    def identity(self, settings: Any, data: Mapping[str, Any], environment: Any) -> Identity:
        """`data` has what `data_digest` returns, or None."""
        return Identity(
            settings=settings,
            data={name: digest and digest.result() for name, digest in data.items()},
            programs=self._digests,
            inference=self._inference,
            environment=environment,
            as_released=self._as_released,
            has_narrow_floats=self._has_narrow_floats,
        )

    def _add(self, name: str, *programs: Any, **how: Any) -> None:
        self._digests[name] = fingerprint(*programs, **how)
        variables = (v for equation in equations(programs[0]) for v in equation.outvars)
        types = {getattr(variable.aval, "dtype", bool) for variable in variables}
        if any(jnp.issubdtype(t, jnp.floating) and jnp.finfo(t).bits < 32 for t in types):
            self._has_narrow_floats = True


def is_another_model(manifest: Mapping[str, Any], model: Layer, weights: Any, inputs: Any) -> bool:
    """Whether `model` is known to differ from the run's. `inputs` gives their structure."""
    if not (stored := manifest.get("inference")):
        programs = manifest.get("programs", {})
        if "model" not in programs or "augment" in programs:  # That may change the inputs' types.
            return False
        data = manifest["data"]["data"]
        shapes = _as_stored(inputs, data, min(manifest["settings"]["batch_size"], data["examples"]))
        return differs_from_released(manifest, "model", _model_as_released(model, shapes))
    shapes = _as_stored(inputs, stored["inputs"])
    if _inference_digest(model, _shapes(weights), shapes) == stored["program"]:
        return False
    traces_alike = tracers().items() <= last_environment(manifest).items()
    return traces_alike or _layers_digest(model) != stored["layers"]


def _as_stored(inputs: Any, types: Mapping[str, str], *rows: int) -> Any:
    """With the types that a manifest has for its leaves. Those of one example need `rows`."""

    def stored(path: Any, leaf: Any) -> Any:
        dtype, bracket, sizes = types.get(leaf_name(path), "").partition("[")
        if not dtype:
            return leaf
        return jax.ShapeDtypeStruct((*rows, *json.loads(bracket + sizes)), jnp.dtype(dtype))

    return jax.tree.map_with_path(stored, {"inputs": inputs})["inputs"]


def _model_as_released(model: Layer, inputs: Any) -> Any:
    def whole(key: Any, inputs: Any) -> Any:
        params, state = model.init(key, inputs)
        training = _with_gradient(functools.partial(model.apply, train=True, key=key))
        trained = training(params, state, inputs)
        return trained, model.apply(params, state, inputs, train=False, key=key)[0]

    return trace(whole, key_from_seed(0), inputs)[0]


def _inference_digest(model: Layer, weights: Any, inputs: Any) -> str:
    def outputs(weights: Any, key: Any, inputs: Any) -> Any:
        return model.apply(weights[0], weights[1], inputs, train=False, key=key)[0]

    return fingerprint(trace(outputs, weights, key_from_seed(0), inputs)[0])


def _layers_digest(model: Layer) -> str:
    return hashlib.sha256("\n".join(map(str, _words(model))).encode()).hexdigest()


def _words(value: Any) -> Iterator[Any]:
    """What the user wrote to make a model, which no upgrade changes. Defaults are left out."""
    if isinstance(value, Layer):
        yield value.kind
        yield from _names_in(value.forward)
        for field in dataclasses.fields(value):
            if (setting := getattr(value, field.name)) != field.default:
                yield from _words(setting)
    elif isinstance(value, tuple | list):
        yield from (word for inner in value for word in _words(inner))
    elif isinstance(value, functools.partial):
        yield from _words((value.func, value.args, sorted(value.keywords.items())))
    elif isinstance(value, str | int | float | np.generic | np.dtype):
        yield value
    else:
        yield getattr(value, "__name__", type(value).__name__)
        yield from _names_in(value)


def _names_in(function: Any) -> list[str]:
    """The functions, attributes and floats that it names, unless its code is a library's."""
    code = getattr(function, "__code__", None)
    if not code or code.co_filename.startswith(_LIBRARIES):
        return []
    return sorted([*code.co_names, *(str(c) for c in code.co_consts if isinstance(c, float))])


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _has_own_derivatives(program: Any) -> bool:
    """A derivative rule of the user's own shows only in the gradient, which is slow to trace."""
    for equation in equations(program):
        if equation.primitive.name == "custom_jvp_call":
            parts = jaxpr_of(equation.params["call_jaxpr"]), equation.params.get("jvp_jaxpr_fun")
            origins = (getattr(part, "debug_info", None) for part in parts)
            if not all(o and (o.func_filename or "").startswith(_LIBRARIES) for o in origins):
                return True
        elif equation.primitive.name.startswith("custom_vjp"):
            return True
    return False


def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def summed(*operands: Any) -> tuple[jax.Array, Any]:
        outputs = function(*operands)
        return _total(outputs), outputs

    return jax.grad(summed, has_aux=True, allow_int=True)


def _first_update(optimizer: Any, params: Any, gradients: Any) -> Any:
    """Stored runs hold the digest of this trace. So it shares no code with the real step."""
    opt_state, value = optimizer.init(params), _total(params)  # The loss would bring the model in.
    gradients = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, gradients)
    extras = {"value": value, "grad": gradients, "value_fn": _total}
    extras["grad_fn"] = lambda params, _: jax.grad(_total)(params)
    if not any(map(_is_sam, jax.tree.leaves(opt_state, _is_sam))):
        del extras["grad_fn"]
    while True:
        try:
            updates, opt_state = optimizer.update(gradients, opt_state, params, **extras)
            return optax.apply_updates(params, updates), opt_state
        except TypeError as error:  # A wrapper's signature does not tell what is inside it.
            unwanted = [n for n in extras if f"unexpected keyword argument {n!r}" in str(error)]
            if not unwanted:
                raise
            del extras[unwanted[0]]


def _is_sam(node: Any) -> bool:
    return isinstance(node, optax.contrib.SAMState)


def _total(tree: Any) -> jax.Array:
    floats = (a for a in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(a), jnp.floating))
    return sum((jnp.sum(a, dtype=jnp.float32) for a in floats), jnp.float32(0))
