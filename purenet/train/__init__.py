"""Training and evaluation: a pure step, the loop that stands on it, and what a run leaves."""

from purenet.train._fit import fit
from purenet.train._inference import evaluate, predict
from purenet.train._result import EpochEnd, NonFiniteLossError, Result
from purenet.train._step import TrainState, init_train_state, train_step
from purenet.train._stop import Stop
from purenet.train._sweep import sweep
from purenet.train._sweep_table import Member, Sweep
from purenet.train.report import write_report
from purenet.train.runs import Comparison, Run, RunError, compare_runs, read_run

__all__ = [
    "Comparison",
    "EpochEnd",
    "Member",
    "NonFiniteLossError",
    "Result",
    "Run",
    "RunError",
    "Stop",
    "Sweep",
    "TrainState",
    "compare_runs",
    "evaluate",
    "fit",
    "init_train_state",
    "predict",
    "read_run",
    "sweep",
    "train_step",
    "write_report",
]
