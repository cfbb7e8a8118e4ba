"""What identifies a run: its settings, its data, and a digest of each traced program.

Closures cannot be compared, but their traces can. Nothing here is compiled.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from purenet import kernels, losses
from purenet.core import (
    Examples,
    Variables,
    as_paths,
    in_background,
    jaxprs,
    joined,
    key_from_seed,
    leaf_name,
    leaves_by_name,
    tree_sha256,
    weights_sha256,
    widened,
)
from purenet.data import augmented, changes_targets
from purenet.layers import Layer
from purenet.runs import (
    all_constants,
    as_json,
    data_digest,
    environment,
    fingerprint,
    last_environment,
    optax_constants,
    schedule_constants,
    total,
    trace,
    tracers,
    with_gradient,
)
from purenet.train._measures import Measured, made_up_score, with_stand_ins
from purenet.train._plan import Plan
from purenet.train._released import differs_from_released_model, model_as_released
from purenet.train._step import LoggedStep, Trainer
from purenet.train._update import without

_FOLDERS = jax.__path__[0], optax.__path__[0], Path(__file__).parents[1]
_LIBRARIES = tuple(os.path.join(folder, "") for folder in _FOLDERS)


class _Traced(NamedTuple):
    digest: str
    has_narrow_floats: bool = False
    """Whether the program computes with floats of 16 bits or fewer."""
    as_released: Callable[[], Any] | None = None
    """Traces the program in the form of which purenet 0.1 and 0.2 stored a digest."""


class Identity(NamedTuple):
    manifest: dict[str, Any]
    """The fields of the manifest that a resume compares. docs/formats.md describes them."""
    programs: dict[str, _Traced]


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
    """All processes call this, and the leader calls what it returns. None without a folder.

    `weights` are the first params and state. Unless `is_given`, the initializers made them.
    """
    if plan.options.run_dir is None:
        return None

    def digests() -> dict[str, str | None]:
        return {
            "starting_weights": weights_sha256(*weights) if is_given else None,
            "opt_state": None if opt_state is None else tree_sha256(opt_state),
        }

    # The digest of a split array takes all processes, which must ask in one order.
    given = in_background(digests, now=plan.devices.splits)

    def identity() -> Identity:
        settings: dict[str, Any] = {"frozen": sorted(as_paths(frozen))}
        if trainable is not None:
            settings["trainable"] = sorted(as_paths(trainable))
        settings["average"] = None if average is None else float(average)
        if trainer.micro_batch_size:
            settings["micro_batch_size"] = trainer.micro_batch_size
        if plan.devices.replicas:
            settings["replicas"] = plan.devices.replicas
        if parts := sorted(measured.parts.keys() - dict(trainer.measures).keys()):
            settings["parts"] = parts
        data = {"data": _pairs_digest(plan.examples), "validation": _pairs_digest(validation)}
        programs, inference = _model_programs(plan, trainer, _shapes(weights), is_given=is_given)
        for name, tally in measured.tallies.items():
            programs[f"score of {name}"] = _score_program(tally)
        for stage, optimizer in enumerate(optimizers, 1):
            name = f"optimizer {stage}" if is_ladder else "optimizer"
            programs[name] = _optimizer_program(optimizer, weights[0], trainer.frozen)
        return _identity(plan, settings | given.result(), data, programs, inference)

    return identity


def step_identity(
    plan: Plan, step: Callable[..., Any], carry: Any, names: Sequence[str]
) -> Callable[[], Identity]:
    """That of `train_loop`. `names` are those of the step's values."""

    def identity() -> Identity:
        data = {"data": data_digest(plan.examples, {"batch": plan.examples.shapes(1)})}
        program = trace(step, carry, plan.examples.shapes(plan.batch_rows), key_from_seed(0))[0]
        constants = schedule_constants(program) + optax_constants(program)
        programs = {"step": _traced(program, constants=constants, as_released=lambda: program)}
        settings = {"starting_carry": tree_sha256(carry), "values": sorted(names)}
        return _identity(plan, settings, data, programs)

    return identity


def _identity(
    plan: Plan,
    own_settings: Mapping[str, Any],
    data: Mapping[str, Future[dict[str, Any]] | None],
    programs: dict[str, _Traced],
    inference: dict[str, Any] | None = None,
) -> Identity:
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
        **own_settings,
    }
    manifest = {
        "settings": as_json(settings),
        "data": {name: digest and digest.result() for name, digest in data.items()},
        "programs": {name: program.digest for name, program in programs.items()},
        "inference": inference,
        "environment": environment(plan.devices.mesh, splits=plan.devices.splits),
    }
    return Identity(manifest, programs)


def _pairs_digest(examples: Examples | None) -> Future[dict[str, Any]] | None:
    if examples is None:
        return None
    inputs, targets = examples.shapes(1)
    return data_digest(examples, {"inputs": inputs, "targets": targets})


def _traced(
    *programs: Any,
    operands: Any = None,
    constants: Iterable[str] = (),
    as_released: Callable[[], Any] | None = None,
) -> _Traced:
    variables = (v for equation in jaxprs.equations(programs[0]) for v in equation.outvars)
    dtypes = {getattr(variable.aval, "dtype", bool) for variable in variables}
    is_narrow = any(jnp.issubdtype(t, jnp.floating) and jnp.finfo(t).bits < 32 for t in dtypes)
    digest = fingerprint(*programs, operands=operands, constants=constants)
    return _Traced(digest, is_narrow, as_released)


def _model_programs(
    plan: Plan, trainer: Trainer, weights: tuple[Variables, Variables], *, is_given: bool
) -> tuple[dict[str, _Traced], dict[str, Any]]:
    """Those of the augmentation, model, loss and metrics, and what `is_another_model` reads."""
    model, augment = trainer.model, trainer.augment
    found: dict[str, _Traced] = {}
    key, (inputs, targets) = key_from_seed(0), plan.examples.shapes(plan.batch_rows)
    trained = tuple(without(trainer.frozen, tree) for tree in weights)
    params, state = joined(jax.eval_shape(lambda t: jax.tree.map(widened, t), trained), weights)

    def training(params: Variables, state: Variables, key: jax.Array, inputs: Any) -> Any:
        return model.apply(params, state, inputs, train=True, key=key)

    def outputs_of(inputs: Any) -> Any:  # Only their shapes are read.
        shapes = jax.eval_shape(training, params, state, key, inputs)[0]
        return jax.tree.map(jnp.zeros_like, shapes)

    def with_targets(key: jax.Array, pair: Any) -> Any:
        return augmented(augment, key, pair, outputs_of)

    if changes_targets(augment):
        program, (inputs, targets) = trace(with_targets, key, (inputs, targets))
        found["augment"] = _traced(program)
    elif augment is not None:
        program, inputs = trace(augment, key, inputs)
        found["augment"] = _traced(program)

    forward, (outputs, _) = trace(training, params, state, key, inputs)
    programs = [forward, inference := _inference_digest(model, (params, state), inputs)]
    if _has_own_derivatives(forward):
        programs.append(trace(with_gradient(training), params, state, key, inputs)[0])
    if not is_given:
        programs.append(trace(model.init, key, inputs)[0])
    # No loss shows a change in some settings, such as BatchNorm's momentum.
    floats = [
        f"{item:.6g}" for item in _description(model) if isinstance(item, float | np.floating)
    ]
    found["model"] = _traced(
        *programs,
        operands=inputs,
        constants=schedule_constants(forward) + floats,
        as_released=functools.partial(model_as_released, model, inputs),
    )
    for name, measure in with_stand_ins(trainer.measures, params):
        if name == "loss":
            found[name] = _traced(trace(with_gradient(measure), outputs, targets)[0])
        else:
            found[f"metric {name}"] = _traced(trace(measure, outputs, targets)[0])
    moving, number = without(trainer.frozen, params), jax.ShapeDtypeStruct((), jnp.int32)
    for name, function in trainer.log:
        found[f"log {name}"] = _traced(
            trace(function, LoggedStep(number, params, moving, moving))[0]
        )
    leaves = leaves_by_name({"inputs": inputs})
    types = {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items()}
    return found, {"inputs": types, "program": inference, "layers": _layers_digest(model)}


def _score_program(tally: losses.Tally) -> _Traced:
    """A tally's score is Python for the host, which no trace shows. So this hashes one result."""
    score = made_up_score(tally)
    text = "" if score is None else " ".join(f"{value:.6g}" for value in np.ravel(score))
    return _Traced(hashlib.sha256(text.encode()).hexdigest())


def _optimizer_program(
    optimizer: optax.GradientTransformation, params: Variables, frozen: tuple[str, ...]
) -> _Traced:
    params = jax.eval_shape(lambda tree: tree, params)  # The run must not keep the values.
    update, trained = functools.partial(_first_update, optimizer), without(frozen, params)

    def of_all_weights() -> Any:
        return trace(update, params, params)[0]

    program = None
    if frozen:
        with contextlib.suppress(Exception):  # It may have a label or a mask for every weight.
            program = trace(update, trained, trained)[0]
    program = program or of_all_weights()
    constants = all_constants(program)
    return _traced(program, operands=trained, constants=constants, as_released=of_all_weights)


def is_another_model(manifest: Mapping[str, Any], model: Layer, weights: Any, inputs: Any) -> bool:
    """Whether `model` is known to differ from the run's. `inputs` gives their structure."""
    if "model" not in manifest.get("programs", {}):
        return False
    if not (stored := manifest.get("inference")):
        data = manifest["data"]["data"]
        shapes = _as_stored(inputs, data, min(manifest["settings"]["batch_size"], data["examples"]))
        return differs_from_released_model(manifest, model, weights, shapes)
    shapes = _as_stored(inputs, stored["inputs"])
    if _inference_digest(model, _shapes(weights), shapes) == stored["program"]:
        return False
    traces_alike = tracers().items() <= last_environment(manifest).items()
    return traces_alike or _layers_digest(model) != stored["layers"]


def _as_stored(inputs: Any, types: Mapping[str, str], *rows: int) -> Any:
    """The inputs with the shapes and dtypes that a manifest has. One example's need `rows`."""

    def stored(path: Any, leaf: Any) -> Any:
        dtype, bracket, sizes = types.get(leaf_name(path), "").partition("[")
        if not dtype:
            return leaf
        return jax.ShapeDtypeStruct((*rows, *json.loads(bracket + sizes)), jnp.dtype(dtype))

    return jax.tree.map_with_path(stored, {"inputs": inputs})["inputs"]


def _inference_digest(model: Layer, weights: Any, inputs: Any) -> str:
    def outputs(weights: Any, key: Any, inputs: Any) -> Any:
        return model.apply(weights[0], weights[1], inputs, train=False, key=key)[0]

    return fingerprint(trace(outputs, weights, key_from_seed(0), inputs)[0])


def _layers_digest(model: Layer) -> str:
    return hashlib.sha256("\n".join(map(str, _description(model))).encode()).hexdigest()


def _description(value: Any) -> Iterator[Any]:
    """What the user wrote to make a model, which no upgrade changes. Defaults are left out."""
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        yield value.kind if isinstance(value, Layer) else type(value).__name__
        yield from _names_in(getattr(value, "forward", None))
        # A field that is not compared, such as where a model came from, decides no output.
        for field in (field for field in dataclasses.fields(value) if field.compare):
            setting = list(_description(getattr(value, field.name, None)))
            if setting != list(_description(field.default)):
                yield from (field.name, *setting)
    elif isinstance(value, tuple | list):
        yield len(value)
        yield from (item for inner in value for item in _description(inner))
    elif isinstance(value, functools.partial):
        yield from _description((value.func, value.args, sorted(value.keywords.items())))
    elif isinstance(value, int | float | np.number):
        yield value
    elif isinstance(value, str | np.generic | np.dtype | enum.Enum):
        yield str(value)
    else:
        yield getattr(value, "__name__", type(value).__name__)
        yield from _names_in(value)


def _names_in(function: Any) -> list[str]:
    """The functions, attributes and floats that a function names, unless it is a library's."""
    code = getattr(function, "__code__", None)
    if not code or code.co_filename.startswith(_LIBRARIES):
        return []
    return sorted([*code.co_names, *(str(c) for c in code.co_consts if isinstance(c, float))])


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _has_own_derivatives(program: Any) -> bool:
    """A derivative rule of the user's own shows only in the gradient, which is slow to trace."""
    for equation in jaxprs.equations(program):
        if equation.primitive.name == "custom_jvp_call":
            parts = *jaxprs.bodies(equation), equation.params.get("jvp_jaxpr_fun")
            origins = (getattr(part, "debug_info", None) for part in parts)
            if not all(o and (o.func_filename or "").startswith(_LIBRARIES) for o in origins):
                return True
        elif equation.primitive.name.startswith("custom_vjp"):
            return True
    return False


def _first_update(optimizer: Any, params: Variables, gradients: Variables) -> Any:
    """Stored runs hold the digest of this trace. So it shares no code with the real step."""
    opt_state, value = optimizer.init(params), total(params)  # The loss would bring the model in.
    gradients = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, gradients)
    extras = {"value": value, "grad": gradients, "value_fn": total}
    extras["grad_fn"] = lambda params, _: jax.grad(total)(params)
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
