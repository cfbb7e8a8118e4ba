"""`tfds:NAME[:SPLIT]`: a preset, which purenet can download, or any set that tfds has prepared.

tfds runs only in a process of its own, `_tfds_job`. It takes seconds to import and sets global
options. Its requests have no time-out, retry for minutes, and sit in threads that Python waits for
at exit, so only the end of a process stops them.

A cache spares every later load that process. A cache file is a versioned `.npz` with no pickle, as
the bundled sample is. It holds `SPLIT_images` and `SPLIT_labels`. That of a prepared set adds
`classes`, `notes` and `SPLIT_white`, which is the pixel scale of decoded images and else 0.
"""

import contextlib
import dataclasses
import fnmatch
import functools
import hashlib
import json
import os
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purenet.core import cache_folder, write_atomically
from purenet.data._dataset import Found, RawSplit, Splits
from purenet.data._options import DataError, DataUnavailableError, Options, listed
from purenet.data._published import PRESET_FILES, PRESETS, Preset, mark_if_emnist, recognised
from purenet.data.readers._arrays import idx_pairs, read_idx_pair
from purenet.data.readers._files import file_at, files_in_folder
from purenet.data.readers._names import name_of

FORMAT_VERSION = 1  # Of a cache file.
ARRAYS_FILE = "arrays.npz"  # What the job writes in its workspace.
UNAVAILABLE_STATUS = 69  # EX_UNAVAILABLE of sysexits.h
_PRESET_VERSION = "3.0.1"  # tfds's, for both.
_INFO_FILE = "dataset_info.json"  # tfds writes it last, and takes even an empty folder as prepared.
_CONFIG_FILE = ".config/metadata.json"
_SPLITS = ("train", "validation", "test")
_BUSY = (429, 500, 502, 503, 504)
_SOURCE = re.compile(r"tfds:(\w+)(?:/(\w[\w.-]*))?(?::([0-9]+\.[0-9*]+\.[0-9*]+))?(?::(.+))?")
_BOUND = r"(-?[0-9][0-9_]{0,12}(?:(?:\.[0-9]{0,12})?%)?)?"
_SLICE = re.compile(rf"(train|test)(?:\[{_BOUND}:{_BOUND}\])?")


def read_tfds(options: Options) -> Found:
    if not (match := _SOURCE.fullmatch(source := options.source)):
        raise DataError(f"{source}: expected tfds:NAME[/CONFIG][:VERSION][:SPLIT].")
    name, config, version, split = match.groups()
    root = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    folder = find_prepared(root / name, config, version)
    wanted = folder.name if folder else version or "*"
    if name in PRESETS and not config and fnmatch.fnmatch(_PRESET_VERSION, wanted):
        return _read_in_order(name, folder, split, options)
    if folder is None:
        full_name = source.removeprefix("tfds:").removesuffix(f":{split}")
        raise DataUnavailableError(
            f"{source}: no such set is prepared in {root} (set TFDS_DATA_DIR if it is "
            f"elsewhere). purenet prepares only {' and '.join(PRESETS)}, at version "
            f"{_PRESET_VERSION}; preparing other sets needs TensorFlow. Where that is installed, "
            f"run: tfds build {full_name} --file_format=array_record"
        )
    splits = _read_prepared(folder, split, source, options)
    for raw in splits.values():
        mark_if_emnist(raw, f"{name}-{folder.parent.name}-train")
    return Found(splits, f"{source}, prepared in {folder}")


def _read_in_order(name: str, folder: Path | None, split: str | None, options: Options) -> Found:
    """Reads a preset as it was published, so that a slice is the same from every copy."""
    source = options.source
    terms = (split or "all").replace(" ", "").replace("all", "train+test").split("+")
    # tfds's own parser would cost its import, which takes longer than loading MNIST.
    slices = [match for term in terms if (match := _SLICE.fullmatch(term))]
    if len(slices) < len(terms) or "all[" in source:
        raise DataError(f"{source}: expected train, test, all, or a slice such as train[:10%].")
    if folder:
        splits = _read_prepared(folder, None, f"tfds:{name}", options)
        origin = f"prepared in {folder}"
        if not json.loads((folder / _INFO_FILE).read_bytes()).get("disableShuffling"):
            for key, raw in splits.items():  # tfds sorts by a salted hash of an example's number.
                keys = (f"{key}{number}".encode() for number in range(len(raw.images)))
                hashes = [hashlib.md5(salted).hexdigest() for salted in keys]
                splits[key] = raw.taken(np.argsort(np.argsort(hashes)))
    else:
        splits, origin = read_preset(name)

    def bound(term: re.Match[str], end: int) -> int | None:
        if not (text := term[end]):
            return None
        number, count = float(re.sub("[_%]", "", text)), len(splits[term[1]].images)
        # To tfds, one percent sign serves both ends.
        if abs(found := round(number * count / 100 if "%" in term[0] else number)) > count:
            raise DataError(f"{source}: {text} lies outside the split's {count:,} examples.")
        return found

    if split:
        parts = [splits[term[1]].taken(slice(bound(term, 2), bound(term, 3))) for term in slices]
        splits = {"train": _joined(parts)}
        if not len(splits["train"].images):
            raise DataError(f"{source}: that slice holds no examples.")
    for raw in splits.values():
        raw.name = raw.labels_name = raw.name if folder else source
        raw.labels = None if options.without_labels else raw.labels
    return Found(splits, f"{source}, {origin}")


def _joined(parts: list[RawSplit]) -> RawSplit:
    images = np.concatenate([part.images for part in parts])
    labels = [part.labels for part in parts if part.labels is not None]
    joined = np.concatenate(labels) if labels else None
    return dataclasses.replace(parts[0], images=images, labels=joined)


def read_preset(
    name: str, path: str | os.PathLike[str] | None = None, *hints: str
) -> tuple[Splits, str]:
    """Reads a preset from IDX files, the cache or a download. The description says which."""
    preset, root = PRESETS[name], os.environ.get("PURENET_DATA")
    folder = Path(root or "", name).expanduser() if path is None else Path(path).expanduser()
    if path is not None or (root and os.path.lexists(folder)):
        splits = read_preset_folder(folder, preset)
        if recognised(splits) is not preset:  # A report must not mistake one set for another.
            for raw in splits.values():
                raw.notes = (f"not the published {preset.title}",)
        return splits, f"from IDX files in {folder}"
    try:
        splits = read_cache(cache_path(name)) or _download(preset, cache_path(name))
    except DataUnavailableError as error:
        absent = f" (PURENET_DATA is set, but {folder} does not exist)" if root else ""
        raise DataUnavailableError(
            f"{preset.title} is not on this machine{absent}, and {error}.",
            f"To supply it, put these files in a folder DIR/{name}, then set PURENET_DATA=DIR:",
            *(f"  {preset.url}{file}" for file in PRESET_FILES),
            *hints,
        ) from None
    for raw in splits.values():
        raw.classes = preset.classes
    return splits, "through tfds"


def read_preset_folder(folder: Path, preset: Preset) -> Splits:
    """Reads the four IDX files that lie directly in `folder`, whatever else it holds."""
    try:
        files = [file_at(path, Options()) for path in sorted(folder.iterdir()) if path.is_file()]
    except OSError as error:
        raise DataError(f"{folder}: {error.strerror}. Expected the folder of IDX files.") from error
    files = [file for file in files if file.kind == "IDX" and not file.parts[0].startswith(".")]
    if len({name_of(file).set for file in files}) > 1:
        raise DataError(f"{folder} holds {listed(map(str, files))}. Keep one set in a folder.")
    held = {(name.split or "train", name.contents or "images") for name in map(name_of, files)}
    if missing := [name for name, part in PRESET_FILES.items() if part not in held]:
        raise DataError(f"{folder} lacks {', '.join(missing)} (packed or unpacked).")
    try:
        pairs = idx_pairs(files)
    except DataError as error:
        if error.option != "ignore":
            raise
        # Two files for one part differ, and no option leaves one out here.
        cause = str(error).partition(", nor two splits")[0]
        raise DataError(f"{cause}. Keep one of them in the folder.") from None
    splits = {split: read_idx_pair(pairs[split]) for split in ("train", "test")}
    _check_fits_preset(splits, preset)
    for raw in splits.values():
        raw.images = raw.images[..., None]
        raw.classes = preset.classes
        raw.is_transposed = Path(raw.name).name.lower().startswith("emnist-")
    return splits


def _check_fits_preset(splits: Splits, preset: Preset) -> None:
    """`load`'s own checks would advise `classes=` and `size=`, which `mnist` does not take."""
    count = len(preset.classes)
    for raw in splits.values():
        raw.check_label_count()
        labels = np.asarray(raw.labels)
        if labels[example := int(np.argmax(labels >= count))] >= count:
            raise DataError(
                f"{raw.labels_name}: example {example:,} has label {labels[example]}, "
                f"but the classes are 0 to {count - 1}."
            )
    train_size, test_size = (splits[split].images.shape[1:] for split in ("train", "test"))
    if train_size != test_size:
        raise DataError(
            f"{splits['test'].name}: its pictures have size {test_size}, "
            f"but the training pictures have size {train_size}."
        )


def _download(preset: Preset, path: Path) -> Splits:
    """Asks the server first, since tfds would bury the real cause of a failure in retries."""
    if os.environ.get("PURENET_OFFLINE", "").lower() not in ("", "0", "false", "no"):
        raise DataUnavailableError("PURENET_OFFLINE forbids the download")
    url, patience = preset.url + list(PRESET_FILES)[-1], preset.patience_seconds  # The smallest.
    problems: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    # A socket's time-out covers neither the name look-up nor the sum over a host's addresses.
    threading.Thread(target=lambda: problems.put(_probe(url, 2 * patience)), daemon=True).start()
    try:
        problem = problems.get(timeout=patience)
    except queue.Empty:
        problem = f"no answer in {patience:g} s"
    if problem:
        raise DataUnavailableError(f"{url} cannot be reached ({problem})")

    def make(workspace: Path) -> Path:
        size = f"{sum(size for size, _ in preset.files) / 1e6:.1f} MB"
        print(f"Downloading {size} from {preset.url} and preparing it...", file=sys.stderr)
        return run_job({"preset": dataclasses.asdict(preset)}, workspace, subject=preset.url)

    return fill_cache(path, make)


def _probe(url: str, timeout: float) -> str | None:
    """Returns why `url` cannot be fetched, or None if it can."""
    try:
        import requests  # tfds's own client, so proxies and certificates act the same on both.

        # A refused connection is final; a busy server or a dropped request may pass.
        retry = requests.adapters.Retry(3, connect=0, backoff_factor=0.2, status_forcelist=_BUSY)
        with requests.Session() as session:
            session.get_adapter(url).max_retries = retry  # type: ignore[attr-defined]
            with session.get(url, stream=True, timeout=timeout) as response:
                response.raise_for_status()
    except Exception as error:
        cause: BaseException = error
        while deeper := cause.__cause__ or cause.__context__:
            cause = deeper
        return str(cause) or type(cause).__name__
    return None


def find_prepared(root: Path, config: str | None, version: str | None) -> Path | None:
    """Finds the newest version that is complete. tfds's own search would go to the network."""

    def versions(folder: Path) -> list[Path]:
        found = (info.parent for info in folder.glob(f"{version or '*'}/{_INFO_FILE}"))
        return [path for path in found if re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", path.name)]

    if config is None and not versions(root):
        configs = sorted({info.parents[1].name for info in root.glob(f"*/*/{_INFO_FILE}")})
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            config = json.loads((root / _CONFIG_FILE).read_bytes())["default_config_name"]
        if len(configs) > 1 and config not in configs:
            raise DataError(
                f"{root} holds several configurations: {listed(configs)}. "
                f"Name one, as in tfds:{root.name}/{configs[0]}."
            )
        config = config if configs[1:] else next(iter(configs), None)
    complete = versions(root / (config or ""))
    return max(complete, key=lambda path: tuple(map(int, path.name.split("."))), default=None)


def _read_prepared(folder: Path, split: str | None, source: str, options: Options) -> Splits:
    """The cache's key holds all that decides the arrays. Stored caches depend on its form."""
    request = {"folder": str(folder.absolute()), "split": split, "source": source}
    files = files_in_folder(folder, options)
    stamps = [(file.parts, file.size, os.stat(file.name).st_mtime_ns) for file in files]
    chosen: list[object] = [options.label, options.inputs, options.size, options.channels]
    if options.as_published:
        chosen += [options.crop, options.interpolation]
    # Under the key that does not name these dtypes, a cache may hold such images as bytes.
    for features in folder.glob("features.json"):
        chosen += re.findall(r'"dtype": "(float32|uint16)"', features.read_text(errors="replace"))
    key = hashlib.sha256(json.dumps([request, stamps, chosen]).encode()).hexdigest()
    path = cache_path(f"tfds-{key[:24]}")
    job = request | {"options": dataclasses.asdict(options) | {"normalization": None}}
    splits = read_cache(path) or fill_cache(path, functools.partial(run_job, job, subject=folder))
    for name, raw in splits.items():
        raw.name = raw.labels_name = f"{source} ({name})"
    return splits


def run_job(request: dict[str, Any], workspace: Path, *, subject: object) -> Path:
    """Runs `_tfds_job`, and returns the cache file that it writes, or raises its error."""
    variables = {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "TMPDIR": str(workspace),  # tfds leaves temporary folders behind.
    }
    job = subprocess.run(
        [sys.executable, "-P", "-m", "purenet.data._tfds_job", str(workspace)],
        input=json.dumps(request),
        env=os.environ | variables,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if job.returncode == 0:
        return workspace / ARRAYS_FILE
    try:
        message, option = json.loads(job.stdout.splitlines()[-1])
    except (IndexError, TypeError, ValueError):
        problem = f"tfds ended with status {job.returncode} on {subject}:"
        raise DataError(problem, *job.stderr[-2000:].splitlines()) from None
    kind = DataUnavailableError if job.returncode == UNAVAILABLE_STATUS else DataError
    raise kind(message, option=option)


def cache_path(name: str) -> Path:
    # With the format in the name, two versions of purenet never replace each other's files.
    return cache_folder() / "data" / f"{name}-v{FORMAT_VERSION}.npz"


def read_cache(path: Path) -> Splits | None:
    """Returns None where there is no usable file. It needs no lock, since writes are atomic."""
    try:
        return read_arrays(path) if os.path.exists(path) else None
    except DataError as error:
        warnings.warn(f"Ignoring a damaged cache. {error}", stacklevel=3)
        return None


def fill_cache(path: Path, make: Callable[[Path], Path]) -> Splits:
    """Stores the file that `make(empty_folder)` returns, unless another process is faster."""
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
            with contextlib.suppress(DataError):
                return read_arrays(path)
            for left_by_killed_run in path.parent.glob(f"{path.stem}.partial-*"):
                shutil.rmtree(left_by_killed_run, ignore_errors=True)
            workspace = tempfile.mkdtemp(prefix=f"{path.stem}.partial-", dir=path.parent)
            stack.callback(shutil.rmtree, workspace, ignore_errors=True)
        except OSError as error:
            warnings.warn(
                f"Cannot write the cache ({error}), so the next load will be as slow as this. "
                "Set PURENET_CACHE to a folder that can be written.",
                stacklevel=3,
            )
            return read_arrays(make(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        splits = read_arrays(made := make(Path(workspace)))
        write_atomically(path, made.read_bytes())
        return splits


def read_arrays(path: Path) -> Splits:
    """Reads a cache file. The zip's own CRC-32 is what notices a changed byte."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            if (version := int(arrays["format_version"])) != FORMAT_VERSION:
                raise ValueError(f"it has format {version}; this purenet reads {FORMAT_VERSION}")
            if "classes" in arrays:
                return {s: _cached_split(arrays, s) for s in _SPLITS if f"{s}_images" in arrays}
            splits = {}
            for split in ("train", "test"):
                images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"]
                are_bytes = images.dtype == labels.dtype == np.uint8
                if not are_bytes or images.ndim != 4 or labels.shape != images.shape[:1]:
                    raise ValueError("its arrays are not pictures with a label each")
                splits[split] = RawSplit(images, labels, split, scale=255)
            return splits
    except MemoryError:
        raise
    except Exception as error:  # On damage, zipfile and NumPy raise a dozen unrelated types.
        raise DataError(f"{path} cannot be used: {error}") from error


def _cached_split(arrays: Mapping[str, np.ndarray], split: str) -> RawSplit:
    raw = RawSplit(arrays[f"{split}_images"], arrays.get(f"{split}_labels"), split)
    if scale := float(arrays[f"{split}_white"]):  # The job has decoded them, to `size`.
        raw.scale, raw.is_cropped = scale, True
    raw.classes = tuple(arrays["classes"].tolist()) or None
    raw.notes = tuple(arrays["notes"].tolist())
    return raw
