"""Tells what a file or a set of files holds: "IDX", "arrays", "table", "pictures" or "zip"."""

import re
from collections.abc import Iterable
from pathlib import Path

from purenet.data import _npy, _picture
from purenet.data._errors import DataError, listed
from purenet.data._files import File
from purenet.data._names import name_of
from purenet.data._options import Options
from purenet.data._stream import opened

_PICTURE_START = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}|P[1-6]\r?\n", re.DOTALL
)
_DOCUMENTS = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.md|\.txt|\.cff)?$|.*submission.*\.csv", re.IGNORECASE
)


def without_documents(files: Iterable[File]) -> list[File]:
    """Leaves out READMEs, licences and Kaggle's sample submissions."""
    return [file for file in files if not _DOCUMENTS.match(file.parts[-1])]


def kind_by_name(file: File) -> str | None:
    if file.suffix in _picture.SUFFIXES:
        return "pictures"
    if file.suffix in (".npy", ".npz"):
        return "arrays"
    if file.suffix in (".csv", ".tsv"):
        return "table"
    is_idx = re.search(r"(ubyte|[-._]idx\d?)(\.gz)?$", file.parts[-1].lower())
    return "IDX" if is_idx else None


def kind_by_bytes(file: File, options: Options) -> str:
    with opened(file, options) as stream:
        start = stream.read(16)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if start.startswith(_npy.MAGIC):
        return "arrays"
    if re.match(rb"\0\0[\x08-\x0e][\x01-\x04]", start):
        return "IDX"
    # A damaged file goes to the reader that its name asks for, whose message will fit best.
    return "pictures" if _PICTURE_START.match(start) else kind_by_name(file) or "table"


def main_kind(files: list[File], path: Path) -> str:
    """The kind to read, where a folder or a zip holds several."""
    kinds = [kind for kind in map(kind_by_name, files) if kind]
    if not kinds:
        if any(file.parts in (("xl", "workbook.xml"), ("content.xml",)) for file in files):
            raise DataError(f"{path}: is a spreadsheet's own file. Save it as CSV.")
        held = f"only {listed('/'.join(file.parts) for file in files)}" if files else "no files"
        raise DataError(f"{path}: has no IDX, NumPy, CSV or picture files; it holds {held}.")
    # Pictures come with a table of notes, and tables with a few previews.
    pictures = [file.size for file in files if kind_by_name(file) == "pictures"]
    others = [file.size for file in files if kind_by_name(file) not in ("pictures", None)]
    outweigh = len(pictures) > len(others) and sum(pictures) > sum(others)
    if outweigh or len(pictures) > 10 * len(others):
        return "pictures"
    # Kaggle offers one set in several forms at once; this is the order of their speed.
    splits = {kind_by_name(file) for file in files if name_of(file).split} - {None, "pictures"}
    return next(kind for kind in ("IDX", "arrays", "table") if kind in (splits or kinds))
