"""Files past the limits are refused before they take memory, and nothing is unpacked to disk."""

import gzip
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from purenet.data import DataError, load, read_picture
from purenet.data.readers import _csv, _files
from tests.data.idx_files import idx_bytes, idx_header
from tests.data.loading import npy_bytes, peak_bytes, picture_bytes, refusal, write, zipped

BLANK = np.zeros((2000, 28, 28), np.uint8)
TABLE = "label,0,1,2,3\n" + "1,0,0,0,0\n" * 20_000
SOURCES = {
    "a-idx3-ubyte": idx_bytes(BLANK),
    "a-idx3-ubyte.gz": gzip.compress(idx_bytes(BLANK)),
    "a.npy": npy_bytes(BLANK),
    "a.npz": zipped({"x.npy": npy_bytes(BLANK)}),
    "a.csv": TABLE,
    "a.csv.gz": gzip.compress(TABLE.encode()),
    "a.zip": zipped({"train.csv": TABLE}),
    "twice.zip": zipped({"train.csv.gz": gzip.compress(TABLE.encode())}),
}


def png_that_claims(side):
    contents = bytearray(picture_bytes(BLANK[0]))
    contents[16:24] = struct.pack(">II", side, side)
    contents[29:33] = struct.pack(">I", zlib.crc32(contents[12:29]))
    return bytes(contents)


def gzip_bomb(start, megabyte, count):
    return gzip.compress(start) + gzip.compress(megabyte) * count


@pytest.mark.parametrize("name", SOURCES)
def test_a_file_past_max_bytes_is_refused_until_that_is_raised(root, name):
    path = write(root / name, SOURCES[name])
    message, peak = peak_bytes(refusal, path, "max_bytes", max_bytes=50_000)
    assert "limit of 50,000" in message
    assert peak < 1_000_000
    assert len(load(path, max_bytes=10**7).train[0]) in (2000, 20_000)


@pytest.mark.parametrize("name", [name for name in SOURCES if name.endswith(("z", "zip"))])
def test_a_file_past_max_ratio_is_refused_until_that_is_raised(root, monkeypatch, name):
    monkeypatch.setattr(_files, "_BYTES_FREE_OF_RATIO", 10_000)
    refusal(path := write(root / name, SOURCES[name]), "max_ratio")
    assert len(load(path, max_ratio=10_000).train[0]) in (2000, 20_000)


def test_the_limit_counts_the_pictures_as_they_will_be_returned(root):
    path = write(root / "a.npy", npy_bytes(BLANK[:2]))
    refusal(path, "max_bytes", size=100_000)
    refusal(path, "max_bytes", max_bytes=4 * BLANK[:2].size, channels=3)
    assert load(path, max_bytes=4 * BLANK[:2].size).train[0].shape == (2, 28, 28, 1)
    for name in "abc":
        write(root / "pictures" / f"{name}.png", picture_bytes(BLANK[0]))
    assert "3 such pictures" in refusal(root / "pictures", "max_bytes", max_bytes=9000)


def test_a_long_bomb_is_stopped_as_early_as_a_short_one(root, monkeypatch):
    monkeypatch.setattr(_files, "_BYTES_FREE_OF_RATIO", 100_000)
    path = write(root / "a.csv.gz", gzip_bomb(b"", (b"1" + b",0" * 784 + b"\n") * 700, 3000))
    _, peak = peak_bytes(refusal, path, "max_ratio", max_ratio=10)
    assert peak < 5_000_000


def test_a_header_that_promises_gigabytes_allocates_nothing(root):
    bomb = gzip_bomb(idx_header(2**10, 2**10, 2**10), bytes(2**20), 2**10)
    liar = npy_bytes(BLANK[:1]).replace(b"(1, 28, 28), }       ", b"(99999999, 28, 28), }")
    for name, contents, option in [("a-ubyte.gz", bomb, "max_ratio"), ("a.npy", liar, None)]:
        assert peak_bytes(refusal, write(root / name, contents), option)[1] < 1_000_000


def test_an_endless_line_is_refused(root):
    path = write(root / "a.csv.gz", gzip_bomb(b"", b"0," * 2**19, 40))
    assert "line 1: longer than" in refusal(path, "max_bytes")


def test_a_huge_picture_is_refused_by_its_header_and_pillows_limit_stays(root):
    before = Image.MAX_IMAGE_PIXELS
    for side in (13_000, 60_000):
        refusal(write(root / "a.png", png_that_claims(side)), "max_pixels")
    path = write(root / "b.png", picture_bytes(BLANK[0]))
    with pytest.raises(DataError, match="max_pixels="):
        read_picture(path, max_pixels=783)
    assert read_picture(path, max_pixels=784).shape == (28, 28, 1)
    assert before == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    "name", ["../train.csv", "/train.csv", "a/../../train.csv", "..\\train.csv"]
)
def test_a_member_that_points_outside_is_refused(root, name):
    path = write(root / "inner" / "a.zip", zipped({name: TABLE[:99]}))
    assert "points outside" in refusal(path)
    assert set(root.rglob("*")) == {path.parent, path}


def test_a_method_that_cannot_be_unpacked_in_pieces_is_refused(root):
    assert "Unpack" in refusal(write(root / "a.zip", zipped({"a.csv": "1"}, zipfile.ZIP_BZIP2)))


@pytest.mark.slow
def test_a_table_takes_little_more_memory_than_its_pictures(root, monkeypatch):
    monkeypatch.setattr(_csv, "_BLOCK_CHARACTERS", 200_000)
    load(write(root / "first.csv", TABLE[:24]))  # Imports pyarrow.
    data, peak = peak_bytes(load, write(root / "a.csv", ("1" + ",10" * 100 + "\n") * 50_000))
    assert peak < 1.7 * data.train[0].nbytes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
def test_bombs_at_the_default_limits_are_refused_under_a_memory_cap(root):
    row = b"1" + b",0" * 784 + b"\n"
    write(root / "a.csv.gz", gzip_bomb(b"", row * 700, 30_000))
    write(root / "a-ubyte.gz", gzip_bomb(idx_header(2**15, 2**10, 2**10), bytes(2**20), 2**15))
    write(root / "a.png", png_that_claims(50_000))
    with (root / "a.csv").open("wb") as sparse:
        sparse.truncate(20 << 30)
    program = """
import resource, sys, purenet as pn
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
for path in sys.argv[1:]:
    try:
        pn.data.load(path)
    except pn.data.DataError as error:
        print(error.option)
"""
    command = [sys.executable, "-c", program, *sorted(root.iterdir())]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.split() == ["max_bytes", "max_bytes", "max_ratio", "max_pixels"], done.stderr
