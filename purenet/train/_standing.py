"""Where a run stands: all that a checkpoint holds, and how an epoch's scores move it on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from purenet.core import Variables, leaves_by_path
from purenet.train._average import Average
from purenet.train._result import NonFiniteLossError, Result
from purenet.train._step import TrainState
from purenet.train._stop import Stop
from purenet.train._update import first_opt_state


@dataclasses.dataclass(kw_only=True)
class Ledger:
    """The part of a run's standing that JSON holds."""

    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    digests: list[str] = dataclasses.field(default_factory=list)
    """Of the weights after each epoch, where the run has a folder."""
    epoch_seconds: list[float] = dataclasses.field(default_factory=list)
    open_seconds: float = 0.0
    """Spent so far on the epoch under way."""
    compile_seconds: float = 0.0
    stage: int = 0
    turns: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None
    best_score: float | None = None
    mark: float | None = None
    """The score at the last improvement by more than `min_improvement`."""
    patience_from: int = 0
    reason: str | None = None
    """Why the stop rule has ended the run, if it has."""


@dataclasses.dataclass(kw_only=True)
class Standing:
    train_state: TrainState
    best: tuple[Variables, Variables] | None
    """With a stop rule: the best epoch's weights, and the starting ones until there is one."""
    open_values: np.ndarray
    """(steps, measures) of the epoch under way. Its length is the place in the data."""
    step_losses: list[np.ndarray] = dataclasses.field(default_factory=list)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)

    @property
    def epoch(self) -> int:
        """The epoch under way, from 1."""
        return len(self.ledger.history) + 1

    @property
    def weights(self) -> tuple[Variables, Variables]:
        return self.train_state.weights

    @property
    def steps_before(self) -> int:
        """The steps of all finished epochs."""
        return self.ledger.history[-1]["step"] if self.ledger.history else 0

    @property
    def steps(self) -> int:
        return self.steps_before + len(self.open_values)

    def goes_on(self, epochs: int | None) -> bool:
        return self.ledger.reason is None and (epochs is None or self.epoch <= epochs)

    def advance(self, train_state: TrainState, values: np.ndarray) -> None:
        """Takes in some more steps. values: (steps, measures), the loss first."""
        if (bad := np.flatnonzero(~np.isfinite(values[:, 0]))).size:
            step = self.steps + bad[0] + 1
            raise NonFiniteLossError(
                f"the loss is {values[bad[0], 0]} at step {step}, in epoch {self.epoch}; "
                "lower the learning rate, or look for NaN, huge values, and indices or lengths "
                "out of range in the data; pn.first_nan names the layer"
            )
        self.train_state = train_state
        self.open_values = np.concatenate([self.open_values, values])

    def means(self, sizes: np.ndarray) -> list[float]:
        """Of the epoch under way, over examples, so that a short batch weighs less."""
        sizes = sizes[: len(self.open_values)]
        return ((self.open_values * sizes[:, None]).sum(0) / sizes.sum()).tolist()

    def end_epoch(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        ledger = self.ledger
        ledger.history.append({"epoch": self.epoch, "step": self.steps, **entries})
        ledger.epoch_seconds.append(ledger.open_seconds)
        self.step_losses.append(self.open_values[:, 0].copy())
        self.open_values, ledger.open_seconds = self.open_values[:0], 0.0
        return ledger.history[-1]

    def judge(self, stop: Stop | None) -> str | None:
        """Keeps the best weights, and says whether the last epoch is a "target" or a "plateau"."""
        ledger, epoch = self.ledger, self.epoch - 1
        if stop is None or epoch % stop.every:
            return None
        score = self._last_score(stop)
        if stop.beats(score, ledger.best_score):
            self.best, ledger.best_epoch, ledger.best_score = self.weights, epoch, score
        if stop.beats(score, ledger.mark, stop.min_improvement):
            ledger.mark, ledger.patience_from = score, epoch
        if epoch < stop.min_epochs:
            return None
        if stop.is_reached(ledger.best_score):
            return "target"
        waited = stop.patience is not None and epoch - ledger.patience_from >= stop.patience
        return "plateau" if waited else None

    def turn(
        self, optimizer: optax.GradientTransformation, frozen: tuple[str, ...], reason: str
    ) -> None:
        """Goes back to the best weights and to the start of the epoch, with the next optimizer."""
        assert self.best is not None
        ledger, (params, state), average = self.ledger, self.best, self.train_state.average
        self.train_state = dataclasses.replace(
            self.train_state,
            params=params,
            state=state,
            opt_state=first_opt_state(optimizer, params, frozen),
            step=jnp.int32(self.steps_before),
            average=average and Average.starting(params, state, average.rate),
        )
        self.open_values = self.open_values[:0]
        ledger.stage, ledger.patience_from = ledger.stage + 1, self.epoch - 1
        ledger.turns.append({"stage": ledger.stage, "epoch": self.epoch, "reason": reason})

    def result(self, stop: Stop | None, start: tuple[Variables, Variables]) -> Result:
        ledger, (params, state), best_epoch = self.ledger, self.weights, None
        # A last epoch between two checks competes here and not in `judge`, so that a run which is
        # later given more epochs goes on as if it had always had them.
        if stop is not None and stop.beats(self._last_score(stop), ledger.best_score):
            best_epoch = self.epoch - 1
        elif self.best is not None and ledger.best_epoch is not None:
            (params, state), best_epoch = self.best, ledger.best_epoch
        # A bad gradient shows in the next step's loss, but the last step has no next.
        if found := blown_up(start, (params, state)):
            raise NonFiniteLossError(
                f"{found} after the last step, step {self.steps_before}, though the loss was "
                "finite; lower the learning rate, or look for a NaN gradient, such as that of a "
                "square root at 0"
            )
        return Result(
            params=params,
            state=state,
            history=ledger.history,
            step_losses=np.concatenate(self.step_losses),
            compile_seconds=ledger.compile_seconds,
            epoch_seconds=ledger.epoch_seconds,
            best_epoch=best_epoch,
            reason=ledger.reason or "epochs",
            turns=ledger.turns,
        )

    def _last_score(self, stop: Stop) -> float:
        return self.ledger.history[-1].get(f"validation_{stop.metric}", np.nan)


def blown_up(start: tuple[Variables, Variables], now: tuple[Variables, Variables]) -> str | None:
    """A clause on the first weight that has become NaN or infinite. A mask may start as -inf."""
    for before, after in zip(map(leaves_by_path, start), map(leaves_by_path, now), strict=True):
        for path, leaf in after.items():
            if jnp.issubdtype(leaf.dtype, jnp.inexact):
                values = np.asarray(leaf)
                if not (finite := np.isfinite(values)).all():
                    first = np.asarray(before[path])
                    kept = (values == first) | (np.isnan(values) & np.isnan(first))
                    if (~finite & ~kept).any():
                        return f"{path!r} holds infinity or NaN"
    return None
