"""What `--data` means."""

import dataclasses
import os

import purenet as pn
from experiments._command import UsageError, warn


def load(
    source: str | None, train_examples: int | None, test_examples: int | None
) -> tuple[pn.data.Dataset, str | None]:
    """The data, cut to the limits, and why the sample stands in for MNIST if it does."""
    fallback = None
    if source in (None, "mnist"):
        try:
            data = pn.data.mnist()
        except pn.data.DataUnavailableError as error:
            if source is not None:
                raise
            data, fallback = pn.data.mnist_sample(), str(error)
            warn(f"training on the bundled SAMPLE, not on full MNIST.\n{error}")
    elif source == "sample":
        data = pn.data.mnist_sample()
    elif source and os.path.isdir(os.path.expanduser(source)):
        data = pn.data.mnist(source)
    else:
        raise UsageError(
            f"--data must be mnist, sample or a folder of IDX files, and {source!r} is no folder"
        )
    train = data.train[0][:train_examples], data.train[1][:train_examples]
    test = data.test[0][:test_examples], data.test[1][:test_examples]
    return dataclasses.replace(data, train=train, test=test), fallback
