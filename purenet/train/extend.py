"""What the other parts of purenet use of `train`, beyond the manual's names."""

from purenet.train._compile import compiler_options

__all__ = ["compiler_options"]
