"""The process in which tfds downloads a preset or reads a prepared set.

It reads a JSON request on stdin, and writes a cache file in the workspace that its argument names.
If it fails, its last line on stdout is the error's message and option, as JSON.
"""

import contextlib
import itertools
import json
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from purenet.data._options import DataError, DataUnavailableError, Options, checked_options, listed
from purenet.data._published import PRESET_FILES, Preset
from purenet.data._tfds import ARRAYS_FILE, FORMAT_VERSION, UNAVAILABLE_STATUS, read_preset_folder
from purenet.data.readers._files import file_in_memory
from purenet.data.readers._images import stack_images
from purenet.data.readers._names import split_of

_POLL_SECONDS = 0.1
_ROWS_A_READ = 1024


def run(request: dict[str, Any], workspace: Path) -> Path:
    if "preset" in request:
        arrays = _download(Preset(**request["preset"]), workspace)
    else:
        source, folder = request["source"], request["folder"]
        try:
            options = checked_options(**request["options"])
            arrays = _read_set(folder, request["split"], source, options)
        except ImportError as error:
            needs = "TensorFlow" if "tensorflow'" in str(error) else "a package that is missing"
            raise DataUnavailableError(f"{source}: reading it needs {needs} ({error}).") from None
        except DataError:
            raise
        except Exception as error:  # tfds reports a bad split or file by whatever it trips over.
            raise DataError(f"{source}: tfds cannot read {folder} ({error!r:.500}).") from None
    np.savez(workspace / ARRAYS_FILE, format_version=np.int32(FORMAT_VERSION), **arrays)
    return workspace / ARRAYS_FILE


def _fail(error: DataError) -> NoReturn:
    try:
        print(json.dumps([str(error), error.option]), file=sys.__stdout__, flush=True)
    finally:  # An ordinary exit would wait for tfds's hung threads.
        os._exit(UNAVAILABLE_STATUS if isinstance(error, DataUnavailableError) else 1)


def _import_tfds() -> Any:
    from tensorflow_datasets import public_api  # The top level swallows an ImportError.
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # Else tfds may ask Google Cloud for metadata.
    return public_api


def _download(preset: Preset, workspace: Path) -> dict[str, Any]:
    """Fetches and verifies the files with tfds's downloader. Its builders would need TensorFlow.

    The workspace is new for each attempt, because tfds never replaces a damaged download.
    """
    try:
        import requests

        tfds = _import_tfds()
    except ImportError as error:
        raise DataUnavailableError(f"tfds cannot run here ({error})") from error
    tfds.disable_progress_bar()
    download, url = tfds.core.download, preset.url
    infos = {
        url + name: download.checksums.UrlInfo(tfds.core.utils.Size(size), sha256, name)
        for name, (size, sha256) in zip(PRESET_FILES, preset.files, strict=True)
    }
    manager = tfds.download.DownloadManager(
        download_dir=workspace / "downloads", url_infos=infos, force_checksums_validation=True
    )
    finished = threading.Event()
    threading.Thread(target=_end_on_silence, args=(preset, workspace, finished)).start()
    try:
        for name in PRESET_FILES:
            try:
                path = manager.download(url + name)
            except requests.exceptions.ChunkedEncodingError:
                # tfds gives up on a file that breaks off halfway, and remembers a failed string.
                path = manager.download(tfds.download.Resource(url=url + name))
            os.replace(path, workspace / name)
    except download.download_manager.NonMatchingChecksumError as error:
        raise DataError(
            f"A file from {url} is not the published one; a proxy may have changed it. {error}"
        ) from error
    except (requests.RequestException, tfds.download.DownloadError) as error:
        raise DataUnavailableError(f"the download from {url} failed ({error})") from error
    finally:
        finished.set()
    arrays: dict[str, Any] = {}
    for split, raw in read_preset_folder(workspace, preset).items():
        arrays |= {f"{split}_images": raw.images, f"{split}_labels": raw.labels}
    return arrays


def _end_on_silence(preset: Preset, workspace: Path, finished: threading.Event) -> None:
    """Ends the process once the workspace stops growing, so a slow download may take its time."""
    size, changed_at = 0, time.monotonic()
    while not finished.wait(_POLL_SECONDS):
        with contextlib.suppress(FileNotFoundError):  # Each finished file is moved.
            if (new_size := sum(path.stat().st_size for path in workspace.rglob("*"))) != size:
                size, changed_at = new_size, time.monotonic()
            elif time.monotonic() - changed_at > preset.patience_seconds:
                silence = f"no data for {preset.patience_seconds:g} s"
                _fail(DataUnavailableError(f"the download from {preset.url} stalled ({silence})"))


def _read_set(folder: str, split: str | None, source: str, options: Options) -> dict[str, Any]:
    tfds = _import_tfds()
    info = tfds.builder_from_directory(folder).info
    image, label = _choose_features(info, source, options)
    feature = info.features[image]
    # tfds stores a float's four bytes as the four channels of a PNG, which only it can read back.
    is_encoded = isinstance(feature, tfds.features.Image) and feature.np_dtype != np.float32
    # Only these two are decoded: audio, video and the like would need TensorFlow.
    features = tfds.features.FeaturesDict({k: info.features[k] for k in (image, label) if k})
    decoders = {image: tfds.decode.SkipDecoding()} if is_encoded else None
    names = [split] if split else list(info.splits)
    splits = {ours: name for name in names if name.isalpha() and (ours := split_of(name))}
    splits = splits if names[1:] else {"train": names[0]}
    if "train" not in splits:
        raise DataError(f"{source}: has no split train. Add one of {listed(names)} after a colon.")
    others = [name for name in names if name not in splits.values()]
    arrays: dict[str, Any] = {
        "classes": np.array(getattr(info.features[label], "names", []) if label else [], str),
        "notes": np.array([f"without the splits {listed(others)}"] if others else [], str),
    }
    for name, wanted in splits.items():
        if not (count := info.splits[wanted].num_examples):
            raise DataError(f"{source}: the split {wanted!r} holds no examples.")
        least = np.prod(options.size or [size or 1 for size in feature.shape], dtype=object)
        options.check_bytes(4 * count * least, f"{source}: as float32, {wanted!r} takes at least")
        images, labels, held = [], [], 0
        for record in _records(info, wanted):
            row = features.deserialize_example_np(record, decoders=decoders)
            options.check_bytes(held := held + len(record), f"{source}: {wanted!r} holds at least")
            images.append(row[image])
            labels.append(row.get(label))
        if is_encoded:
            files = [
                file_in_memory(f"{source}, {wanted} example {index:,}", ("",), contents, options)
                for index, contents in enumerate(images)
            ]
            arrays[f"{name}_images"], arrays[f"{name}_white"] = _compact(stack_images(files))
        else:
            arrays[f"{name}_images"], arrays[f"{name}_white"] = np.stack(images), 0
        # tfds gives -1 to an example with no label.
        if label and (missing := [i for i, value in enumerate(labels) if np.all(value == -1)]):
            if len(missing) < count:
                raise DataError(f"{source}: example {missing[0]:,} of {wanted!r} has no label.")
        elif label:
            arrays[f"{name}_labels"] = np.array(labels)
    return arrays


def _choose_features(info: Any, source: str, options: Options) -> tuple[str, str | None]:
    """Returns the names of the features that hold the images and the labels."""
    kinds = {key: type(feature).__name__ for key, feature in info.features.items()}

    def choose(option: str, wanted: str | None, kind: str, usual: str) -> str | None:
        found = [key for key in kinds if key == wanted or (not wanted and kinds[key] == kind)]
        if not wanted and len(found) != 1:
            keys = info.supervised_keys or ()
            likely = [key for key in kinds if key == usual or (key in found and key in keys)]
            found = likely or found
        if len(found) == 1 or (option == "label" and not found and not wanted):
            return next(iter(found), None)
        raise DataError(
            f"{source}: cannot tell which feature holds the {usual}s. Name one with `{option}=`: "
            f"{listed(f'{key} ({kind})' for key, kind in kinds.items())}."
        )

    image = choose("inputs", options.inputs, "Image", "image") or ""
    if options.without_labels:
        return image, None
    return image, choose("label", options.label, "ClassLabel", "label")


def _compact(images: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the images, as bytes where that loses nothing, and their pixel scale."""
    compact = np.stack([np.rint(image * 255).astype(np.uint8) for image in images])
    restored = (np.divide(image, 255, dtype=np.float32) for image in compact)
    return (compact, 255) if all(map(np.array_equal, restored, images)) else (images, 1)


def _records(info: Any, split: str) -> Iterator[bytes]:
    """Yields the undecoded examples, from any of tfds's file formats."""
    form = info.file_format.value if info.file_format else "tfrecord"
    if form not in ("array_record", "parquet", "tfrecord"):
        raise DataError(f"{info.data_dir}: reading the format {form} needs TensorFlow.")
    for shard in info.splits[split].file_instructions:
        count, stop = 0, shard.skip + shard.take
        try:
            for record in itertools.islice(_file_records(shard.filename, form), shard.skip, stop):
                count += 1
                yield record
        except (OSError, ValueError, RuntimeError) as error:
            raise DataError(f"{shard.filename}: is missing or damaged ({error}).") from error
        if count != shard.take:  # tfds's Parquet writer loses rows, and reports success.
            raise DataError(
                f"{shard.filename}: holds fewer than the {shard.examples_in_shard:,} examples that "
                "it should. Prepare the set again, with --file_format=array_record."
            )


def _file_records(path: str, form: str) -> Iterator[bytes]:
    if form == "array_record":
        from array_record.python import array_record_module  # type: ignore[import-untyped]

        reader = array_record_module.ArrayRecordReader(path)
        for start in range(0, count := reader.num_records(), _ROWS_A_READ):
            yield from reader.read(start, min(start + _ROWS_A_READ, count))
    elif form == "parquet":
        import pyarrow.parquet

        table = pyarrow.parquet.ParquetFile(path, page_checksum_verification=True)
        for batch in table.iter_batches(_ROWS_A_READ):
            yield from batch.column(0).to_pylist()
    else:  # tfds needs TensorFlow for these: a length, its checksum, the record, its checksum.
        import google_crc32c

        def checked(length: int) -> bytes:
            start, data, crc = file.tell(), file.read(length), file.read(4)
            ours = google_crc32c.value(data)
            if crc != struct.pack("<I", ((ours >> 15 | ours << 17) + 0xA282EAD8) % 2**32):
                raise ValueError(f"from byte {start:,}, it is cut short or fails its checksum")
            return data

        with open(path, "rb") as file:
            while file.peek(1):
                yield checked(int.from_bytes(checked(8), "little"))


if __name__ == "__main__":
    sys.stdout = sys.stderr  # tfds's own chatter must not pass for our last line.
    try:
        run(json.load(sys.stdin), Path(sys.argv[1]))
    except DataError as failure:
        _fail(failure)
