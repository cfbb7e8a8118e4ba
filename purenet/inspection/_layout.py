"""Places the nodes of a graph in rows, top to bottom, so that no edge crosses a node.

An edge that skips rows gets a thin slot of its own in each of them. Slots are ordered, then moved,
towards the middle of their neighbours: Sugiyama's method in its plainest form.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

_SWEEPS = 8


@dataclasses.dataclass(eq=False)
class Slot:
    row: int
    width: float
    x: float = 0.0  # Of its middle.
    above: list["Slot"] = dataclasses.field(default_factory=list)
    below: list["Slot"] = dataclasses.field(default_factory=list)


def layout(
    widths: Sequence[float], sources: Sequence[Sequence[int]], gap: float
) -> tuple[list[Slot], list[list[Slot]]]:
    """A slot for each node, and for each edge the slots that it passes, both ends included."""
    slots: list[Slot] = []
    edges: list[list[Slot]] = []
    for width, feeding in zip(widths, sources, strict=True):
        slot = Slot(max((slots[source].row + 1 for source in feeding), default=0), width)
        for source in feeding:
            between = [Slot(row, 0) for row in range(slots[source].row + 1, slot.row)]
            edges.append([slots[source], *between, slot])
        slots.append(slot)
    for upper, lower in itertools.chain(*map(itertools.pairwise, edges)):
        upper.below.append(lower)
        lower.above.append(upper)

    rows: list[list[Slot]] = [[] for _ in range(max(slot.row for slot in slots) + 1)]
    for slot in dict.fromkeys(itertools.chain(slots, *edges)):
        rows[slot.row].append(slot)
    for sweep in range(_SWEEPS + 1):
        for row in rows[:: -1 if sweep % 2 else 1]:
            _place(row, {s: _middle(s.below if sweep % 2 else s.above, s.x) for s in row}, gap)
    for edge in edges:
        _straighten(edge[1:-1], rows, gap)
    return slots, edges


def _middle(neighbours: list[Slot], otherwise: float) -> float:
    return statistics.fmean(slot.x for slot in neighbours) if neighbours else otherwise


def _place(row: list[Slot], wishes: dict[Slot, float], gap: float) -> None:
    """Moves each slot as near to its wish as it can be without touching the next."""
    row.sort(key=lambda slot: round(wishes[slot], 6))
    steps = ((left.width + right.width) / 2 + gap for left, right in itertools.pairwise(row))
    offsets = list(itertools.accumulate(steps, initial=0.0))
    blocks: list[list[float]] = []  # Slots that push against each other move as one.
    for slot, offset in zip(row, offsets, strict=True):
        blocks.append([wishes[slot] - offset])
        while len(blocks) > 1 and statistics.fmean(blocks[-2]) > statistics.fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    shifts = [statistics.fmean(block) for block in blocks for _ in block]
    for slot, offset, shift in zip(row, offsets, shifts, strict=True):
        slot.x = offset + shift


def _straighten(passes: list[Slot], rows: list[list[Slot]], gap: float) -> None:
    """Makes a long edge vertical, if one of its slots has a place that suits them all."""
    others = [other for slot in passes for other in rows[slot.row] if other is not slot]
    for x in [slot.x for slot in passes]:
        if all(abs(x - other.x) >= (other.width + gap) / 2 for other in others):
            for slot in passes:
                slot.x = x
            return
