"""The loops of a sliding window, for any rank, stride, padding and dilation.

Each target pixel reads some source pixels, one under each tap. Padding is never read or multiplied.
Instead the targets are sorted into regions, in each of which all pixels have the same taps inside
the source: for a padded 3x3 window, the middle, four edges and four corners. A transposed window
has such regions for each phase of its strides. Pixels are numbered through the whole batch.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from purenet.kernels._window import Window
from purenet.kernels.native.loops import Index, Kernel


class Box(NamedTuple):
    """Some whole images, or some rows of one. So its pixels have consecutive numbers."""

    images: tuple[Index, Index]
    rows: tuple[Index, Index]

    def pixels(self, size: Sequence[int]) -> tuple[Index, Index]:
        """The first pixel's number and the one past the last, in images of this size."""
        first = self.images[0] * size[0] + self.rows[0]
        last = (self.images[1] - 1) * size[0] + self.rows[1]
        return first * math.prod(size[1:]), last * math.prod(size[1:])


@dataclasses.dataclass(frozen=True)
class Boxes:
    """A batch, cut into boxes of at most so many `images` and `rows`."""

    batch: int
    size: tuple[int, ...]
    images: int
    rows: int

    @classmethod
    def of(cls, batch: int, size: tuple[int, ...], pixels: int) -> "Boxes":
        """Each has up to so many pixels, or one row."""
        images = evened(batch, pixels // math.prod(size))
        return cls(batch, size, images, evened(size[0], pixels // math.prod(size[1:])))

    @property
    def most_pixels(self) -> int:
        return self.images * self.rows * math.prod(self.size[1:])

    @property
    def count(self) -> int:
        return -(-self.batch // self.images) * self._bands

    def box(self, k: Kernel, number: Index) -> Box:
        image = number // self._bands * self.images
        row = number % self._bands * self.rows if self._bands > 1 else 0
        return Box(
            (image, k.minimum(image + self.images, self.batch)),
            (row, k.minimum(row + self.rows, self.size[0])),
        )

    @property
    def _bands(self) -> int:
        return -(-self.size[0] // self.rows)


def evened(count: int, most: int) -> int:
    """The size of the fewest and most equal parts."""
    return -(-count // -(-count // max(most, 1)))


class _Run(NamedTuple):
    """Along one axis: the targets `phase + i * period` for i in [start, stop).

    They have so many `taps` inside the source, the first of which is `tap`, and lies on the source
    `source + i * stride`.
    """

    phase: Index
    start: Index
    stop: Index
    source: Index
    tap: Index
    taps: Index


@dataclasses.dataclass(frozen=True)
class _Axis:
    """From each tap of a run to its next, the source moves by `gap` and the tap by `tap_step`."""

    sources: int
    targets: int
    size: int
    period: int
    stride: int
    gap: int
    tap_step: int
    runs: tuple[_Run, ...] = ()

    @classmethod
    def of(cls, window: Window, axis: int, transposed: bool) -> "_Axis":
        inputs, outputs, size = window.input[axis], window.output[axis], window.size[axis]
        stride, gap, low = window.strides[axis], window.dilation[axis], window.padding[axis][0]
        if not transposed:
            plain = cls(inputs, outputs, size, 1, stride, gap, 1)
            return dataclasses.replace(plain, runs=tuple(plain._runs(0, -low, 0, size)))
        common = math.gcd(stride, gap)
        turned = cls(outputs, inputs, size, stride, 1, gap // common, -stride // common)
        runs: list[_Run] = []
        for phase in range(min(stride, inputs)):
            taps = [tap for tap in range(size) if (phase + low - tap * gap) % stride == 0]
            last = max(taps, default=0)
            runs += turned._runs(phase, (phase + low - last * gap) // stride, last, len(taps))
        return dataclasses.replace(turned, runs=tuple(runs))

    def _runs(self, phase: int, source: int, tap: int, taps: int) -> Iterator[_Run]:
        """Splits a phase by which of its taps lie inside the source."""
        under = source + np.arange(len(range(phase, self.targets, self.period))) * self.stride
        first, end = (np.clip(-((under - edge) // self.gap), 0, taps) for edge in (0, self.sources))
        changes = np.flatnonzero((np.diff(first) != 0) | (np.diff(end) != 0)) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(under)]):
            skipped, count = int(first[start]), int(end[start] - first[start])
            own = source + skipped * self.gap, tap + skipped * self.tap_step, count
            yield _Run(phase, start, stop, *own)


@dataclasses.dataclass(frozen=True)
class Region:
    """Target pixels that have the same taps inside the source."""

    k: Kernel
    axes: Sequence[_Axis]
    runs: Sequence[_Run]
    images: tuple[Index, Index]

    def pixels(self) -> Iterator[tuple[Index, Index]]:
        """A loop over the targets: the source under each one's first tap, and its own number."""
        for image, *steps in _nested(
            self.k, [self.images, *((r.start, r.stop) for r in self.runs)]
        ):
            source = target = image
            for axis, run, i in zip(self.axes, self.runs, steps, strict=True):
                source = source * axis.sources + run.source + i * axis.stride
                target = target * axis.targets + run.phase + i * axis.period
            yield source, target

    def taps(self, *, by_lines: bool = False) -> Iterator[tuple[Index, Index]]:
        """A loop over the taps: the source's distance from the first tap's, and the tap's number.

        `by_lines` gives only the first of each line of `line_taps` along the last axis.
        """
        counts = [run.taps for run in self.runs[:-1]] + [1 if by_lines else self.line_taps]
        for steps in _nested(self.k, [(0, count) for count in counts]):
            yield self._tap(steps)

    @property
    def line_taps(self) -> Index:
        return self.runs[-1].taps

    @property
    def line_gap(self) -> int:
        """The source's distance from one tap of a line to the next."""
        return self.axes[-1].gap

    @property
    def first_tap(self) -> Index:
        return self._tap([0] * len(self.axes))[1]

    def _tap(self, steps: Sequence[Index]) -> tuple[Index, Index]:
        distance: Index = 0
        number: Index = 0
        for axis, run, step in zip(self.axes, self.runs, steps, strict=True):
            distance = distance * axis.sources + step * axis.gap
            number = number * axis.size + run.tap + step * axis.tap_step
        return distance, number


def regions(k: Kernel, window: Window, box: Box, *, transposed: bool = False) -> Iterator[Region]:
    """A loop over the regions of a box of the window's outputs, or if `transposed` its inputs.

    Some of them may have no pixels in the box.
    """
    axes = [_Axis.of(window, axis, transposed) for axis in range(window.rank)]
    for numbers in _nested(k, [(0, len(axis.runs)) for axis in axes]):
        first, *rest = (
            _Run(*_row(k, axis.runs, number)) for axis, number in zip(axes, numbers, strict=True)
        )
        period = axes[0].period
        start, stop = ((row + (period - 1 - first.phase)) // period for row in box.rows)
        first = first._replace(
            start=k.maximum(first.start, start), stop=k.minimum(first.stop, stop)
        )
        yield Region(k, axes, [first, *rest], box.images)


@dataclasses.dataclass(frozen=True)
class Tap:
    """One tap of a window, and the outputs for which it lies inside the input."""

    k: Kernel
    window: Window
    places: Sequence[Index]
    bounds: Sequence[tuple[Index, Index]]

    @property
    def number(self) -> Index:
        return _flat(self.places, self.window.size)

    def pixels(self) -> Iterator[tuple[Index, Index]]:
        """A loop over those outputs in order: the input under the tap, and the output's number."""
        window = self.window
        for image, *output in _nested(self.k, self.bounds):
            axes = zip(output, window.strides, self.places, window.dilation, strict=True)
            padded = (at * stride + place * gap for at, stride, place, gap in axes)
            under = [at - low for at, (low, _) in zip(padded, window.padding, strict=True)]
            yield _flat([image, *under], window.input), _flat([image, *output], window.output)


def taps(k: Kernel, window: Window, box: Box) -> Iterator[Tap]:
    """A loop over the window's taps, each with its outputs in the box."""
    for places in _nested(k, [(0, size) for size in window.size]):
        each = (_row(k, _inside(window, axis), place) for axis, place in enumerate(places))
        (start, stop), *rest = ((first, end) for first, end in each)
        rows = k.maximum(start, box.rows[0]), k.minimum(stop, box.rows[1])
        yield Tap(k, window, places, [box.images, rows, *rest])


def _inside(window: Window, axis: int) -> np.ndarray:
    """For each tap along an axis, the range of the outputs for which it lies inside the input."""
    under = np.arange(window.size[axis]) * window.dilation[axis] - window.padding[axis][0]
    distances = under[:, None] - [0, window.input[axis]]
    return np.clip(-(distances // window.strides[axis]), 0, window.output[axis])


def _row(k: Kernel, table: Sequence[Sequence[Index]] | np.ndarray, number: Index) -> list[Index]:
    """A row of a table. A column that holds one value is a constant, which simplifies the loops."""
    columns = np.array(table).T
    return [int(c[0]) if (c == c[0]).all() else k.table(c)[number] for c in columns]


def _nested(k: Kernel, bounds: Sequence[tuple[Index, Index]]) -> Iterator[tuple[Index, ...]]:
    if not bounds:
        yield ()
        return
    for index in k.range(*bounds[0]):
        for rest in _nested(k, bounds[1:]):
            yield index, *rest


def _flat(places: Sequence[Index], size: Sequence[int]) -> Index:
    """The row-major number of a place. It may have a first axis more than `size`."""
    number = places[0]
    for place, length in zip(places[1:], size[len(size) - len(places) + 1 :], strict=True):
        number = number * length + place
    return number
