"""A sheet of paper on a darker table, which would pass for one broad, light stroke."""

import numpy as np
from scipy import ndimage

_SMALLEST_PHOTO, _LEAST_STEP = 64, 0.25
# No light digit is at once as broad, as rectangular and as free of holes as a sheet.
_LEAST_BREADTH, _LEAST_FILL, _MOST_HOLES = 0.5, 0.87, 0.1


def sheet_alone(grey: np.ndarray, ink: np.ndarray) -> np.ndarray | None:
    """The picture with paper in place of the table, if `ink` is mostly a sheet; else None."""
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
