"""A run's folder, for any pytree: writing, reading and comparing it. It knows no loop."""

from purenet.runs._checkpoint import Checkpoint, Entry, joined_losses
from purenet.runs._comparison import Comparison, compare_runs
from purenet.runs._environment import environment, tracers
from purenet.runs._fingerprint import (
    all_constants,
    fingerprint,
    optax_constants,
    schedule_constants,
    trace,
)
from purenet.runs._folder import Folder, RunError, json_text
from purenet.runs._identity import Identity, another_run, as_json, data_digest, last_environment
from purenet.runs._released import differs_from_released
from purenet.runs._run import Run, read_frozen, read_run
from purenet.runs._shards import Parted, orbax, shards_beside, with_shards, write_shards
from purenet.runs._writer import Doubt, RunWriter
