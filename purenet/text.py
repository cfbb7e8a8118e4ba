"""Users' text, made fit for a terminal or for a page that others will read."""

import re
import sys
import unicodedata
from collections.abc import Container, Sequence
from typing import TextIO

__all__ = ["aligned", "printable", "without_absolute_paths"]

_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
_ABSOLUTE_PATH = re.compile(
    r"""
    (?: (?<![\w.~/\\<)\]}*%+-]) | (?<=\\[nt]) )     # Not inside a word or a relative path.
    (?: file:/+ | /(?!/) | (?<!:)//+ | ~\w[\w.-]*/ | [A-Za-z]:(?:\\+|/(?!/)) | \\\\+ ) (?=\S)
    (?P<folders> (?:
        # A folder's name may hold spaces, but it ends before the next clause, flag or path.
        (?: (?!;\s|\s--) [^/\\()"\n] | \([^/\\()\n]*\) )+ (?<![\s=:,;'\[])
        [/\\]+ (?=[^\s"',;)])
    )* )
    (?P<name> [\w.-]* )
    """,
    re.VERBOSE,
)
_HOMES = re.compile(r"(?:.*[/\\])?(?:home|Users)[/\\]+")


def printable(text: str, stream: TextIO | None = None) -> str:
    """One line, with all that a terminal would act on or hide spelled out, as in `\\x1b`.

    So is every letter that the encoding of `stream` lacks.

        print(pn.text.printable(data.classes[0], sys.stdout))
    """
    if not text.isprintable():
        text = "".join(ascii(c)[1:-1] if unicodedata.category(c) in _INVISIBLE else c for c in text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def aligned(rows: Sequence[Sequence[object]], *, right: Container[int] = ()) -> list[str]:
    """A line for each row, with its cells `printable` and in columns. `right` are flush right."""
    from rich.cells import cell_len  # Its tables take minutes for the rows of a whole test set.

    cells = [[printable(str(cell), sys.stdout) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    return ["  ".join(map(padded, range(len(row)), row)).rstrip() for row in cells]


def without_absolute_paths(text: str) -> str:
    """The text with each absolute path cut to its last name, and a home folder to `~`.

    pn.text.without_absolute_paths("pictures in /home/ada/scans")  # pictures in .../scans
    """
    return _ABSOLUTE_PATH.sub(
        lambda path: "~" if _HOMES.fullmatch(path["folders"]) else f".../{path['name']}", text
    )
