"""`Task`: what the loop needs to know of the thing that it trains."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from purenet.core import joined
from purenet.runs import Identity
from purenet.train._device_loop import Step


class Task(abc.ABC):
    """`fit` makes one of a model and its optimizers, and `train_loop` of the user's step."""

    start: Any
    """The state before the first step: a pytree with the fields `step` and `key`."""
    step: Step
    losses: tuple[str, ...]
    """The first of the step's names. They must stay finite, and each step's values are kept."""
    ladder = 0
    """The number of stages, if there is a ladder."""
    shows_state = False
    """Whether `validation` hands the state to the user's code, which may keep it."""
    frozen_weights: Mapping[str, Any] = {}
    """By the state's fields, the leaves that never change. The state has None in their place."""
    frozen_on_devices: Mapping[str, Any] = {}

    @abc.abstractmethod
    def weights(self, state: Any) -> dict[str, Any]:
        """The part of a state that is the run's result, without the frozen weights."""

    @abc.abstractmethod
    def validation(self, state: Any, between: Callable[[], None]) -> dict[str, Any]:
        """The scores, if there are any. It may call `between` where it can be interrupted."""

    @abc.abstractmethod
    def identity(self, settings: dict[str, Any], environment: dict[str, Any]) -> Identity:
        """With what it adds to the plan's `settings`."""

    def means(self, values: np.ndarray, sizes: np.ndarray) -> dict[str, float]:
        """Over examples, so that a short batch weighs less. values: (steps, names)."""
        means = (values * sizes[:, None]).sum(0) / sizes.sum()
        return dict(zip(self.step.names, means.tolist(), strict=True))

    def given_sha256(self) -> dict[str, Any]:
        """More settings: digests of the caller's arrays, which all processes compute together."""
        return {}

    def stored_values(self, step_values: dict[str, np.ndarray]) -> dict[str, Any]:
        """As step_losses.safetensors holds them."""
        return {"step_values": step_values}

    def freeze(self, weights: Mapping[str, Any]) -> None:
        self.frozen_weights, self.frozen_on_devices = weights, self.step.devices.placed(weights)

    def whole(self, weights: dict[str, Any]) -> dict[str, Any]:
        return joined(weights, self.frozen_weights) if self.frozen_weights else weights

    def forget_start(self) -> None:
        """Lets go of the first state, once the loop has it."""
        del self.start

    def step_at(self, stage: int) -> Step:
        return self.step

    def restarted(self, state: Any, weights: dict[str, Any], step: int, stage: int) -> Any:
        """The state with which a later stage of the ladder begins."""
        return dataclasses.replace(state, **weights, step=jnp.int32(step))

    def shown(self, state: Any) -> dict[str, Any]:
        """The fields of `EpochEnd` that hold the state."""
        return self.weights(state)

    def beside(self, state: Any) -> Any:
        """What else of the best record's state the result needs."""
        return None

    def check_best(self, weights: dict[str, Any], score: float) -> None:  # noqa: B027
        """On a resume: raises if the stop rule's score would now be another for these weights."""
