"""Looking inside a model: shapes, values, graph and the compiled step."""

from purenet.inspection._drawing import Drawing, draw
from purenet.inspection._step import CompiledStep, compile_step
from purenet.inspection._summary import Summary, summary
from purenet.inspection._values import NanOrigin, activations, first_nan
