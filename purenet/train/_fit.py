"""`fit`: the loop over epochs."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from purenet.layers import Layer
from purenet.layers._checks import check_count
from purenet.layers._layer import as_layer
from purenet.layers._variables import Variables, leaves_by_path
from purenet.train._device_loop import Task, steps_in_a_lap
from purenet.train._epoch import EpochRunner, NonFiniteLossError
from purenet.train._examples import count_pairs, shapes_at
from purenet.train._inference import mean_measures
from purenet.train._measures import Measure, Measures, check_targets, named_measures
from purenet.train._order import in_blocks, shuffled
from purenet.train._progress import Progress
from purenet.train._step import TrainState, init_train_state


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """What `fit` returns. All but the times repeats bit for bit."""

    params: Variables = dataclasses.field(repr=False)
    state: Variables = dataclasses.field(repr=False)
    history: list[dict[str, Any]]
    """A dict an epoch: `epoch`, `step`, `loss`, each metric, and `validation_loss` and so on."""
    step_losses: np.ndarray = dataclasses.field(repr=False)
    """The loss of every batch, in order."""
    compile_seconds: float
    """Wall time of tracing and compiling the training step."""
    epoch_seconds: list[float]
    """Wall time of each epoch: shuffling and steps, without compilation or validation."""

    @property
    def train_seconds(self) -> float:
        """Wall time of all epochs."""
        return sum(self.epoch_seconds)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EpochEnd:
    """What `on_epoch` receives. It stays valid after the call."""

    record: dict[str, Any]
    """This epoch's entry in the history."""
    train_state: TrainState = dataclasses.field(repr=False)
    seconds: float
    """This epoch's entry in `Result.epoch_seconds`."""


def fit(
    model: Layer,
    loss: Measure,
    optimizer: optax.GradientTransformation,
    data: tuple[Any, Any],
    *,
    batch_size: int,
    epochs: int,
    seed: int = 0,
    validation: tuple[Any, Any] | None = None,
    metrics: Mapping[str, Measure] | None = None,
    params: Variables | None = None,
    state: Variables | None = None,
    shuffle: bool = True,
    drop_remainder: bool = False,
    on_epoch: Callable[[EpochEnd], object] | None = None,
    progress: bool | None = None,
    deterministic: bool = True,
    cuda_graph: bool = False,
    steps_per_dispatch: int | None = None,
) -> Result:
    """Trains `model` on `data = (inputs, targets)`. The caller's arrays are never changed.

        result = pn.fit(model, pn.losses.cross_entropy, optax.adam(1e-3), data.train,
                        batch_size=128, epochs=5)

    Args:
        loss: `f(outputs, targets)` with a value for each example; `metrics` names more of these.
        seed: in [0, 2**32). It decides the weights, the order of examples and dropout.
        validation: `(inputs, targets)` to evaluate after each epoch.
        params: weights to start from, in place of the seed's; `state` likewise.
        drop_remainder: leave out the short last batch, which otherwise runs at its own shape.
        on_epoch: called with an `EpochEnd` after each epoch's validation.
        progress: True shows a bar on a terminal and plain lines elsewhere, None only the bar,
            False nothing.
        deterministic: on a GPU, compile with XLA's determinism option.
        cuda_graph: on a GPU, make each dispatch one CUDA graph. It has been compiled, never run.
        steps_per_dispatch: by default about a second's worth. It never changes the result.

    Raises:
        NonFiniteLossError: a batch's loss was NaN or infinite, or the last step left NaN weights.
    """
    model, measures = as_layer(model), _loss_and_metrics(loss, metrics)
    count = count_pairs("data", data)
    _check_sizes(count, batch_size, epochs, steps_per_dispatch, drop_remainder)
    example = shapes_at(data[0], min(batch_size, count))
    train_state = init_train_state(model, optimizer, example, seed=seed, params=params, state=state)
    for what, pair in (("data", data), ("validation", validation)):
        if pair is not None:
            count_pairs(what, pair)
            weights = train_state.params, train_state.state
            check_targets(what, model, *weights, pair, measures, batch_size)

    blocks = in_blocks(np.arange(count), batch_size, drop_remainder=drop_remainder)
    lap = steps_in_a_lap(jax.default_backend(), cuda_graph=cuda_graph)
    history, step_losses, epoch_seconds = [], [], []
    with Progress(progress, epochs=epochs, blocks=blocks) as display:
        display.compiling()
        runner = EpochRunner(
            Task(model, optimizer, measures, lap),
            train_state,
            data,
            blocks,
            deterministic=deterministic,
            cuda_graph=cuda_graph,
            steps_per_dispatch=steps_per_dispatch,
        )
        for epoch in range(1, epochs + 1):
            display.start_epoch(epoch)
            started = time.perf_counter()
            if shuffle:
                order = shuffled(count, seed=seed, epoch=epoch)
                blocks = in_blocks(order, batch_size, drop_remainder=drop_remainder)
            train_state, steps = runner.run(train_state, blocks, epoch, display.advance)
            seconds = time.perf_counter() - started

            scores = dict(zip(dict(measures), steps.means(), strict=True))
            if validation is not None:
                display.validating()
                weights = train_state.params, train_state.state
                means = mean_measures(
                    model, *weights, validation, measures, batch_size, deterministic
                )
                scores |= {f"validation_{name}": mean for name, mean in means.items()}
            display.end_epoch(scores, seconds)

            record = {"epoch": epoch, "step": int(train_state.step), **scores}
            history.append(record)
            step_losses.append(steps.values[:, 0])
            epoch_seconds.append(seconds)
            if on_epoch is not None:
                on_epoch(EpochEnd(record=dict(record), train_state=train_state, seconds=seconds))

    _check_last_update(train_state)
    return Result(
        params=train_state.params,
        state=train_state.state,
        history=history,
        step_losses=np.concatenate(step_losses),
        compile_seconds=runner.compile_seconds,
        epoch_seconds=epoch_seconds,
    )


def _loss_and_metrics(loss: Measure, metrics: Mapping[str, Measure] | None) -> Measures:
    measures = named_measures(metrics)
    for name, _ in measures:
        if name in ("epoch", "step", "loss") or name.startswith("validation_"):
            raise ValueError(f"a metric cannot be named {name!r}, which history uses; rename it")
    return named_measures({"loss": loss}) + measures


def _check_sizes(
    count: int, batch_size: int, epochs: int, steps_per_dispatch: int | None, drop_remainder: bool
) -> None:
    check_count("batch_size", batch_size)
    check_count("epochs", epochs)
    if steps_per_dispatch is not None:
        check_count("steps_per_dispatch", steps_per_dispatch)
    if drop_remainder and count < batch_size:
        raise ValueError(
            f"drop_remainder would drop all {count} examples at batch_size {batch_size}; "
            "lower batch_size"
        )


def _check_last_update(train_state: TrainState) -> None:
    """A NaN gradient shows in the next step's loss, but the last step has no next."""
    for path, leaf in leaves_by_path(train_state.params).items():
        if np.isnan(np.asarray(leaf)).any():
            raise NonFiniteLossError(
                f"{path!r} holds NaN after the last step, step {train_state.step}, though the "
                "loss was finite; look for a NaN gradient, such as that of a square root at 0"
            )
