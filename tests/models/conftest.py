import functools

import pytest

from purenet import layers

_traced_once = functools.cache(layers.trace)


@pytest.fixture
def shared_traces(monkeypatch):
    """Tests of files load and save the same few models, and tracing those is most of their time."""
    monkeypatch.setattr(layers, "trace", _traced_once)
