"""Seeded damage to good files: each gives valid arrays, or a `DataError` that names it."""

import gzip
import random
import warnings

import numpy as np
import pytest

from purenet.data import DataError, load
from tests.data.idx_files import idx_bytes
from tests.data.loading import npy_bytes, picture_bytes, write, zipped
from tests.data.test_table import ORDINARY

PIXELS = np.arange(0, 240, 5, np.uint8).reshape(3, 4, 4)
LABELS = np.uint8([1, 0, 2])
IDX = {"train-images-idx3-ubyte": idx_bytes(PIXELS), "train-labels-idx1-ubyte": idx_bytes(LABELS)}
ARRAYS = {"x.npy": npy_bytes(PIXELS / 255), "y.npy": npy_bytes(np.array(["b", "a", "c"]))}
PICTURES = {"train/a/1.png": picture_bytes(PIXELS[0]), "train/b/1.png": picture_bytes(PIXELS[1])}
SEEDS = {
    "a.csv": [text.encode() if isinstance(text, str) else text for text in ORDINARY.values()],
    "a-idx3-ubyte": [idx_bytes(PIXELS), gzip.compress(idx_bytes(PIXELS), mtime=0)],
    "a.npy": [npy_bytes(PIXELS), npy_bytes(np.asfortranarray(PIXELS / 255))],
    "a.zip": [zipped(members, method) for members in (IDX, ARRAYS, PICTURES) for method in (0, 8)],
    "a.png": [
        picture_bytes(PIXELS[0], form) for form in ("PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM")
    ],
}
PIECES = [
    b",",
    b";",
    b"\t",
    b" ",
    b'"',
    b"\n",
    b"\r",
    b"\0",
    b"-",
    b".",
    b"#",
    b"e99",
    b"\xff",
    b"9" * 40,
    b"label",
    b"nan",
    b"\xff\xff\xff\x7f",
]
OPTIONS = [{}] * 6 + [
    {"label": "last"},
    {"label": "none"},
    {"label": 2, "ignore": [1]},
    {"header": True},
    {"header": False},
    {"shape": (2, 2)},
    {"size": 3, "channels": 3},
    {"scale": 4000},
    {"classes": "a,b,7"},
]


def damaged(contents, chance):
    contents = bytearray(contents)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(contents) + 1)
        span = slice(at, at + chance.choice([0, 1, 1, 4, 30]))
        piece = chance.choice([b"", chance.randbytes(1), chance.choice(PIECES), contents[span] * 2])
        # Overwriting keeps a binary file's offsets, so the damage gets further in.
        contents[slice(at, at + len(piece)) if chance.random() < 0.5 else span] = piece
    return bytes(contents)


def check(path, options):
    try:
        with warnings.catch_warnings(action="ignore"):
            data = load(path, max_pixels=10**6, **options)
    except DataError as error:
        message = str(error)
    else:
        images, labels = data.train
        assert (images.dtype, images.ndim) == (np.float32, 4)
        assert 0 <= images.min() <= images.max() <= 1
        if labels is not None:
            assert (labels.dtype, labels.shape) == (np.int32, images.shape[:1])
            assert 0 <= labels.min() <= labels.max() < len(data.classes)
        return "loaded"
    assert path.name in message
    return "refused"


@pytest.mark.parametrize("rounds", [100, pytest.param(2500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*SEEDS, "members.zip"])
def test_a_damaged_file_loads_or_is_refused_but_never_crashes(root, name, rounds):
    chance, outcomes = random.Random(rounds), set()
    for _ in range(rounds * (3 if name == "a.csv" else 1)):
        if name in SEEDS:
            contents = damaged(chance.choice(SEEDS[name]), chance)
        else:  # Damage that the zip's checksums do not catch.
            members = dict(chance.choice([IDX, ARRAYS, PICTURES]))
            member = chance.choice(list(members))
            contents = zipped(members | {member: damaged(members[member], chance)})
        outcomes.add(check(write(root / name, contents), chance.choice(OPTIONS)))
    assert outcomes == {"loaded", "refused"}
