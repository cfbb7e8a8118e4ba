"""Layers and containers, and the hooks through which other parts trace and watch them."""

from purenet.layers._adapters import LoRA, is_adapter_scale, without_adapter_scales
from purenet.layers._attention import MultiHeadAttention
from purenet.layers._bias import Bias
from purenet.layers._containers import Branch, Combine, Concatenate, Parallel, Residual, Sequential
from purenet.layers._conv import Conv, ConvTranspose
from purenet.layers._convert import Cast, Reshape
from purenet.layers._decoding import POSITION, ROOM_AXIS, Rehearsal, rehearsal
from purenet.layers._dense import Dense, Flatten
from purenet.layers._dropout import Dropout
from purenet.layers._embed import Embed
from purenet.layers._example_norm import GroupNorm, LayerNorm, RMSNorm, Unstated
from purenet.layers._fusion import ConvReluPool
from purenet.layers._layer import Function, Layer, LayerLike, Scope, as_layer, infer
from purenet.layers._norm import BatchNorm
from purenet.layers._pool import AvgPool, GlobalAvgPool, MaxPool
from purenet.layers._recurrent import GRU, LSTM
from purenet.layers._resize import AdaptiveAvgPool, AdaptiveMaxPool, Resize
from purenet.layers._rotary import frequencies
from purenet.layers._tracing import Operation, Run, Trace, trace
from purenet.layers._transforms import Remat, Repeat
from purenet.layers._watching import Watcher, watched_by
