import signal

import pytest

import purenet as pn
from tests.train.program import finish, start


@pytest.mark.slow
def test_a_run_killed_at_20_random_moments_ends_as_the_unbroken_one(tmp_path):
    cache = "--cache", tmp_path / "compiled"
    unbroken = finish(start(tmp_path / "unbroken", *cache))
    assert len(unbroken["turns"]) == 1

    half_written = 0
    for seed in range(20):
        process = start(tmp_path / "broken", *cache, "--die", seed)
        _, errors = process.communicate(timeout=600)
        assert process.returncode == -signal.SIGKILL, errors
        half_written += any((tmp_path / "broken").rglob(".*.partial"))
    assert half_written >= 3
    assert finish(start(tmp_path / "broken", *cache)) == unbroken

    run = pn.read_run(tmp_path / "broken")
    steps = [resume["step"] for resume in run.manifest["resumes"]]
    assert min(steps) < 8 * (unbroken["turns"][0]["epoch"] - 1) < max(steps)
    assert any(step % 8 for step in steps)
    assert run.history == unbroken["history"]
    assert pn.compare_runs(tmp_path / "unbroken", tmp_path / "broken").identical
