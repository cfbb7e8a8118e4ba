"""Train a convolutional network on MNIST, or on pictures of your own, and keep the run."""

import dataclasses
from pathlib import Path
from typing import Literal

from experiments import _command, _runner
from experiments._classification import Classification
from experiments._data_options import DataOptions
from experiments.recipes import CNN_RECIPES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(DataOptions):
    recipe: Literal["pooled", "wide", "pooled-original", "sprint", "accurate"] = "pooled"
    """pooled: two blocks of convolution, pool and dropout; batch 128, 5 epochs.
    wide: two convolutions, a pool and two dense layers; batch 32, 2 epochs.
    pooled-original: pooled as rust-autograd has it, with a bias for every position.
    sprint: the least time to 99%; a small network, 1 epoch.
    accurate: BatchNorm, augmentation and averaged weights; 12 epochs."""


class Experiment(Classification):
    name = "mnist_cnn"
    recipes = CNN_RECIPES


def run(options: Options) -> Path:
    """Trains, prints what happens, and returns the folder of the run."""
    return _runner.run(Experiment, options)


if __name__ == "__main__":
    _command.main(run, Options, name="experiments.mnist_cnn", description=__doc__)
