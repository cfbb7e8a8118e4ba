import dataclasses
import hashlib

import pytest

from purenet.data._published import PRESET_FILES, PRESETS
from tests.data.idx_files import made_up_arrays, packed
from tests.data.server import Server

# Python runs this at the start of the tfds process. It records every address, lets only loopback
# through, and hides the packages that could reach the network from C or that users do not have.
_SITE_CUSTOMIZE = """
import sys
from importlib.machinery import PathFinder

def audit(event, arguments):
    if event == "socket.connect":
        address = arguments[1]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        address = arguments
    else:
        return
    with open({log!r}, "a") as log:
        print(*address[:2], sep=":", file=log)
    if address[0] != "127.0.0.1":
        raise PermissionError(f"tests may not contact {{address}}")

class Hider(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in ("tensorflow", "gcsfs", "grpc") else super().find_spec(name, *rest)

sys.addaudithook(audit)
sys.meta_path[sys.meta_path.index(PathFinder)] = Hider
"""


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch, tmp_path):
    """Keeps each test from the user's data and cache, and from the real download address."""
    monkeypatch.delenv("PURENET_DATA", raising=False)
    monkeypatch.setenv("PURENET_OFFLINE", "1")
    monkeypatch.setenv("PURENET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


@pytest.fixture
def arrays():
    return made_up_arrays()


@pytest.fixture
def site_folder(monkeypatch, tmp_path):
    folder = tmp_path / "site"
    folder.mkdir()
    source = _SITE_CUSTOMIZE.format(log=str(folder / "contacts"))
    (folder / "sitecustomize.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.fixture
def serve(monkeypatch, site_folder):
    """`serve(arrays)` publishes the arrays on loopback and allows the download from there."""
    with Server().running() as server:

        def publish(arrays, preset="mnist", **changes):
            server.files = {name: packed(array) for name, array in arrays.items()}
            bodies = map(server.files.get, PRESET_FILES)
            files = [(len(body), hashlib.sha256(body).hexdigest()) for body in bodies]
            fields = {"url": server.url, "files": files} | changes
            monkeypatch.setitem(PRESETS, preset, dataclasses.replace(PRESETS[preset], **fields))
            monkeypatch.setenv("no_proxy", "*")
            monkeypatch.delenv("PURENET_OFFLINE")
            return server

        yield publish


@pytest.fixture
def root(tmp_path_factory):
    """An empty folder. `tmp_path` holds the test's name, which would match expected messages."""
    return tmp_path_factory.mktemp("files")
