"""Everything that defines a convolution but its arrays."""

import dataclasses

from purenet.core import Drop
from purenet.kernels._window import Window


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A convolution, and the pool and the dropout behind it if there are any.

    `exact` asks for full float32 products, where a GPU would otherwise round to tf32.
    """

    window: Window
    groups: int = 1
    exact: bool = False
    pool: Window | None = None
    drop: Drop | None = None

    def __str__(self) -> str:
        parts = [str(self.window)]
        if self.groups > 1:
            parts.append(f"{self.groups} groups")
        if self.exact:
            parts.append("highest precision")
        if self.pool and (self.pool.cells > 1 or self.pool.output != self.pool.input):
            parts.append(f"pool {self.pool}")
        return "; ".join(parts)
