"""Train a convolutional network on MNIST, or on pictures of your own, and keep the run."""

import dataclasses
from typing import Any, Literal

import purenet as pn
from experiments._classification import ClassifierSettings, classify
from experiments.recipes import CNN_RECIPES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(ClassifierSettings):
    recipe: Literal["pooled", "wide", "pooled-original", "sprint", "accurate"] = "pooled"
    """pooled: two blocks of convolution, pool and dropout; batch 128, 5 epochs.
    wide: two convolutions, a pool and two dense layers; batch 32, 2 epochs.
    pooled-original: pooled as rust-autograd has it, with a bias for every position.
    sprint: the least time to 99%; a small network, 1 epoch.
    accurate: BatchNorm, augmentation and averaged weights; 12 epochs."""


def train(settings: Settings, **run: Any) -> pn.Outcome:
    return classify(CNN_RECIPES[settings.recipe], settings, **run)


if __name__ == "__main__":
    pn.experiment(train)
