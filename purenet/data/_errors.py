"""What loading data can raise."""

import re
from collections.abc import Iterable

from purenet.text import printable, without_url_secrets


class DataError(Exception):
    """A file is missing, damaged, or not what its name says. The message names it and the cause.

    Attributes:
        option: The option of `load` that settles the matter, or None: by default the first that
            the message names. It spells each in backticks, as `label="first"`, so a command line
            can put its own flag there.
    """

    def __init__(self, *lines: object, option: str | None = None) -> None:
        # They name the user's files, in whose names anything may stand.
        super().__init__(*(printable(without_url_secrets(str(line))) for line in lines))
        self.option = option or next(iter(re.findall(r"`([a-z_]+)=", str(self))), None)

    def __str__(self) -> str:
        return "\n".join(self.args)


class DataUnavailableError(DataError):
    """The data set is not on this machine and cannot be downloaded.

    Nothing that the caller supplied is at fault, so this is the one error after which falling
    back to other data can be right.
    """


def quoted(text: str) -> str:
    """A file's text for a message: short, and with no control characters."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listed(names: Iterable[str], most: int = 8) -> str:
    """Names for a message: the first `most`, and a count of the rest."""
    names = [name if name.isprintable() else repr(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")
