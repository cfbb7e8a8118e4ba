"""What is known of published sets, beyond what their files say."""

import re
import string
import zlib
from collections.abc import Iterable

import numpy as np

from purenet.data._errors import DataError
from purenet.data._part import Part

DIGITS = tuple(string.digits)
FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
KMNIST = ("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo")
_MERGED = tuple(string.digits + string.ascii_uppercase + "abdefghnqrt")
_EMNIST = {
    "byclass": tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase),
    "bymerge": _MERGED,
    "balanced": _MERGED,
    "letters": tuple(string.ascii_lowercase),
    "digits": DIGITS,
    "mnist": DIGITS,
}
# The checksum is of the four arrays' values, so packing does not matter.
_BY_CRC32 = {0x1939F699: ("MNIST", DIGITS), 0xC7A95B27: ("Fashion-MNIST", FASHION)}


def recognised(arrays: Iterable[np.ndarray]) -> tuple[str, tuple[str, ...]] | tuple[None, None]:
    """The name and classes of the set with these training and test images and labels."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return _BY_CRC32.get(checksum, (None, None))


def emnist_set(file_name: str) -> str | None:
    """Only the name of a file tells that it is EMNIST's."""
    match = re.match(rf"emnist[-_]({'|'.join(_EMNIST)})[-_](train|test|t10k)", file_name.lower())
    return match[1] if match else None


def mark_as_emnist(part: Part, which: str) -> None:
    """EMNIST stores its pictures transposed, and counts its letters from 1."""
    part.is_transposed, part.classes = True, _EMNIST[which]
    if which == "letters" and part.labels is not None:
        names = np.asarray(part.labels).astype(str).ravel()
        if not (is_letter := np.isin(names, [str(number) for number in range(1, 27)])).all():
            place = part.place_of_label(int(is_letter.argmin()))
            raise DataError(f"{place}: EMNIST's letters have the labels 1 to 26; this has not.")
        part.labels = names.astype(np.int32) - 1
