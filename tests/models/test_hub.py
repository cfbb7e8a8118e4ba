"""`load` by name, against a Hub on loopback."""

import hashlib
import http.server
import shutil
import threading
import time

import huggingface_hub.constants
import pytest

import purenet as pn
from tests.models.test_folders import edit, shard, weights_of

pytestmark = pytest.mark.usefixtures("shared_traces")
MODEL, NAME, COMMIT = pn.models.GPT2(4, 4, 2, 1, 1), "someone/gpt", "a" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.asked.append(self.path)
        path = hub.folder / name
        status = hub.statuses.get(name) or hub.statuses.get("*") or (200 if path.exists() else 404)
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        if code := {401: "GatedRepo", 404: "EntryNotFound"}.get(status):
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    pn.models.save(folder := tmp_path_factory.mktemp("published"), MODEL, *weights_of(MODEL))
    shard(folder)
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """It serves its `folder`, but for the files in `statuses`, and lists what it was `asked`."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.statuses = shutil.copytree(published, tmp_path / "hub"), {}
    server.asked = []
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # huggingface_hub waits between its tries.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("PURENET_OFFLINE", raising=False)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def fill_cache(hub):
    """As a download of the whole repository does, which notes no file as absent."""
    root = hub.folder.parent / "cache" / "models--someone--gpt"
    snapshot = shutil.copytree(hub.folder, root / "snapshots" / COMMIT)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(COMMIT)
    return snapshot


def test_a_name_fetches_only_the_configs_and_safetensors_of_its_revision(hub):
    assert pn.models.load(NAME, revision="v2")[0] == MODEL
    assert {path.rpartition("/")[0] for path in hub.asked} == {f"/{NAME}/resolve/v2"}
    assert {path.rpartition(".")[2] for path in hub.asked} == {"json", "safetensors"}
    hub.asked.clear()
    assert pn.models.load(NAME, revision=COMMIT)[0] == MODEL
    assert not hub.asked


def test_a_model_that_is_not_implemented_costs_only_its_config(hub):
    edit(hub.folder, activation_function="mish")
    with pytest.raises(ValueError, match="mish"):
        pn.models.load(NAME)
    assert set(hub.asked) == {f"/{NAME}/resolve/main/config.json"}


def test_weights_that_the_hub_lacks_and_an_adapter_that_it_has_are_named(hub):
    (hub.folder / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"hub has no model\.safetensors.*'v2'.*unpickled"):
        pn.models.load(NAME, revision="v2")
    shutil.rmtree("cache")
    edit(hub.folder, "adapter_config.json", peft_type="LORA")
    with pytest.raises(ValueError, match="adapter of peft's"):
        pn.models.load(NAME)


@pytest.mark.parametrize(
    ("file", "status"),
    [
        ("config.json", 401),
        ("generation_config.json", 503),
        ("model.safetensors", 403),
        ("model.safetensors", 503),
        ("part-1.safetensors", 401),
    ],
)
def test_an_error_of_the_hub_is_told_with_its_status(file, status, hub):
    hub.statuses[file] = status
    with pytest.raises(OSError, match=f"the hub answered {status} for its {file}"):
        pn.models.load(NAME)


def test_an_error_for_one_file_is_told_though_the_weights_are_in_the_cache(hub):
    fill_cache(hub)
    hub.statuses["generation_config.json"] = 403
    with pytest.raises(OSError, match=r"answered 403 for its generation_config\.json"):
        pn.models.load(NAME)


@pytest.mark.parametrize(("status", "revision"), [(401, None), (503, COMMIT)])
def test_a_whole_model_in_the_cache_loads_after_one_request_that_fails(status, revision, hub):
    snapshot, hub.statuses["*"] = fill_cache(hub), status
    assert pn.models.load(NAME, revision=revision)[0] == MODEL
    assert len(hub.asked) == 1
    (snapshot / "part-1.safetensors").unlink()
    with pytest.raises(OSError, match=f"the hub answered {status}"):
        pn.models.load(NAME, revision=revision)


@pytest.mark.parametrize(("offline", "why"), [("1", "PURENET_OFFLINE"), ("", "cannot be reached")])
def test_without_a_network_a_name_loads_only_from_the_cache(offline, why, hub, monkeypatch):
    monkeypatch.setenv("PURENET_OFFLINE", offline)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", not offline)
    with pytest.raises(ConnectionError, match=rf"cache has no config\.json.*{why}"):
        pn.models.load(NAME)
    fill_cache(hub)
    assert pn.models.load(NAME)[0] == MODEL
    assert not hub.asked


@pytest.mark.parametrize("source", ["hub/tuned", "./tuned", "tuned/", "a/b/c", "net.safetensors"])
def test_a_mistyped_path_is_refused_with_no_request(source, hub):
    with pytest.raises(FileNotFoundError, match=r"is (no|neither a) folder"):
        pn.models.load(source)
    assert not hub.asked


def test_a_name_that_starts_like_a_folder_here_loads_by_its_revision_and_then_without(
    hub, tmp_path
):
    (tmp_path / "someone").mkdir()
    with pytest.raises(FileNotFoundError, match='pass revision="main"'):
        pn.models.load(NAME)
    assert pn.models.load(NAME, revision="main")[0] == pn.models.load(NAME)[0] == MODEL
