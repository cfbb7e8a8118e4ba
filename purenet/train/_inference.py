"""`evaluate` and `predict`. Both send one batch at a time to the device, so memory stays flat."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from purenet.core import (
    Examples,
    Program,
    Variables,
    as_examples,
    as_inputs,
    away_from_other_meshes,
    check_count,
    check_precision,
    check_untraced,
    count_examples,
    fold_names,
    for_device,
    key_from_seed,
    slices,
    traced_anew,
)
from purenet.layers import Layer, as_layer, infer
from purenet.losses import slicing
from purenet.train._checks import Forward, checked_targets
from purenet.train._device_loop import program
from purenet.train._devices import Devices, examples_off_mesh
from purenet.train._measures import (
    Measure,
    Measured,
    Measures,
    bound,
    measured,
    named_measures,
    set_scores,
    with_stand_ins,
)
from purenet.train._start import Pair

_Number = int | np.uint32 | jax.Array


def evaluate(
    model: Layer,
    params: Variables,
    data: Any,
    *,
    metrics: Mapping[str, Measure],
    state: Variables | None = None,
    batch_size: int = 256,
    seed: int | None = None,
    deterministic: bool = True,
) -> dict[str, Any]:
    """Each metric over all of `data`, at inference: a float, or an array as a confusion matrix is.

        pn.evaluate(model, params, data.test, metrics={"accuracy": pn.losses.accuracy})

    Args:
        data: `(inputs, targets)`, or a source of such pairs as in `fit`.
        metrics: functions `f(outputs, targets)` by name. A loss is a metric too. One may take
            `params`, and with `seed` a `key`, which is another for each batch.
        params, state, batch_size, seed, deterministic: as in `predict`.
    """
    check_untraced("evaluate", (params, state, data))
    check_count("batch_size", batch_size)
    if not metrics:
        raise ValueError("metrics is empty; pass one such as {'accuracy': pn.losses.accuracy}")
    model, measures = as_layer(model), named_measures(metrics)
    weights = _weights(params, state)
    scorer = Scorer(model, measures, Devices.holding(weights), batch_size, seed, deterministic)
    examples = examples_off_mesh(as_examples("data", data))
    with away_from_other_meshes(weights):
        return scorer.scores(weights, scorer.checked(weights, examples)[0])


def predict(
    model: Layer,
    params: Variables,
    inputs: Any,
    *,
    state: Variables | None = None,
    batch_size: int = 256,
    seed: int | None = None,
    deterministic: bool = True,
) -> Any:
    """The model's outputs at inference, as NumPy arrays: logits stay logits.

    Args:
        params: the weights. A leaf that the model lacks is refused.
        inputs: a pytree of arrays, or a source as in `fit`, whose items may lack their targets.
            A pair is an input and its target, so an input of two arrays is `((x, length), None)`.
        state: the model's state, such as BatchNorm's statistics, if it has any.
        batch_size: how many examples go to the device at once.
        seed: for a model that draws at inference. Each batch has a key of its own, so the draws
            follow from the seed and `batch_size`.
        deterministic: on a GPU, compile with XLA's determinism option.

    Raises:
        ValueError: an output is NaN, which would pass for class 0 in an `argmax`.
    """
    check_untraced("predict", (params, state, inputs))
    check_count("batch_size", batch_size)
    model, weights = as_layer(model), _weights(params, state)
    examples = examples_off_mesh(as_inputs("inputs", inputs))
    function = functools.partial(_outputs, model, Devices.holding(weights))
    forward = program(function, deterministic=deterministic)
    key = _key(seed)
    outputs = None
    with away_from_other_meshes(weights):
        use = functools.partial(_inferred, model, key, weights)
        check_precision(examples, use, min(batch_size, examples.count))
        for rows in slices(examples.count, batch_size):
            batch = examples.read(rows)
            found = jax.device_get(forward(key, np.uint32(rows.start), weights, batch))
            if (row := _first_nan(found)) is not None:
                where = f"example {rows.start + row}"
                _raise_the_cause(model, _batch_key(key, rows.start), weights, batch, where)
                raise ValueError(
                    f"the model gives NaN for {where}; look for NaN or huge values in its inputs "
                    "and in the weights; pn.first_nan names the layer"
                )
            if outputs is None:
                outputs = jax.tree.map(
                    lambda a: np.empty((examples.count, *a.shape[1:]), a.dtype), found
                )
            for whole, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(found), strict=True):
                whole[rows] = part
    return outputs


@dataclasses.dataclass(frozen=True)
class Scorer:
    """`evaluate`, for many calls. It traces the model only once."""

    model: Layer
    measures: Measures
    devices: Devices
    batch_size: int
    seed: int | None
    deterministic: bool

    @functools.cached_property
    def _seed_key(self) -> jax.Array | None:
        return _key(self.seed)

    @functools.cached_property
    def _program(self) -> Program:
        function = functools.partial(_measured, self.model, self.measures, self.devices)
        return program(function, deterministic=self.deterministic)

    def checked(self, weights: Pair, examples: Examples) -> tuple[Examples, Measured]:
        """Gives the examples to score, and the shapes of the measures' values."""
        rows, key = min(self.batch_size, examples.count), self._seed_key
        outputs = functools.partial(_inferred, self.model, key)
        forward = Forward(outputs, weights, *examples.shapes(rows))
        stand_ins = with_stand_ins(self.measures, weights[0])
        examples, shapes, _ = checked_targets(examples, stand_ins, forward, None, None)
        use = functools.partial(_measured, self.model, self.measures, Devices(), key, 0, weights)
        check_precision(examples, use, rows)
        return examples, shapes

    def scores(
        self, weights: Pair, examples: Examples, between: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        """It calls `between` after each batch."""
        devices, key = self.devices, self._seed_key
        placed, placed_key = devices.device_put((weights, key))

        def batches() -> Iterator[Measured]:
            has_nan = False
            for rows in slices(examples.count, self.batch_size):
                first, size = np.uint32(rows.start), rows.stop - rows.start
                share = devices.local_slice(size)
                batch = examples.read(slice(rows.start + share.start, rows.start + share.stop))
                batch = devices.shard_batch(batch, size, axis=0)
                found = jax.device_get(self._program(placed_key, first, placed, batch))
                if not has_nan and (row := _first_nan(found.parts)) is not None:
                    has_nan = True
                    where = f"in {examples.what}, example {rows.start + row}"
                    local, inputs = devices.to_default_device(weights), examples.read(rows)[0]
                    _raise_the_cause(self.model, _batch_key(key, first), local, inputs, where)
                yield found
                between()

        return set_scores(examples.what, dict(self.measures), batches())


def _weights(params: Variables, state: Variables | None) -> Pair:
    weights = for_device("params", params), for_device("state", state)
    return Devices.holding(weights).device_put(weights)


def _key(seed: int | None) -> jax.Array | None:
    return None if seed is None else key_from_seed(seed)


def _batch_key(key: jax.Array | None, first: _Number) -> jax.Array | None:
    """The key of the batch that begins with example number `first`."""
    return None if key is None else jax.random.fold_in(fold_names(key, "/inference"), first)


def _inferred(model: Layer, key: jax.Array | None, weights: Pair, inputs: Any) -> Any:
    try:
        return infer(model, *weights, inputs, key)[0]
    except ValueError as error:
        if key is not None:
            raise
        try:  # If it runs with a key, the key was all that it lacked.
            traced_anew(infer, model, *weights, inputs, key_from_seed(0))
        except ValueError:
            raise error from error.__cause__
        raise ValueError("the model draws at inference; pass seed=, such as seed=0") from error


def _outputs(
    model: Layer,
    devices: Devices,
    key: jax.Array | None,
    first: _Number,
    weights: Pair,
    inputs: Any,
) -> Any:
    outputs = _inferred(model, _batch_key(key, first), weights, inputs)
    count = count_examples("inputs", inputs)
    for leaf in jax.tree.leaves(outputs):
        if np.shape(leaf)[:1] != (count,):
            raise ValueError(
                f"predict needs outputs with the batch ({count}) first, got shape "
                f"{np.shape(leaf)}; call the model itself for other outputs"
            )
    return devices.constrain_replicated(outputs)


@slicing()
def _measured(
    model: Layer,
    measures: Measures,
    devices: Devices,
    key: jax.Array | None,
    first: _Number,
    weights: Pair,
    batch: Any,
) -> Measured:
    key, count = _batch_key(key, first), count_examples("data", batch)
    with devices.batch_axis(batch):
        outputs = _inferred(model, key, weights, batch[0])
    found = measured(bound(measures, weights[0], key), outputs, batch[1], count)
    return devices.constrain_replicated(found)


def _first_nan(outputs: Any) -> int | None:
    leaves = (leaf for leaf in jax.tree.leaves(outputs) if leaf.size)
    rows = (np.flatnonzero((a != a).reshape(len(a), -1).any(1)) for a in leaves)
    return min((int(found[0]) for found in rows if found.size), default=None)


def _raise_the_cause(
    model: Layer, key: jax.Array | None, weights: Pair, inputs: Any, where: str
) -> None:
    """Outside `jit`, a layer raises for an index or a length that is out of range."""
    try:
        _inferred(model, key, weights, inputs)
    except ValueError as error:
        error.args = (f"{error} ({where} is the first to give NaN)",)
        raise
