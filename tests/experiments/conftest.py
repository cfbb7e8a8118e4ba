import pytest

import purenet as pn
from tests.experiments.running import raising, skip_drawing


@pytest.fixture
def sealed(monkeypatch, tmp_path):
    """The test reaches no network, and does not write into the checkout."""
    monkeypatch.setattr(pn.data, "mnist", raising(pn.data.DataUnavailableError("no network")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def undrawn(monkeypatch):
    skip_drawing(monkeypatch)
