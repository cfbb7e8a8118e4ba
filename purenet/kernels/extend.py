"""What the other parts of purenet use of `kernels`, beyond the manual's names."""

from purenet.kernels._cards import default_device
from purenet.kernels._explain import checks_kernels, trace_for_both
from purenet.kernels._op import Op
from purenet.kernels._primitive import primitive
from purenet.kernels._sharding import vary_alike
from purenet.kernels._window import Padding, Sizes, per_axis, reach, transposed_padding, window_over
from purenet.kernels.dot_attention.api import attend, quarantined
