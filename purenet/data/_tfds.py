"""`tfds:NAME[:SPLIT]`."""

from purenet.data._errors import DataError
from purenet.data._mnist import mnist
from purenet.data._options import Options
from purenet.data._part import Part


def read_tfds(source: str, options: Options) -> tuple[dict[str, Part], str]:
    if source != "tfds:mnist":
        raise DataError(f"{source}: only tfds:mnist can be read so far.")
    data = mnist()
    splits = {"train": data.train, "test": data.test or data.train}
    return {
        name: Part(images=images, labels=labels, name=source, white=1)
        for name, (images, labels) in splits.items()
    }, data.source
