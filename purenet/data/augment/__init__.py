"""Random changes to images, on the device. Each is `f(key, images) -> images`.

    from purenet.data.augment import Compose, Cutout, Rotate, Shift

    pn.fit(..., augment=Compose([Rotate(10), Shift(2), Cutout(8)]))

Images are (batch, height, width, channels) floats or integers, and keep their dtype. Each gets its
own draw, which depends only on the key, the augmentation's kind and the image's row.
`MixUp`, `CutMix` and `Compose(targets="mask")` change the targets too, so they are
`f(key, images, targets) -> (images, targets)`.
"""

from purenet.data.augment._transforms import (
    Compose,
    CutMix,
    Cutout,
    Flip,
    MixUp,
    RandomResizedCrop,
    Rotate,
    Scale,
    Shift,
)

__all__ = [
    "Compose",
    "CutMix",
    "Cutout",
    "Flip",
    "MixUp",
    "RandomResizedCrop",
    "Rotate",
    "Scale",
    "Shift",
]
