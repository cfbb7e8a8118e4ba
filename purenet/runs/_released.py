"""The migrations that let the files of purenet 0.1 and 0.2 be read as today's."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purenet.core import TreeFile, widened


def fill_in_defaults(manifest: dict[str, Any]) -> None:
    """Runs always counted epochs before they could count steps."""
    manifest["settings"].setdefault("records", "by epoch")


def began_in_first_release(manifest: Mapping[str, Any]) -> bool:
    """Whether purenet 0.1 began the run. The version that it noted need not be its own."""
    return "shard_params" not in manifest["environment"]


def split_off_history(checkpoint: TreeFile) -> tuple[TreeFile, list[tuple[Any, ...]]]:
    """A checkpoint of version 1 holds the history. Returns the rest, and each entry's fields."""
    leaves, counters = dict(checkpoint.leaves), dict(checkpoint.notes["ledger"])
    history, seconds, digests = (counters.pop(n) for n in ("history", "epoch_seconds", "digests"))
    ends = [record["step"] for record in history]
    losses = [{"loss": own} for own in np.split(np.asarray(leaves.pop("step_losses")), ends)[:-1]]
    entries = list(zip(history, seconds, losses, digests, strict=True))
    structure = {"dict": [p for p in checkpoint.structure["dict"] if p[0] != "step_losses"]}
    notes = checkpoint.notes | {"ledger": counters}
    return TreeFile(checkpoint.source, leaves, structure, notes), entries


def holds_frozen_weights(checkpoint: TreeFile) -> bool:
    """Before version 3, each checkpoint has the frozen weights, and optimizer state for them."""
    return checkpoint.notes["format_version"] < 3


def widen_to_float32(leaves: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Purenet 0.1 trained weights in the dtypes that they came in. Both dicts are by path."""
    wide = {name for name, leaf in wanted.items() if leaf.dtype == np.float32}
    return {name: widened(leaf) if name in wide else leaf for name, leaf in leaves.items()}


def lacks_adapter_scales(checkpoints: Iterable[Path]) -> bool:
    """Whether these files hold LoRA as purenet 0.2.0 stored it, with no leaf for its scale.

    It reads only their headers, which name the frozen leaves too.
    """
    headers = b""
    for path in checkpoints:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            headers += file.read(min(size, path.stat().st_size))
    return b"lora_a" in headers and b"lora_scale" not in headers
