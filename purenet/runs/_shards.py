"""The pytree files of a run, whose arrays may be split over devices.

Such arrays go through Orbax into a folder beside the file, each process writing its own shards.
The file is written last and names that folder, so a save that is cut short leaves the earlier one
whole. In the place of a split array it holds an empty one of shape (0, *shape).
"""

import concurrent.futures
import dataclasses
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from purenet.core import (
    DamagedFileError,
    TreeFile,
    encode,
    is_split,
    leaves_by_name,
    write_atomically,
)

_OS_ERROR = re.compile(r"(?:os_error_code='|\[Errno )(\d+)")  # TensorStore's, and Python's.


class SplitTree(NamedTuple):
    """A pytree without the leaves of these `names`, which are in `folder` already."""

    tree: Any
    folder: Path | None = None
    names: tuple[str, ...] = ()

    def write(self, path: Path, notes: Mapping[str, Any] | None = None) -> None:
        if self.folder is not None:
            shards = {"folder": self.folder.name, "leaves": self.names}
            notes = {**(notes or {}), "shards": shards | {"sha256": files_sha256([self.folder])}}
        write_atomically(path, encode(self.tree, notes))
        remove_shards(path, keep=self.folder)


def orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ModuleNotFoundError(
            "a run with shard_params=True keeps its weights with Orbax: "
            "pip install 'purenet[sharding]'"
        ) from error
    return orbax.checkpoint


def write_shards(folder: Path, tree: Any) -> SplitTree:
    """Writes the split leaves, and returns the rest. All processes must call it together."""
    split = {name: leaf for name, leaf in leaves_by_name(tree).items() if is_split(leaf)}
    if not split:
        return SplitTree(tree)
    ocp = orbax()
    # To merge an OCDBT database, Orbax reads the folder's path as a pattern. With a bracket in it,
    # that finds nothing, and the save succeeds but cannot be read.
    use_ocdbt = not any(character in str(folder) for character in "[*?")
    # Weights hardly compress, and Orbax would read a dot or a slash in a key as a path.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_compression=False)
    numbered = {str(number): leaf for number, leaf in enumerate(split.values())}
    for name in ("absl", "asyncio"):  # The filter stays, since asyncio logs when it frees a task.
        logging.getLogger(name).addFilter(_is_no_failed_write)
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder, args=ocp.args.PyTreeSave(numbered))
    except Exception as error:  # On a full disk, Orbax raises a `ValueError`.
        if not (found := _OS_ERROR.search(f"{error} {error.__cause__}")):
            raise
        for partial in folder.parent.glob(f"{folder.name}*"):
            shutil.rmtree(partial, ignore_errors=True)
        number = int(found[1])
        reason = f"{os.strerror(number)}, so this was not written and no earlier file changed"
        raise OSError(number, reason, str(folder)) from None
    rest = jax.tree.map(lambda a: np.empty((0, *a.shape), a.dtype) if is_split(a) else a, tree)
    return SplitTree(rest, folder, tuple(split))


def _is_no_failed_write(record: logging.LogRecord) -> bool:
    """On a full disk, each of Orbax's threads would log a traceback."""
    text = f"{record.getMessage()} {record.exc_info and record.exc_info[1]}"
    return not (".orbax.orbax-checkpoint-tmp" in text and _OS_ERROR.search(text))


def remove_shards(path: Path, keep: Path | None = None) -> None:
    for folder in path.parent.glob(f"{path.stem}.????????.orbax*"):
        if folder != keep:
            shutil.rmtree(folder)


def read_whole(path: Path) -> TreeFile:
    """Reads the file, and checks the shards that it names. Orbax would not notice a changed bit."""
    file = TreeFile.decode(path.read_bytes(), str(path))
    shards = (file.notes or {}).get("shards")
    if shards and files_sha256([path.with_name(shards["folder"])]) != shards["sha256"]:
        raise DamagedFileError(
            f"the folder of shards beside {path} is missing or damaged; copy it again, or resume "
            "the run, which writes it anew"
        )
    return file


def with_shards(file: TreeFile, sharding_of: Callable[[Any], Any] | None = None) -> TreeFile:
    """Reads the file's split arrays: to this host, or each to `sharding_of(its shape)`."""
    if not (shards := (file.notes or {}).get("shards")):
        return file
    ocp = orbax()
    blanks = [file.leaves[name] for name in shards["leaves"]]
    shapes = {str(n): jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for n, a in enumerate(blanks)}
    restore_args = {
        number: ocp.ArrayRestoreArgs(sharding=sharding_of(shape), global_shape=shape.shape)
        if sharding_of
        else ocp.RestoreArgs(restore_type=np.ndarray)
        for number, shape in shapes.items()
    }
    own = jax.process_index()  # The other processes need not be reading.
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(), multiprocessing_options=alone) as reader:
        folder = Path(file.source).with_name(shards["folder"]).absolute()
        wanted = ocp.args.PyTreeRestore(shapes, restore_args=restore_args)
        arrays = reader.restore(folder, args=wanted)
    found = {name: arrays[str(number)] for number, name in enumerate(shards["leaves"])}
    return dataclasses.replace(file, leaves=file.leaves | found)


def files_sha256(paths: Iterable[Path]) -> str:
    """A digest of the content of these files, and of all files in these folders."""

    def digest(file: Path) -> bytes:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()

    files = (file for path in paths for file in [path, *path.rglob("*")] if file.is_file())
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return hashlib.sha256(b"".join(sorted(threads.map(digest, files)))).hexdigest()
