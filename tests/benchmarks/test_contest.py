import math
import os
import time

import pytest

from benchmarks._contest import Contender, Schedule, deadlines, run_cold_contest, run_contest
from benchmarks._processes import Processes


@pytest.fixture
def diary(tmp_path):
    return tmp_path / "diary"


@pytest.fixture
def processes():
    with Processes() as processes:
        yield processes


@pytest.fixture
def contest(diary, processes):
    def run(timeout_seconds=60, deadline=math.inf, together=False, cold=False, **entries):
        contenders = [
            Contender(
                name=name,
                library=settings.pop("library", "json"),
                module="tests.benchmarks.stand_in",
                settings={"name": name, "diary": str(diary), **settings},
            )
            for name, settings in entries.items()
        ]
        schedule = Schedule(
            rounds=3,
            timeout_seconds=timeout_seconds,
            settle_seconds=0,
            deadline=deadline,
            compile_together=together,
        )
        if cold:
            return run_cold_contest(contenders, schedule)
        return run_contest(contenders, schedule, processes)

    return run


def test_contenders_alternate_and_each_keeps_one_process_which_ends(contest, diary, processes):
    contest(a={}, b={}, c={})
    processes.end()
    names, ids = zip(*map(str.split, diary.read_text().splitlines()), strict=True)
    assert "".join(names) == "abc" + "abc" + "abc" + "bca" + "cab"
    assert len(set(ids)) == len(set(zip(names, ids, strict=True))) == 3
    for process in set(ids):
        with pytest.raises(ProcessLookupError):
            os.kill(int(process), 0)


@pytest.mark.parametrize("together", [False, True])
def test_the_compiling_and_the_warming_turn_are_not_timed(contest, together):
    outcomes = contest(together=together, a={}, b={})
    assert [outcome.milliseconds for outcome in outcomes] == [[2e3, 3e3, 4e3]] * 2
    assert (outcomes[0].median_milliseconds, outcomes[0].compile_seconds) == (3e3, 7)
    assert outcomes[0].measures == {"square": [4, 9, 16]}


def test_each_cold_turn_is_the_first_of_a_new_process(contest, diary):
    *outcomes, missing = contest(cold=True, a={}, b={}, missing={"library": "no_such_library"})
    names, ids = zip(*map(str.split, diary.read_text().splitlines()), strict=True)
    assert ("".join(names), len(set(ids)), missing.status) == ("ab" + "ba" + "ab", 6, "missing")
    assert [outcome.milliseconds for outcome in outcomes] == [[10e3] * 3] * 2
    assert outcomes[0].peak_bytes > 0


def test_peak_memory_is_each_contenders_own(contest):
    large, small = contest(large={"megabytes": 100}, small={})
    assert 90e6 < large.peak_bytes - small.peak_bytes < 110e6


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
    assert raises.median_milliseconds is None
    assert (sound.status, len(sound.milliseconds)) == ("ok", 3)


def test_a_contender_that_hangs_has_failed(contest):
    (outcome,) = contest(timeout_seconds=0.3, a={"fault": "hangs"})
    assert (outcome.status, outcome.problem) == ("failed", "its turn took over 0.3 s")


def test_a_process_serves_the_next_contest_unless_it_failed(contest, diary):
    contest(kept={}, broken={"fault": "raises"}, declined={"library": "no_such_library"})
    outcomes = contest(kept={}, broken={}, declined={})
    assert [outcome.milliseconds for outcome in outcomes] == [[2e3, 3e3, 4e3]] * 3
    names = sorted(line.split()[0] for line in set(diary.read_text().splitlines()))
    assert names == ["broken", "broken", "declined", "kept"]
    assert [outcome.peak_bytes is not None for outcome in outcomes] == [False, True, False]


def test_time_that_a_part_leaves_goes_to_the_later_ones():
    clock = iter([0, 5, 90]).__next__
    found = dict(deadlines({"a": 2, "b": 1, "c": 2}, 95, clock))
    assert found == pytest.approx({"a": 38, "b": 35, "c": 95})


def test_the_deadline_ends_a_turn_and_skips_those_who_come_later(contest, diary, monkeypatch):
    monkeypatch.setattr("benchmarks._contest._TIMING_SECONDS", 0)
    outcomes = contest(deadline=time.monotonic() + 0.3, slow={"fault": "hangs"}, later={})
    assert [outcome.status for outcome in outcomes] == ["skipped", "skipped"]
    assert not diary.exists()
