"""Brings an image to MNIST's form: light on black, fitted in 20 x 20, and centred in 28 x 28.

1. It finds whether the ink is darker or lighter than the paper, and evens out the light.
2. It drops specks, frames along the edge, and a darker table around the sheet.
3. It thickens thin strokes, then fits the digit and centres it by mass.

It expects one upright digit on plain paper, and neither separates digits nor removes ruled lines.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

SIDE, _BOX, _MIDDLE = 28, 20, 14
_LARGEST_SIDE, _FINE_SIDE = 768, 120  # Images are searched at the one, and redrawn at the other.
_THIN_STROKE, _USUAL_STROKE = 1.8, 2.4  # In pixels of the result.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, as in Pillow.

_WIDEST_STROKE = 0.45  # Of the image's longer side. Anything wider is paper, or a shadow on it.
_LEAST_CONTRAST, _CLEAR_CONTRAST = 0.04, 0.25
_FEWEST_PIXELS = 6
_MARGIN = 0.2  # What reaches in from the edge and stays this near it is a frame or a table top.
_SPECK, _STRAY = 0.02, 0.3  # The least ink in a near and in a far piece, beside the main one's.

_SMALLEST_PHOTO, _LEAST_STEP = 64, 0.25
# No light digit is at once as broad, as rectangular and as free of holes as a sheet.
_LEAST_BREADTH, _LEAST_FILL, _MOST_HOLES = 0.5, 0.87, 0.1


def to_digit_form(image: np.ndarray) -> np.ndarray | None:
    """(height, width, channels) -> (28, 28, 1), or None where there is no ink.

    An image that has the form already comes back as it is.
    """
    grey = _to_grey(image)
    if _has_the_form(grey):
        return grey[..., None]
    if max(grey.shape) > _LARGEST_SIDE:
        grey = _resized(grey, *_shape_within(grey, _LARGEST_SIDE))
    ink = _find_ink(grey)
    if ink is not None and (paper := _sheet_alone(grey, ink)) is not None:
        ink = _find_ink(paper)
    if ink is None:
        return None
    ink = np.pad(_cropped(ink, 0), 1)
    if max(ink.shape) < _FINE_SIDE:
        ink = _redrawn(ink, _FINE_SIDE)
    small = _redrawn(_cropped(_thickened(ink), 0.3), _BOX)
    return _centred(small / small.max())[..., None]


def fitted(image: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """The image stretched to (height, width, channels), with 1 or 3 channels if not its own."""
    height, width, channels = shape
    if image.shape[2] != channels:
        image = _to_grey(image)[..., None]
    if image.shape[:2] != (height, width):
        planes = [_resized(plane, height, width) for plane in np.moveaxis(image, 2, 0)]
        image = np.stack(planes, 2)
    return np.broadcast_to(image, shape)


def _to_grey(image: np.ndarray) -> np.ndarray:
    """(height, width, channels) -> (height, width)."""
    return image[..., :3] @ _LUMA if image.shape[2] >= 3 else image[..., 0]


def _resized(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    """plane: (height, width). Shrinking averages, so no thin line falls between the samples."""
    image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def _has_the_form(grey: np.ndarray) -> bool:
    if grey.shape != (SIDE, SIDE) or grey.max() < 0.9:
        return False
    off_centre = np.abs(np.subtract(ndimage.center_of_mass(grey), _MIDDLE)).max()
    return off_centre <= 1 and _BOX - 2 <= max(_cropped(grey, 0).shape) <= _BOX


def _thickened(ink: np.ndarray) -> np.ndarray:
    """A pen's line on a large sheet would shrink to a faint hair."""
    pixel = max(_cropped(ink, 0.3).shape) / _BOX
    outline = np.hypot(*np.gradient(np.pad(ink, 2))).sum()
    stroke = 2 * ink.sum() / outline  # A line's area is its width times half its outline.
    if stroke >= _THIN_STROKE * pixel:
        return ink
    reach = (_USUAL_STROKE * pixel - stroke) / 2 * _BOX / (_BOX - _USUAL_STROKE)
    ink = np.pad(ink, int(reach) + 2)
    distance = ndimage.distance_transform_edt(ink < 0.4 * ink.max())
    return np.clip(reach + 0.5 - distance, 0, 1)


def _centred(small: np.ndarray) -> np.ndarray:
    corner = np.round(_MIDDLE - np.array(ndimage.center_of_mass(small))).astype(int)
    room = SIDE - np.array(small.shape)
    before = np.clip(corner, 0, room)
    return np.pad(small, np.stack([before, room - before], 1))


def _cropped(ink: np.ndarray, least: float) -> np.ndarray:
    return ink[ndimage.find_objects((ink > least * ink.max()).astype(np.uint8))[0]]


def _redrawn(ink: np.ndarray, side: int) -> np.ndarray:
    height, width = _shape_within(ink, side)
    image = Image.fromarray(np.ascontiguousarray(ink, np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.LANCZOS)).clip(0, 1)


def _shape_within(plane: np.ndarray, side: int) -> list[int]:
    return [max(round(size * side / max(plane.shape)), 1) for size in plane.shape]


def _find_ink(grey: np.ndarray) -> np.ndarray | None:
    """grey: (height, width). Gives 0 for paper and 1 for full ink, or None for a blank image."""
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
    # Paper between strokes stands out as strokes do, but it has the shade of the image's rim.
    rim = ndimage.median_filter(_resized(grey, 16, 16), 17, mode="nearest")
    above = grey - _resized(rim, *grey.shape)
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


def _sheet_alone(grey: np.ndarray, ink: np.ndarray) -> np.ndarray | None:
    """Paints paper over the table under a sheet, or returns None if `ink` is not mostly a sheet.

    A sheet on a darker table would otherwise pass for one broad, light stroke.
    """
    if min(grey.shape) < _SMALLEST_PHOTO:
        return None
    smooth = ndimage.gaussian_filter(grey, 1)
    table = np.median(np.concatenate([smooth[0], smooth[-1], smooth[:, 0], smooth[:, -1]]))
    if (step := np.percentile(smooth, 95) - table) < _LEAST_STEP:
        return None
    pieces, _ = ndimage.label(smooth > table + 0.4 * step)
    bright = pieces == 1 + np.bincount(pieces.ravel())[1:].argmax()
    sheet = ndimage.binary_fill_holes(bright)
    if (ink[bright] > 0).mean() < 0.5 or bright.sum() < (1 - _MOST_HOLES) * sheet.sum():
        return None
    depth = ndimage.distance_transform_edt(np.pad(sheet, 1))[1:-1, 1:-1]
    short, long = _smallest_rectangle(np.argwhere(depth == 1))
    if short < _LEAST_BREADTH * long or sheet.sum() < _LEAST_FILL * short * long:
        return None
    outside = depth < 2 + 0.05 * depth.max()  # The sheet's edge is blurred, or casts a shadow.
    # A stroke that ends near the edge must not be drawn on outward.
    paper = ndimage.grey_closing(smooth, int(0.2 * depth.max()) | 1)
    nearest = ndimage.distance_transform_edt(outside, return_distances=False, return_indices=True)
    return np.where(outside, paper[tuple(nearest)], grey)


def _smallest_rectangle(points: np.ndarray) -> np.ndarray:
    """points: (count, 2). The short and the long side of the rectangle around them, at any turn."""
    angles = np.radians(np.arange(180))
    extents = np.ptp(points @ [np.cos(angles), np.sin(angles)], axis=0).reshape(2, 90) + 1
    return np.sort(extents[:, extents.prod(axis=0).argmin()])
