"""A training function as a program: flags, folders, resume, replay and grids."""

from purenet.program._console import UsageError, as_command, say, warn
from purenet.program._earlier import Earlier, find_finished, find_run
from purenet.program._experiment import experiment
from purenet.program._outcome import Outcome
from purenet.program._settings import CHECKED, FREE, flag
from purenet.program._study import study
from purenet.program._text import facts, is_first_seed, record_printer

__all__ = [
    "CHECKED",
    "FREE",
    "Earlier",
    "Outcome",
    "UsageError",
    "as_command",
    "experiment",
    "facts",
    "find_finished",
    "find_run",
    "flag",
    "is_first_seed",
    "record_printer",
    "say",
    "study",
    "warn",
]
