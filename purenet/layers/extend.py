"""What the other parts of purenet use of `layers`, beyond the manual's names."""

from purenet.layers._adapters import LoRA, is_adapter_scale, without_adapter_scales
from purenet.layers._attention import ROOM_AXIS, frequencies
from purenet.layers._example_norm import Unstated
from purenet.layers._fusion import ConvReluPool
from purenet.layers._layer import POSITION, Function, LayerLike, Rehearsal, as_layer, rehearsal
from purenet.layers._tracing import Operation, Run, Trace, infer, trace
from purenet.layers._watching import Watcher, watched_by
