"""Sees broadcasting operands as matrices, rows, columns and scalars, which the kernel can load."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class MatrixView:
    rows: int
    columns: int
    shapes: tuple[tuple[int, int], ...]  # Of each operand; a size is either full or 1.


def matrix_view(shapes: Sequence[tuple[int, ...]]) -> MatrixView | None:
    """Splits the axes in two, as early as possible, so that no operand repeats within a part."""
    full = np.broadcast_shapes(*shapes)
    for cut in range(len(full) + 1):
        rows, columns = math.prod(full[:cut]), math.prod(full[cut:])
        views = tuple((math.prod(shape[:cut]), math.prod(shape[cut:])) for shape in shapes)
        if all(height in (1, rows) and width in (1, columns) for height, width in views):
            return MatrixView(rows, columns, views)
    return None
