import importlib
import json
import tempfile
import time

import pytest

from benchmarks import _command, _machine, _processes, _worker


class _Reported(BaseException):
    pass


class _Turns(_worker.Turns):
    def start(self):
        self._started = time.perf_counter()

    def report(self, seconds, facts, **measures):
        raise _Reported({"seconds": seconds, "facts": facts, "measures": measures})


class _ThisProcess:
    """Stands in for a worker. It takes a job's first turn, and repeats that reply."""

    jobs = 1

    def assign(self, timeout_seconds, *, module, settings, library):
        self._module, self._settings = module, json.loads(json.dumps(settings))
        self._reply = None
        return {"ready": True}

    def take_turn(self, timeout_seconds):
        if self._reply is None:
            with pytest.raises(_Reported) as reported:
                importlib.import_module(self._module).run(_Turns(None), **self._settings)
            self._reply = json.dumps(reported.value.args[0])
        return json.loads(self._reply)

    def dismiss(self):
        pass

    def end(self, grace_seconds=0):
        pass


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs one round, sees that it leaves no file, and returns the rows by table and by name."""

    def run(flags):
        (scratch := tmp_path / "scratch").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        monkeypatch.setattr(_machine, "has_gpu", lambda: False)
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
        results = tmp_path / "results.json"
        assert _command.main([*flags.split(), "--rounds", "1", "--json", str(results)]) == 0
        assert list(scratch.iterdir()) == []
        tables = json.loads(results.read_text())["tables"]
        return {table["name"]: {row["name"]: row for row in table["rows"]} for table in tables}

    return run


@pytest.fixture
def cheaply(command, monkeypatch, tmp_path):
    """The same with the workers' code in this process."""
    monkeypatch.setattr(_processes, "Process", _ThisProcess)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    return command
