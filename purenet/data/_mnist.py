"""MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges, from NIST's data (CC BY-SA 3.0)."""

import functools
import os
from pathlib import Path

from purenet.data._dataset import SPLIT_NAMES, Dataset, Splits, to_dataset
from purenet.data._errors import DataUnavailableError
from purenet.data._published import DIGITS, recognised
from purenet.data.download._array_file import read_arrays
from purenet.data.download._cache import cache_path, fill_cache, read_cache
from purenet.data.download._remote import Remote, check_reachable, download
from purenet.data.readers._idx_folder import read_idx_folder

SAMPLE_PATH = Path(__file__).parent / "sample" / "mnist.npz"
REMOTE = Remote(
    url="https://storage.googleapis.com/cvdf-datasets/mnist/",
    files={
        "train-images-idx3-ubyte.gz": (
            9912422,
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        ),
        "train-labels-idx1-ubyte.gz": (
            28881,
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        ),
        "t10k-images-idx3-ubyte.gz": (
            1648877,
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        ),
        "t10k-labels-idx1-ubyte.gz": (
            4542,
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    },
    class_count=len(DIGITS),
)


def mnist(path: str | os.PathLike[str] | None = None) -> Dataset:
    """Loads MNIST: 60,000 training and 10,000 test digits, in their published order.

    It never falls back to other data. It takes the first of: the IDX files in the folder `path`
    or `$PURENET_DATA/mnist`; the cache of an earlier download; a download through tfds, which
    `PURENET_OFFLINE=1` forbids.

        images, labels = pn.data.mnist().train  # (60000, 28, 28, 1) float32, (60000,) int32

    Raises:
        DataError: A file is missing, damaged or of the wrong kind.
        DataUnavailableError: MNIST is not on this machine and cannot be downloaded.
    """
    hint = "pn.data.mnist_sample() is a smaller set of real digits that needs no download."
    splits, origin = own_copy("mnist", "MNIST", REMOTE, path, hint)
    source = origin.removeprefix("from ") if "(not the published" in origin else f"MNIST, {origin}"
    return to_dataset(splits, classes=DIGITS, source=source)


def mnist_sample() -> Dataset:
    """Loads the bundled sample of MNIST: 800 training and 200 test pictures of each digit.

    Its accuracies are not comparable with those on the full set. It needs no network.

        images, labels = pn.data.mnist_sample().train  # (8000, 28, 28, 1) float32, (8000,) int32
    """
    source = "the bundled sample of MNIST (8,000 training and 2,000 test digits)"
    return to_dataset(read_arrays(SAMPLE_PATH), classes=DIGITS, source=source)


def own_copy(
    name: str, title: str, remote: Remote, path: str | os.PathLike[str] | None, hint: str = ""
) -> tuple[Splits, str]:
    """The set from IDX files, the cache or a download; and the words that say which."""
    root, absent = os.environ.get("PURENET_DATA"), ""
    if path is not None or root:
        folder = (Path(root or "", name) if path is None else Path(path)).expanduser()
        if path is not None or os.path.lexists(folder):
            splits = read_idx_folder(folder, class_count=remote.class_count)
            # Many sets use the same file names, and a report must not mistake one for another.
            caveat = "" if published_title(splits) == title else f" (not the published {title})"
            return splits, f"from IDX files in {folder}{caveat}"
        absent = f" (PURENET_DATA is set, but {folder} does not exist)"
    try:
        if (cached := read_cache(cache_path(name))) is None:
            check_reachable(remote)
            cached = fill_cache(cache_path(name), functools.partial(download, remote))
    except DataUnavailableError as error:
        raise DataUnavailableError(
            f"{title} is not on this machine{absent}, and {error}.",
            f"To supply it, put these files in a folder DIR/{name}, then set PURENET_DATA=DIR:",
            *(f"  {remote.url}{file}" for file in remote.files),
            *hint.splitlines(),
        ) from None
    return cached, "through tfds"


def published_title(splits: Splits) -> str | None:
    return recognised(array for name in SPLIT_NAMES for array in splits[name])[0]
