"""A run's folder, for any pytree: its files, and reading and comparing them. It knows no loop."""

from purenet.runs._fingerprint import (
    Digest,
    all_constants,
    callers,
    fingerprint,
    has_released_floats,
    optax_constants,
    schedule_constants,
    total,
    trace,
    with_gradient,
)
from purenet.runs._folder import (
    FORMAT_VERSION,
    Checkpoint,
    Entry,
    Folder,
    History,
    RunError,
    joined_losses,
    json_text,
)
from purenet.runs._identity import (
    another_run,
    as_json,
    changes_of_bits,
    compare_programs,
    data_digest,
    differences,
    environment,
    last_environment,
    tracers,
    unportable_processor,
)
from purenet.runs._released import (
    began_in_first_release,
    holds_frozen_weights,
    lacks_adapter_scales,
    widen_to_float32,
)
from purenet.runs._run import Comparison, Run, compare_runs, read_run
from purenet.runs._shards import SplitTree, files_sha256, orbax, with_shards, write_shards
