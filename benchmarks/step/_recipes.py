"""The experiment's own recipes, also on a machine that has only JAX and the peers."""

import sys
from unittest import mock

try:
    import tyro  # noqa: F401
except ImportError:
    # The experiment imports tyro to describe its flags, which the benchmark never parses.
    sys.modules["tyro"] = mock.Mock()

from experiments.mnist_cnn import RECIPES

__all__ = ["RECIPES"]
