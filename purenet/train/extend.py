"""What the other parts of purenet use of `train`, beyond the manual's names."""

from purenet.train._device_loop import compiler_options
from purenet.train._sweep import listed, members_of, points_of, run_grid
