"""A run on disk: its checkpoints, its manifest, and the comparison of two runs."""

from purenet.train.runs._comparison import Comparison, compare_runs
from purenet.train.runs._folder import RunError
from purenet.train.runs._run import Run, read_run

__all__ = ["Comparison", "Run", "RunError", "compare_runs", "read_run"]
