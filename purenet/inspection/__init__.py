"""Looking inside a model: shapes, values, graph and the compiled step."""

from purenet.inspection._activations import activations
from purenet.inspection._drawing import Drawing, draw
from purenet.inspection._nan import NanOrigin, first_nan
from purenet.inspection._step import CompiledStep, compile_step
from purenet.inspection._summary import Summary, summary

__all__ = [
    "CompiledStep",
    "Drawing",
    "NanOrigin",
    "Summary",
    "activations",
    "compile_step",
    "draw",
    "first_nan",
    "summary",
]
