"""A training function as a program: flags, folders, resume, replay and grids."""

from purenet.program._console import UsageError, say
from purenet.program._earlier import find_run
from purenet.program._experiment import experiment
from purenet.program._outcome import Outcome
from purenet.program._settings import FREE
from purenet.program._study import study
from purenet.program._text import facts, is_first_seed, record_printer

__all__ = [
    "FREE",
    "Outcome",
    "UsageError",
    "experiment",
    "facts",
    "find_run",
    "is_first_seed",
    "record_printer",
    "say",
    "study",
]
