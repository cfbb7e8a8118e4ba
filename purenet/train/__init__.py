"""Training and evaluation: a pure step, one loop, and `fit`, `train_loop` and `sweep` on it."""

from purenet.train._device_loop import compiler_options
from purenet.train._fit import fit
from purenet.train._inference import evaluate, predict
from purenet.train._measures import Measure, bound
from purenet.train._report import write_report
from purenet.train._result import BaseResult, EpochEnd, LoopResult, NonFiniteLossError, Result, Stop
from purenet.train._start import TrainState, init_train_state
from purenet.train._step import train_step
from purenet.train._sweep import (
    MEMBER_FILE,
    labels_of,
    listed,
    members_of,
    points_of,
    run_grid,
    sweep,
)
from purenet.train._train_loop import train_loop
