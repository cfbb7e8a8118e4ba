"""A tfds builder for IDX files, because tfds's own for MNIST needs TensorFlow.

Only `_download_job` imports this. The workspace is new for each attempt, because tfds trusts what
it finds: an empty version folder passes as prepared, and a damaged download is never replaced.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import requests
from tensorflow_datasets import public_api as tfds  # The top level swallows an ImportError.
from tensorflow_datasets.core.download import checksums, download_manager
from tensorflow_datasets.core.utils import gcs_utils

from purenet.data._dataset import SPLIT_NAMES, Splits, StoredSplit
from purenet.data._errors import DataError, DataUnavailableError
from purenet.data.download._remote import Remote
from purenet.data.readers._idx_folder import FILE_NAMES, read_idx_split


def load_with_tfds(
    remote: Remote, workspace: Path, while_downloading: AbstractContextManager[None]
) -> Splits:
    # Otherwise making a builder may ask Google Cloud for metadata, whatever `try_download_gcs` is.
    gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    builder = _IdxBuilder(remote, workspace, while_downloading)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(
            try_download_gcs=False, force_checksums_validation=True
        )
    )
    return {name: _read_split(builder.as_data_source(split=name)) for name in SPLIT_NAMES}


class _IdxBuilder(tfds.core.GeneratorBasedBuilder):
    name = "purenet_idx"
    VERSION = tfds.core.Version("1.0.0")

    def __init__(
        self, remote: Remote, workspace: Path, while_downloading: AbstractContextManager[None]
    ) -> None:
        self._remote = remote
        self._while_downloading = while_downloading
        # tfds's Parquet writer reports success after writing only some of the rows.
        super().__init__(data_dir=workspace, file_format="array_record")

    @property
    def url_infos(self) -> dict[str, Any]:
        return {
            self._remote.url + name: checksums.UrlInfo(tfds.core.utils.Size(size), sha256, name)
            for name, (size, sha256) in self._remote.files.items()
        }

    def _info(self) -> Any:
        # An `Image` feature would need TensorFlow to encode its PNGs.
        image = tfds.features.Tensor(shape=(28, 28, 1), dtype=np.uint8, encoding="bytes")
        label = tfds.features.ClassLabel(num_classes=self._remote.class_count)
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict({"image": image, "label": label}),
            disable_shuffling=True,  # A seed must give the same run as from the IDX files.
        )

    def _split_generators(self, manager: Any) -> dict[str, Any]:
        url = self._remote.url
        try:
            with self._while_downloading:
                paths = {name: _fetch(manager, url + name) for name in self._remote.files}
        except download_manager.NonMatchingChecksumError as error:
            raise DataError(
                f"A file from {url} is not the published one; a proxy may have changed it. {error}"
            ) from error
        except (requests.RequestException, tfds.download.DownloadError) as error:
            raise DataUnavailableError(f"the download from {url} failed ({error})") from error
        return {k: self._generate_examples(paths[x], paths[y]) for k, (x, y) in FILE_NAMES.items()}

    def _generate_examples(self, images: Path, labels: Path) -> Iterator[tuple[int, Any]]:
        split = read_idx_split(images, labels, class_count=self._remote.class_count)
        for index, (image, label) in enumerate(zip(*split, strict=True)):
            yield index, {"image": image, "label": int(label)}


def _fetch(manager: Any, url: str) -> Path:
    """tfds asks a busy server again, but gives up on a file that breaks off halfway."""
    with suppress(requests.exceptions.ChunkedEncodingError):
        return Path(manager.download(url))  # Its extraction would need TensorFlow.
    return Path(manager.download(tfds.download.Resource(url=url)))  # It remembers a failed `url`.


def _read_split(source: Any) -> StoredSplit:
    rows = source.__getitems__(list(range(len(source))))
    images, labels = ([row[key] for row in rows] for key in ("image", "label"))
    return StoredSplit(np.stack(images), np.array(labels, np.uint8))
