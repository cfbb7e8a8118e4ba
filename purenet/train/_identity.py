"""What identifies a run: its settings, its data, and a digest of each traced program.

Closures cannot be compared, but their traces can. Nothing here is compiled.
"""

import dataclasses
import enum
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from purenet.train._update import Optimizer, stages, without

_FOLDERS = jax.__path__[0], optax.__path__[0], Path(__file__).parents[1]
_LIBRARIES = tuple(os.path.join(folder, "") for folder in _FOLDERS)


class Identity:
    """Its `manifest` has the fields that a resume compares. docs/formats.md describes them."""

    def __init__(self, plan: Plan) -> None:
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
        self.manifest: dict[str, Any] = {
            "settings": as_json(settings),
            "data": {},
            "programs": {},
            "inference": None,
            "environment": environment(plan.devices.mesh, splits=plan.devices.splits),
        }
        self.has_narrow_floats = False
        """Whether a program computes with floats of 16 bits or fewer."""
        self.as_released: dict[str, Callable[[], Any]] = {}
        """By name, what traces a program in the form of which purenet 0.1 and 0.2 had a digest."""

    def add(
        self, name: str, *programs: Any, operands: Any = None, constants: Iterable[str] = ()
    ) -> None:
        """Notes the `fingerprint` of these programs."""
        digest = fingerprint(*programs, operands=operands, constants=constants)
        self.manifest["programs"][name] = digest
        variables = (v for equation in jaxprs.equations(programs[0]) for v in equation.outvars)
        for dtype in {getattr(variable.aval, "dtype", bool) for variable in variables}:
            if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32:
                self.has_narrow_floats = True


def step_identity(
    plan: Plan, step: Callable[..., Any], carry: Any, names: Sequence[str]
) -> Identity:
    """That of `train_loop`. `names` are those of the step's values."""
    data = data_digest(plan.examples, pairs=False)
    identity = Identity(plan)
    program = trace(step, carry, plan.examples.shapes(plan.batch_rows), key_from_seed(0))[0]
    identity.add("step", program, constants=schedule_constants(program) + optax_constants(program))
    identity.as_released["step"] = lambda: program
    identity.manifest["settings"] |= {"starting_carry": tree_sha256(carry), "values": sorted(names)}
    identity.manifest["data"] = {"data": data.result()}
    return identity


def fit_identity(
    plan: Plan,
    trainer: Trainer,
    optimizer: Optimizer | Sequence[Optimizer],
    validation: Examples | None,
    measured: Measured,
    start: tuple[Variables, Variables, optax.OptState | None],
) -> Callable[[], Identity] | None:
    """All processes call this, and the leader calls what it returns. None without a folder.

    `start` has the first params and state, and the `opt_state` if one was given.
    """
    options: Any = plan.options  # A `FitOptions`.
    if options.run_dir is None:
        return None
    params, state, opt_state = start
    weights = params, state
    is_given = options.params is not None or options.state is not None

    def digests() -> dict[str, str | None]:
        return {
            "starting_weights": weights_sha256(*weights) if is_given else None,
            "opt_state": None if opt_state is None else tree_sha256(opt_state),
        }

    # The digest of a split array takes all processes, which must ask in one order.
    given = in_background(digests, now=plan.devices.splits)

    def describe() -> Identity:
        sets = {"data": plan.examples, "validation": validation}
        data = {name: data_digest(each, pairs=True) for name, each in sets.items() if each}
        identity = Identity(plan)
        _add_model(identity, plan, trainer, _shapes(weights), with_init=not is_given)
        # A tally's score is Python for the host, which no trace shows. So one result is hashed.
        for name, tally in measured.tallies.items():
            score = made_up_score(tally)
            text = "" if score is None else " ".join(f"{value:.6g}" for value in np.ravel(score))
            identity.manifest["programs"][f"score of {name}"] = _sha256(text)
        optimizers = stages(optimizer)
        is_ladder = optimizers is optimizer
        for number, stage in enumerate(optimizers, 1):
            name = f"optimizer {number}" if is_ladder else "optimizer"
            _add_optimizer(identity, name, stage, params, trainer.frozen)
        settings: dict[str, Any] = {"frozen": sorted(as_paths(options.frozen))}
        if options.trainable is not None:
            settings["trainable"] = sorted(as_paths(options.trainable))
        settings["average"] = None if options.average is None else float(options.average)
        optional = {  # Only those that are set are stored, as earlier runs have none of them.
            "micro_batch_size": trainer.micro_batch_size,
            "replicas": plan.devices.replicas,
            "parts": sorted(measured.parts.keys() - dict(trainer.measures).keys()),
        }
        settings |= {name: value for name, value in optional.items() if value}
        identity.manifest["settings"] |= settings | given.result()
        identity.manifest["data"] = {n: data[n].result() if n in data else None for n in sets}
        return identity

    return describe


def _add_model(
    identity: Identity,
    plan: Plan,
    trainer: Trainer,
    weights: tuple[Variables, Variables],
    *,
    with_init: bool,
) -> None:
    """Adds the augmentation, model, loss, metrics and logs, and what `is_another_model` reads."""
    model, augment = trainer.model, trainer.augment
    key = key_from_seed(0)
    inputs, targets = plan.examples.shapes(plan.batch_rows)
    trained = tuple(without(trainer.frozen, tree) for tree in weights)
    params, state = joined(jax.eval_shape(lambda t: jax.tree.map(widened, t), trained), weights)

    def training(params: Variables, state: Variables, key: jax.Array, inputs: Any) -> Any:
        return model.apply(params, state, inputs, train=True, key=key)

    def outputs_of(inputs: Any) -> Any:  # Only their shapes are read.
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(training, params, state, key, inputs)[0])

    if changes_targets(augment):
        program, (inputs, targets) = trace(
            lambda key, pair: augmented(augment, key, pair, outputs_of), key, (inputs, targets)
        )
        identity.add("augment", program)
    elif augment is not None:
        program, inputs = trace(augment, key, inputs)
        identity.add("augment", program)

    forward, (outputs, _) = trace(training, params, state, key, inputs)
    programs = [forward, inference := _inference_digest(model, (params, state), inputs)]
    if _has_own_derivatives(forward):
        programs.append(trace(with_gradient(training), params, state, key, inputs)[0])
    if with_init:
        programs.append(trace(model.init, key, inputs)[0])
    # No loss shows a change in some settings, such as BatchNorm's momentum.
    floats = [f"{x:.6g}" for x in _description(model) if isinstance(x, float | np.floating)]
    constants = schedule_constants(forward) + floats
    identity.add("model", *programs, operands=inputs, constants=constants)
    identity.as_released["model"] = functools.partial(model_as_released, model, inputs)
    for name, measure in with_stand_ins(trainer.measures, params):
        if name == "loss":
            identity.add(name, trace(with_gradient(measure), outputs, targets)[0])
        else:
            identity.add(f"metric {name}", trace(measure, outputs, targets)[0])
    number: Any = jax.ShapeDtypeStruct((), jnp.int32)
    moving = without(trainer.frozen, params)
    logged = LoggedStep(number, params, moving, moving)
    for name, function in trainer.log:
        identity.add(f"log {name}", trace(function, logged)[0])
    leaves = leaves_by_name({"inputs": inputs})
    types = {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items()}
    layers = _layers_digest(model)
    identity.manifest["inference"] = {"inputs": types, "program": inference, "layers": layers}


def _add_optimizer(
    identity: Identity, name: str, optimizer: Optimizer, params: Variables, frozen: tuple[str, ...]
) -> None:
    params = jax.eval_shape(lambda tree: tree, params)  # The run must not keep the values.
    update = functools.partial(_first_update, optimizer)
    trained = without(frozen, params)
    identity.as_released[name] = lambda: trace(update, params, params)[0]
    try:
        program = trace(update, trained, trained)[0]
    except Exception:  # It may have a label or a mask for each frozen weight too.
        program = identity.as_released[name]()
    identity.add(name, program, operands=trained, constants=all_constants(program))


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
    return _sha256("\n".join(map(str, _description(model))))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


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
    if any(map(_is_sam, jax.tree.leaves(opt_state, _is_sam))):
        extras["grad_fn"] = lambda params, _: jax.grad(total)(params)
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
