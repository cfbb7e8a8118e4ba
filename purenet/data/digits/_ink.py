"""Telling a digit's ink from its paper, whichever is the darker and however the paper is lit."""

import numpy as np
from scipy import ndimage

from purenet.data.digits._resizing import resized

_WIDEST_STROKE = 0.45  # Of the picture's longer side. Anything wider is paper, or a shadow on it.
_LEAST_CONTRAST, _CLEAR_CONTRAST = 0.04, 0.25
_FEWEST_PIXELS = 6
_MARGIN = 0.2  # What reaches in from the edge and stays this near it is a frame or a table top.
_SPECK, _STRAY = 0.02, 0.3  # The least ink in a near and in a far piece, beside the main one's.


def find_ink(grey: np.ndarray) -> np.ndarray | None:
    """grey: (height, width). Gives 0 for paper and 1 for full ink, or None for a blank picture."""
    if min(grey.shape) < 2:
        return None
    ink = _contrast(ndimage.gaussian_filter(grey, max(grey.shape) / 800 + 0.4))
    # Noise shows in the steps between pixels along both axes, and a stroke only across itself.
    noise = 1.5 * min(np.percentile(np.abs(np.diff(ink, axis=axis)), 40) for axis in (0, 1))
    ink = np.maximum(ink - np.percentile(ink, 25) - noise, 0)
    least = max(_LEAST_CONTRAST, 6 * noise)
    if ink.max() < least:
        return None
    pieces, count = ndimage.label(ink > max(0.25 * ink.max(), 3 * noise), np.ones((3, 3)))
    digit = np.isin(pieces, _pieces_of_the_digit(ink, pieces, count))
    if digit.sum() < _FEWEST_PIXELS or ink[digit].max() < least:
        return None
    ink = np.clip(ink / np.percentile(ink[digit], 80), 0, 1)
    return np.where(ndimage.binary_dilation(digit, np.ones((3, 3))), ink, 0)


def _contrast(grey: np.ndarray) -> np.ndarray:
    """How far each pixel is from the paper around it, toward the side that the ink is on."""
    window = int(_WIDEST_STROKE * max(grey.shape)) | 1
    dark = ndimage.grey_closing(grey, window) - grey
    light = grey - ndimage.grey_opening(grey, window)
    # Paper between strokes stands out as strokes do, but it has the shade of the picture's rim.
    rim = ndimage.median_filter(resized(grey, 16, 16), 17, mode="nearest")
    above = grey - resized(rim, *grey.shape)
    if (np.clip(above, 0, light) ** 4).sum() > (np.clip(-above, 0, dark) ** 4).sum():
        return light
    paper = grey + dark
    return dark * paper.max() / np.maximum(paper, paper.max() / 4 + 1e-6)  # Shade dims ink too.


def _pieces_of_the_digit(ink: np.ndarray, pieces: np.ndarray, count: int) -> np.ndarray:
    numbers = np.arange(1, count + 1)
    masses = ndimage.sum_labels(ink**2, pieces, numbers)
    boxes = np.array([[(s.start, s.stop) for s in box] for box in ndimage.find_objects(pieces)])
    starts, stops = boxes[..., 0], boxes[..., 1]
    sizes = (stops - starts).max(1)

    middle = np.zeros(ink.shape)
    middle[tuple(slice(int(_MARGIN * n), n - int(_MARGIN * n)) for n in ink.shape)] = 1
    at_edge = ((starts == 0) | (stops == ink.shape)).any(1)
    clutter = at_edge & (ndimage.mean(middle, pieces, numbers) < 0.05)
    # Clear ink with nothing inside it is a tightly cropped digit; faint ink is the light's fall.
    if ink.max() < _CLEAR_CONTRAST or (sizes[~clutter] > 0.1 * max(ink.shape)).any():
        masses[clutter] = 0

    main = masses.argmax()
    gaps = np.maximum(starts - stops[main], starts[main] - stops).max(1)
    return numbers[masses > np.where(gaps < 0.3 * sizes[main], _SPECK, _STRAY) * masses[main]]
