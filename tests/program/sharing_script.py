"""Trains two numbers, with settings that hold secrets and choices."""

import dataclasses
import enum
from pathlib import Path
from typing import Literal, NewType

import numpy as np
import optax

import purenet as pn

MODEL, DATA = pn.Bias(), (np.float32([[0, 1], [0, 1]]), np.int32([0, 1]))
User = NewType("User", str)


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


@dataclasses.dataclass(frozen=True)
class Hub:
    api_key: str = ""
    user: User = User("ada")
    side: Literal[Side.LEFT, Side.RIGHT] = Side.LEFT
    cache: Literal["auto", "off"] | Path = "auto"


@dataclasses.dataclass(frozen=True)
class Settings:
    source: str = "here"
    mirror: Path | None = None
    token: str = ""
    hub: Hub = Hub()
    max_tokens: int = 7
    tokenizer: str = "gpt2"
    act: Literal["relu", "gelu"] = "relu"
    norm: Literal["layer", "batch"] | None = "batch"
    bits: Literal[-1, 8, 16] = 16
    epochs: int = 1


def train(settings: Settings, **run):
    assert isinstance(settings.hub.side, Side)
    options = {"batch_size": 2, "epochs": settings.epochs}
    result = pn.fit(MODEL, pn.losses.cross_entropy, optax.sgd(1), DATA, **options, **run)
    lengths = list(map(len, (settings.source, settings.token, settings.hub.api_key)))
    return pn.Outcome(result, details={"data": settings.source, "lengths": lengths})


if __name__ == "__main__":
    pn.experiment(train)
