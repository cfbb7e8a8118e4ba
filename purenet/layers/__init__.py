"""Layers and containers, and the hooks through which other parts trace and watch them."""

from purenet.layers._attention import ROOM_AXIS, MultiHeadAttention, frequencies
from purenet.layers._call import (
    POSITION,
    DryRun,
    MissingVariableError,
    Watcher,
    dry_run,
    watched_by,
)
from purenet.layers._containers import (
    Branch,
    Combine,
    Concatenate,
    Parallel,
    Remat,
    Repeat,
    Residual,
    Sequential,
)
from purenet.layers._conv import AvgPool, Conv, ConvTranspose, GlobalAvgPool, MaxPool
from purenet.layers._dense import (
    Dense,
    LoRA,
    adapter_dropout,
    decay_mask,
    is_adapter_scale,
    without_adapter_scales,
)
from purenet.layers._fusion import ConvReluPool
from purenet.layers._inputs import float_type, integer_input, is_padded, padded_tokens
from purenet.layers._layer import Function, Layer, LayerLike, Scope, as_layer
from purenet.layers._norm import BatchNorm, GroupNorm, LayerNorm, RMSNorm, Unstated
from purenet.layers._recurrent import GRU, LSTM
from purenet.layers._resample import AdaptiveAvgPool, AdaptiveMaxPool, Resize
from purenet.layers._simple import Bias, Cast, Dropout, Embed, Flatten, Reshape
from purenet.layers._tracing import Operation, Run, Trace, infer, trace
