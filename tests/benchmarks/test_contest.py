import os

import pytest

from benchmarks._contest import Contender, Schedule, run_contest


@pytest.fixture
def diary(tmp_path):
    return tmp_path / "diary"


@pytest.fixture
def contest(diary):
    def run(timeout_seconds=60, **entries):
        contenders = [
            Contender(
                name=name,
                library=settings.pop("library", "json"),
                module="tests.benchmarks.stand_in",
                settings={"name": name, "diary": str(diary), **settings},
            )
            for name, settings in entries.items()
        ]
        schedule = Schedule(rounds=3, timeout_seconds=timeout_seconds, settle_seconds=0)
        return run_contest(contenders, schedule)

    return run


def test_contenders_alternate_and_each_keeps_one_process_which_ends(contest, diary):
    contest(a={}, b={}, c={})
    names, processes = zip(*map(str.split, diary.read_text().splitlines()), strict=True)
    assert "".join(names) == "abc" + "abc" + "abc" + "bca" + "cab"
    assert len(set(processes)) == len(set(zip(names, processes, strict=True))) == 3
    for process in set(processes):
        with pytest.raises(ProcessLookupError):
            os.kill(int(process), 0)


def test_the_compiling_and_the_warming_turn_are_not_timed(contest):
    (outcome,) = contest(a={})
    assert outcome.turn_seconds == [2, 3, 4]


def test_peak_memory_is_each_contenders_own(contest):
    large, small = contest(large={"megabytes": 100}, small={})
    assert 90e6 < large.facts["peak_bytes"] - small.facts["peak_bytes"] < 110e6


def test_missing_and_failing_contenders_are_reported_and_the_rest_go_on(contest):
    missing, raises, dies, sound = contest(
        missing={"library": "no_such_library"},
        raises={"fault": "raises"},
        dies={"fault": "dies"},
        sound={},
    )
    assert (missing.status, raises.status, dies.status) == ("missing", "failed", "failed")
    assert "no_such_library is not installed" in missing.problem
    assert raises.problem == "RuntimeError: out of memory"
    assert "status 3" in dies.problem
    assert (sound.status, len(sound.turn_seconds)) == ("ok", 3)


def test_a_contender_that_hangs_has_failed(contest):
    (outcome,) = contest(timeout_seconds=0.3, a={"fault": "hangs"})
    assert (outcome.status, outcome.problem) == ("failed", "its turn took over 0.3 s")
