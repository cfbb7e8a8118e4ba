"""What is known of published sets beyond what their files say: classes, addresses and checksums."""

import dataclasses
import re
import string
import zlib

import numpy as np

from purenet.data._dataset import RawSplit, Splits
from purenet.data._options import DataError

DIGITS = tuple(string.digits)
KMNIST = ("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo")
_FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_MERGED = tuple(string.digits + string.ascii_uppercase + "abdefghnqrt")
_EMNIST = {
    "byclass": tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase),
    "bymerge": _MERGED,
    "balanced": _MERGED,
    "letters": tuple(string.ascii_lowercase),
    "digits": DIGITS,
    "mnist": DIGITS,
}
PRESET_FILES = {
    "train-images-idx3-ubyte.gz": ("train", "images"),
    "train-labels-idx1-ubyte.gz": ("train", "labels"),
    "t10k-images-idx3-ubyte.gz": ("test", "images"),
    "t10k-labels-idx1-ubyte.gz": ("test", "labels"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """A set that purenet can download, as the four `PRESET_FILES`."""

    title: str
    classes: tuple[str, ...]
    crc32: int  # Of the four arrays' values, so packing does not matter.
    url: str  # Of the files' folder, with the last slash.
    files: list[tuple[int, str]]  # The size and the SHA-256 of each.
    # The longest silence to sit through. With tfds's start-up it stays within 15 s.
    patience_seconds: float = 7.0


PRESETS = {
    # By Yann LeCun, Corinna Cortes and Christopher Burges, from NIST's data (CC BY-SA 3.0).
    "mnist": Preset(
        title="MNIST",
        classes=DIGITS,
        crc32=0x1939F699,
        url="https://storage.googleapis.com/cvdf-datasets/mnist/",
        files=[
            (9912422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
            (28881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
            (1648877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
            (4542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
        ],
    ),
    "fashion_mnist": Preset(
        title="Fashion-MNIST",
        classes=_FASHION,
        crc32=0xC7A95B27,
        url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        files=[
            (26421880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
            (29515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
            (4422102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
            (5148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
        ],
    ),
}


def recognised(splits: Splits) -> Preset | None:
    """Returns the preset that has these values. Many sets use the same file names."""
    checksum = 0
    for raw in (splits[split] for split in ("train", "test") if split in splits):
        checksum = zlib.crc32(raw.images.data, checksum)
        checksum = zlib.crc32(b"" if raw.labels is None else raw.labels.data, checksum)
    return next((preset for preset in PRESETS.values() if preset.crc32 == checksum), None)


def mark_if_emnist(raw: RawSplit, file_name: str) -> None:
    """EMNIST stores its images transposed, and counts its letters from 1. Only a name can tell."""
    match = re.match(rf"emnist[-_]({'|'.join(_EMNIST)})[-_](train|test|t10k)", file_name.lower())
    if not match:
        return
    raw.notes += (f"EMNIST {match[1]}",)
    raw.is_transposed, raw.classes = True, _EMNIST[match[1]]
    if match[1] == "letters" and raw.labels is not None:
        names = np.asarray(raw.labels).astype(str).ravel()
        if not (is_letter := np.isin(names, [str(number) for number in range(1, 27)])).all():
            place = raw.place_of_label(int(is_letter.argmin()))
            raise DataError(f"{place}: EMNIST's letters have the labels 1 to 26; this has not.")
        raw.labels = names.astype(np.int32) - 1
