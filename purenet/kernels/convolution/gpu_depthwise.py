"""Depthwise convolution and its gradients, on plain multiply-adds in full float32.

A block walks down a strip of the image, a few columns wide, for a tile of (images, channels).
The weights and the rows under the window stay in registers, so it loads each value once, a step
before it needs it. Only the margins are loaded again, by the blocks beside and below.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from purenet.kernels import mosaic
from purenet.kernels._op import Arrays, round_up
from purenet.kernels.convolution.gpu_parts import Batch, Result, load_cells, shares, sum_of_parts
from purenet.kernels.convolution.plan import Plan
from purenet.kernels.mosaic import LANES, VECTOR, WARPS, Index, Position, Refs, Runs, Tile

REGISTERS = 172  # Of a lane's 255: the most for values. The rest hold addresses and masks.
NARROW, WIDE = 4, 8  # A strip's columns. Beside fewer, its margins would be most of the loads.
BLOCKS = 792  # What a gradient aims at: whole waves on an H100, at two or three a multiprocessor.

Held = dict[tuple[int, int], jax.Array]  # Tiles by their row and column, counted from a step's.


@dataclasses.dataclass(frozen=True)
class Axis:
    """Along one axis, how a step's `length` results come from a source that moves by `advance`.

    Each of `links` is (result, tap, source), with both positions counted from the step's.
    """

    length: int
    advance: int
    links: Sequence[tuple[int, int, int]]

    @classmethod
    def of(cls, plan: Plan, axis: int, length: int) -> "Axis":
        window = plan.geometry.window
        stride, gap, low = window.strides[axis], window.dilation[axis], window.padding[axis][0]
        taps = [(tap, tap * gap - low) for tap in range(window.size[axis])]
        if not plan.makes_x:
            links = [(n, tap, n * stride + at) for n in range(length) for tap, at in taps]
            return cls(length, length * stride, links)
        length = round_up(length, stride)  # So that each step has the same taps.
        reached = [(n, tap, divmod(n - at, stride)) for n in range(length) for tap, at in taps]
        return cls(length, length // stride, [(n, t, at) for n, t, (at, off) in reached if not off])

    @property
    def sources(self) -> range:
        positions = [source for *_, source in self.links]
        return range(min(positions), max(positions) + 1)

    @property
    def results(self) -> "Axis":
        """The axis whose source is this one's results."""
        return Axis(self.length, self.length, [(n, 0, n) for n in range(self.length)])


class Walk:
    """Cuts a result into strips, and those into bands of up to `plan.tile` steps."""

    def __init__(self, plan: Plan) -> None:
        window = plan.geometry.window
        height, width = window.input if plan.makes_x else window.output
        self.down = Axis.of(plan, 0, 1)

        def fits(vector: int, columns: int) -> bool:
            across, under = Axis.of(plan, 1, columns), len(self.down.sources)
            loaded = (under + min(under, self.down.advance)) * len(across.sources)
            results = self.down.length * across.length * (1 + plan.makes_kernel)
            return vector * (window.cells + loaded + results) <= REGISTERS

        vector = next((n for n in (VECTOR, 2) if fits(n, NARROW)), 1)  # Channels in a lane.
        widest = max(n for n in range(1, WIDE + 1) if fits(vector, n))
        self.across = Axis.of(plan, 1, pl.cdiv(width, pl.cdiv(width, widest)))
        steps = pl.cdiv(height, self.down.length)
        bands, self.steps = shares(steps, pl.cdiv(steps, plan.tile))
        self.grid = bands, pl.cdiv(width, self.across.length)

        elements, most = WARPS * LANES * vector, 1 << plan.batch.bit_length() - 1
        self.images = min(most, elements // math.gcd(plan.ins, LANES * vector))
        self.channels = math.gcd(plan.ins, elements // self.images)

    def products(self) -> Iterator[tuple[Any, ...]]:
        """Each of a step's products as (result, tap, source), where all are (row, column)."""
        for links in itertools.product(self.down.links, self.across.links):
            yield tuple(zip(*links, strict=True))


@dataclasses.dataclass(frozen=True)
class Source:
    """What a block holds of an image, or of a gradient with its winners, as it walks a strip."""

    tile: Tile
    refs: Refs
    images: Any
    strip: Index
    channels: Any
    down: Axis
    across: Axis

    def at(self, step: Index, before: Held) -> Callable[[], Held]:
        """Starts to load what the step before did not hold. The result waits for it."""
        top, left = step * self.down.advance, self.strip * self.across.advance
        kept, loading = {}, {}
        for row, column in itertools.product(self.down.sources, self.across.sources):
            if (earlier := (row + self.down.advance, column)) in before:
                kept[row, column] = before[earlier]
            else:
                at = self.images, (top + row, left + column), self.channels
                loading[row, column] = load_cells(self.tile, self.refs, at)
        return lambda: kept | {at: cell(0).astype(jnp.float32) for at, cell in loading.items()}


def _walk(
    sources: Sequence[Source], band: Index, steps: int, visit: Callable[..., Any], state: Any = ()
) -> Any:
    """Folds `visit(step, state, *held)` over a band, while the next step's loads are under way."""

    def advance(step: Index, carry: tuple[Any, list[Held]]) -> tuple[Any, list[Held]]:
        state, held = carry
        step += band * steps
        coming = [source.at(step + 1, now) for source, now in zip(sources, held, strict=True)]
        return visit(step, state, *held), [wait() for wait in coming]

    first = [source.at(band * steps, {}) for source in sources]
    return lax.fori_loop(0, steps, advance, (state, [wait() for wait in first]))[0]


def convolve(plan: Plan, source: Arrays, kernel: jax.Array, *fused: jax.Array) -> Arrays:
    walk, result = Walk(plan), Result(plan, fused)
    runs = Runs(plan.batch, sorted({max(1, walk.images >> n) for n in (0, 2, 4, 6)})[::-1])
    down, across = walk.down, walk.across

    def body(block: Position, inputs: Refs, outputs: Refs, _: Refs) -> None:
        (run, band, strip), channels = block[:3], mosaic.span(block[3], walk.channels)
        sources, last = inputs[1 : 1 + len(source)], inputs[1 + len(source) :]

        def for_images(images: Any, count: int) -> None:
            tile = Tile(count, walk.channels)
            weights = {
                tap: tile.load_along(1, inputs[0].at[(*tap, 0, channels)]).astype(jnp.float32)
                for tap in itertools.product(*map(range, kernel.shape[:2]))
            }
            own = [*last[:1], *(draws.at[images] for draws in last[1:])]
            put = result.writer(
                Batch(count, count), 0, channels, own, [ref.at[images] for ref in outputs]
            )

            def write(step: Index, state: Any, held: Held) -> Any:
                places = itertools.product(range(down.length), range(across.length))
                totals = dict.fromkeys(places, tile.full(0))
                for place, tap, under in walk.products():
                    totals[place] += held[under] * weights[tap]
                for (row, column), total in totals.items():
                    put((step * down.length + row, strip * across.length + column), [(total, True)])
                return state

            image = Source(tile, sources, images, strip, channels, down, across)
            _walk([image], band, walk.steps, write)

        runs.visit(run, for_images)

    grid = (runs.count, *walk.grid, plan.ins // walk.channels)
    name = "depthwise_conv_input_gradient" if plan.makes_x else "depthwise_conv"
    outputs = [jax.ShapeDtypeStruct(result.shape, dtype) for dtype in result.dtypes]
    return mosaic.launch(name, body, grid, [kernel, *source, *fused], outputs)


def weight_gradients(plan: Plan, x: jax.Array, gradient: Sequence[jax.Array]) -> Arrays:
    walk, size = Walk(plan), plan.geometry.window.size
    batch, taps = Batch(len(x), walk.images), list(itertools.product(*map(range, size)))
    terms, tiles = (batch.tiles, *walk.grid), plan.ins // walk.channels
    parts, each = shares(math.prod(terms), BLOCKS // tiles)
    has_bias = len(gradient) > 1

    def body(block: Position, inputs: Refs, outputs: Refs, _: Refs) -> None:
        part, channels = block[0], mosaic.span(block[1], walk.channels)
        tile = Tile(walk.images, walk.channels)

        def add_band(term: Index, totals: list[jax.Array]) -> list[jax.Array]:
            number, band, strip = mosaic.unravel(term, terms)

            def add(_: Index, totals: list[jax.Array], held: Held, slopes: Held) -> list[jax.Array]:
                slopes = {at: batch.once(number, tile, 0, slope) for at, slope in slopes.items()}
                sums, bias = dict(zip(taps, totals, strict=False)), totals[len(taps) :]
                for place, tap, under in walk.products():
                    sums[tap] += held[under] * slopes[place]
                return [*sums.values(), *(sum(slopes.values(), total) for total in bias)]

            at = batch.span(number), strip, channels
            image = Source(tile, inputs[:1], *at, walk.down, walk.across)
            slope = Source(tile, inputs[1:], *at, walk.down.results, walk.across.results)
            return _walk([image, slope], band, walk.steps, add, totals)

        end = jnp.minimum((part + 1) * each, math.prod(terms))
        zeros = [tile.full(0)] * (len(taps) + has_bias)
        for row, total in enumerate(lax.fori_loop(part * each, end, add_band, zeros)):
            mosaic.store(outputs[0].at[part, row, channels], total.sum(0))

    output = jax.ShapeDtypeStruct((parts, len(taps) + has_bias, plan.ins), jnp.float32)
    name = "depthwise_conv_weight_gradients"
    total = sum_of_parts(*mosaic.launch(name, body, (parts, tiles), [x, *gradient], [output]))
    return total[: len(taps)].reshape(*size, 1, -1), total[-1]
