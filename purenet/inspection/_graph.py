"""Which layer feeds which, read from the model's traced operations."""

import dataclasses
from typing import Any

import jax

from purenet.inspection._text import layer_type, shapes
from purenet.layers.extend import ConvReluPool, Operation, Run, Trace
from purenet.text import printable

_MOST_NAMES = 4  # Of operations in a node's label.


@dataclasses.dataclass(frozen=True)
class Node:
    """A box of the drawing.

    Attributes:
        kind: "input", "layer", "fused", "operations" (a layer's own code between its children)
            or "output".
        title: the path, or paths where layers are fused.
        detail: what it computes.
        shape: of its result.
        sources: the places in the list of the nodes that feed it. They are all before it.
    """

    kind: str
    title: str
    detail: str
    shape: str
    sources: tuple[int, ...]


@dataclasses.dataclass
class _Group:
    """The operations that become one node; none for an input."""

    operations: list[Operation] = dataclasses.field(default_factory=list)
    sources: list[int] = dataclasses.field(default_factory=list)


def nodes(traced: Trace) -> list[Node]:
    """The inputs, a node for each group of operations, and the outputs, in that order."""
    groups = [_Group() for _ in traced.inputs]
    # For each value, the place in `groups` of the one that makes it.
    maker = {value: place for place, value in enumerate(traced.inputs)}
    settled = len(groups)  # Operations join only the groups made since the last change of layer.
    previous: Run | None = None
    for operation in traced.operations:
        sources = [maker[value] for value in operation.inputs if value in maker]
        if operation.run is not previous:
            settled, previous = len(groups), operation.run
        if not operation.run.has_children:
            place = settled
        elif not sources or not operation.outputs:
            continue  # It works on weights or constants alone, or only prints.
        elif operation.mark:
            maker[operation.outputs[0]] = sources[0]
            continue
        else:
            place = max(sources) if max(sources) >= settled else len(groups)
        if place == len(groups):
            groups.append(_Group())
        groups[place].operations.append(operation)
        groups[place].sources += [source for source in sources if source != place]
        maker.update(dict.fromkeys(operation.outputs, place))

    model = traced.runs[0]
    found = [Node("input", title, "", shape, ()) for title, shape in _ends("input", model.inputs)]
    found += map(_node, groups[len(found) :])
    for (title, shape), value in zip(_ends("output", model.outputs), traced.outputs, strict=True):
        found.append(Node("output", title, "", shape, (maker[value],) if value in maker else ()))
    return found


def _ends(word: str, tree: Any) -> list[tuple[str, str]]:
    return [
        (printable(word + jax.tree_util.keystr(keys)), shapes(leaf))
        for keys, leaf in jax.tree.leaves_with_path(tree)
    ]


def _node(group: _Group) -> Node:
    run = group.operations[0].run
    kind, title, detail = "layer", run.path or "model", layer_type(run.layer)
    shape = shapes(run.outputs)
    if run.has_children:
        names = list(dict.fromkeys(each.equation.primitive.name for each in group.operations))
        kind, shape = "operations", shapes(group.operations[-1].equation.outvars[0].aval)
        detail += ": " + ", ".join(names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES))
    elif isinstance(run.layer, ConvReluPool):
        kind, title = "fused", " + ".join([run.path, *run.layer.names[1:]])
        detail = "fused Conv, relu" + ", MaxPool" * (run.layer.pool is not None)
    if (times := min(each.times for each in group.operations)) > 1:
        detail += f" ({times} runs)"
    sources = tuple(dict.fromkeys(group.sources))
    return Node(kind, printable(title), printable(detail), printable(shape), sources)
