"""What every part stands on: the way in for users' arrays, and the handling of traced programs."""

from purenet.core._arrays import as_array, as_values, for_device, is_array, shapes_at, shapes_of
from purenet.core._examples import (
    Arrays,
    Examples,
    Source,
    as_examples,
    as_inputs,
    check_precision,
    count_examples,
    count_pairs,
    example_bytes,
    slices,
    take,
)
from purenet.core._flow import equations, flow
from purenet.core._pieces import run_in_pieces
from purenet.core._programs import Program, up_to_date

__all__ = [
    "Arrays",
    "Examples",
    "Program",
    "Source",
    "as_array",
    "as_examples",
    "as_inputs",
    "as_values",
    "check_precision",
    "count_examples",
    "count_pairs",
    "equations",
    "example_bytes",
    "flow",
    "for_device",
    "is_array",
    "run_in_pieces",
    "shapes_at",
    "shapes_of",
    "slices",
    "take",
    "up_to_date",
]
