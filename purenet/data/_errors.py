"""What loading data can raise."""


class DataError(Exception):
    """A file is missing, damaged, or not what its name says. The message names it and the cause."""


class DataUnavailableError(DataError):
    """The data set is not on this machine and cannot be downloaded.

    Nothing that the caller supplied is at fault, so this is the one error after which falling
    back to other data can be right.
    """
