"""What the other parts of purenet use of `layers`, beyond the manual's names."""

from purenet.layers._adapters import LoRA, is_adapter_scale, without_adapter_scales
from purenet.layers._decoding import POSITION, ROOM_AXIS, Rehearsal, rehearsal
from purenet.layers._example_norm import Unstated
from purenet.layers._fusion import ConvReluPool
from purenet.layers._layer import Function, LayerLike, as_layer, infer
from purenet.layers._rotary import frequencies
from purenet.layers._tracing import Operation, Run, Trace, trace
from purenet.layers._watching import Watcher, watched_by
