"""A training function as a program: flags, folders, resume, replay and grids."""

from purenet.program._command import UsageError, as_command, facts, say, warn
from purenet.program._experiment import experiment, study
from purenet.program._folders import StoredRun, find_finished, find_run
from purenet.program._results import Outcome, read_study
from purenet.program._settings import CHECKED, FREE, flag
