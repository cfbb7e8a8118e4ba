"""`save` and `load`: a pytree to and from a file. `_tree_file` has the format."""

import os
from pathlib import Path
from typing import Any

from purenet.core._files import write_atomically
from purenet.core._tree_file import FileError, TreeFile, encode


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a pytree of arrays to one safetensors file, each leaf under its path.

    A save that fails or is killed leaves an earlier file as it was.

        pn.save("weights.safetensors", {"params": result.params, "state": result.state})
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the path comes first, as in save(path, tree); got {type(path).__name__}")
    write_atomically(path, encode(tree))


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Reads what `save` wrote, bit for bit. Nothing in the file is ever run.

        params = pn.load("weights.safetensors")["params"]

    Args:
        like: a pytree of arrays or `ShapeDtypeStruct`s. The file must have just its leaves, with
            their shapes and types, and the result gets its structure and shardings. Without it,
            named tuples and dataclasses come back as dicts.

    Raises:
        ValueError: the file is damaged, is from a newer purenet, does not match `like`, or is of
            a run with `shard_params`, which `read_run` reads.
    """
    file = TreeFile.decode(Path(path).expanduser().read_bytes(), str(path))
    if isinstance(file.notes, dict) and "shards" in file.notes:
        raise FileError(
            f"{path} is of a run with shard_params=True, and its split arrays are in "
            f"{file.notes['shards']['folder']}; read the run's folder with "
            "pn.read_run(folder).weights()"
        )
    return file.tree() if like is None else file.like(like)
