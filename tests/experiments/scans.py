"""Digits as people bring them, made from digits in MNIST's form. Each takes (digit, random)."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage


def enlarged(digit, side):
    return np.clip(Image.fromarray(digit).resize((side, side), Image.Resampling.BICUBIC), 0, 1)


def placed(ink, height, width, random):
    top, left = (random.integers(room + 1) for room in np.subtract((height, width), ink.shape))
    sheet = np.zeros((height, width), np.float32)
    sheet[top : top + ink.shape[0], left : left + ink.shape[1]] = ink
    return sheet


def jpeg(picture, quality):
    file = io.BytesIO()
    Image.fromarray(np.uint8(np.clip(picture, 0, 1) * 255)).save(file, "jpeg", quality=quality)
    return np.asarray(Image.open(file)) / 255


def inverted(digit, random):
    return 1 - digit


def small_and_off_centre(digit, random):
    return placed(enlarged(digit, 20), 28, 28, random)


def large_and_off_centre(digit, random):
    return 1 - placed(enlarged(digit, random.integers(40, 100)), 120, 160, random)


def tightly_cropped(digit, random):
    ink = enlarged(digit, 84)
    rows, columns = (np.flatnonzero(ink.max(axis) > 0.2) for axis in (1, 0))
    return 1 - ink[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]


def thin(digit, random):
    """Only the ridge of each stroke, a pixel or two of the digit's hundred."""
    depth = ndimage.distance_transform_edt(enlarged(digit, 140) > 0.3)
    return 1.0 - ((ndimage.gaussian_laplace(depth, 1.2) < -0.3) & (depth > 1.5))


def noisy_jpeg(digit, random):
    ink = placed(enlarged(digit, 64), 96, 96, random)
    return jpeg(0.7 - 0.45 * ink + random.normal(0, 0.06, ink.shape), 40)


def unevenly_lit(digit, random):
    """Blue ink on cream paper, in a light that falls off, with a shadow's edge across it."""
    ink = placed(enlarged(digit, 80), 120, 120, random)[..., None]
    y, x = np.mgrid[-1:1:120j, -1:1:120j][..., None]
    angle = random.uniform(0, 2 * np.pi)
    along = x * np.cos(angle) + y * np.sin(angle)
    light = (0.75 + 0.15 * along - 0.05 * (x**2 + y**2)) * (0.85 + 0.15 * np.tanh(20 * x))
    colors = (1 - ink) * [1, 0.97, 0.88] + ink * [0.15, 0.2, 0.55]
    return jpeg(colors * light + random.normal(0, 0.015, colors.shape), 75)


def framed_and_specked(digit, random):
    sheet = 0.9 - 0.6 * np.pad(enlarged(digit, 70), 25)
    sheet[random.integers(0, 120, 8), random.integers(0, 120, 8)] = 0.1
    return np.pad(sheet, ((4, 0), (3, 6)), constant_values=0.1)


def chalk(digit, random):
    ink = placed(enlarged(digit, 56), 80, 100, random)
    return np.linspace(0.15, 0.35, 100) + 0.5 * ink + random.normal(0, 0.03, ink.shape)


CHANGES = [
    inverted,
    small_and_off_centre,
    large_and_off_centre,
    tightly_cropped,
    thin,
    noisy_jpeg,
    unevenly_lit,
    framed_and_specked,
    chalk,
]


def scan(change, digit, random):
    """digit: (28, 28, 1) -> (height, width, channels)."""
    return np.atleast_3d(np.clip(change(digit[..., 0], random), 0, 1)).astype(np.float32)
