"""Training and evaluation: a pure step, and the loop that stands on it."""

from purenet.train._epoch import NonFiniteLossError
from purenet.train._fit import EpochEnd, Result, fit
from purenet.train._inference import evaluate, predict
from purenet.train._step import TrainState, init_train_state, train_step

__all__ = [
    "EpochEnd",
    "NonFiniteLossError",
    "Result",
    "TrainState",
    "evaluate",
    "fit",
    "init_train_state",
    "predict",
    "train_step",
]
