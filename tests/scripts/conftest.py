import pytest


@pytest.fixture
def program(tmp_path, monkeypatch):
    """`program(path, body)` writes a shell script. PATH and pyenv hold nothing but these."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))

    def write(path, body):
        file = tmp_path / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{body}\n")
        file.chmod(0o755)
        return file

    return write
