from benchmarks._contest import Outcome
from benchmarks._report import render, side_by_side, summarize


def outcome(name, turn_seconds, device="cpu", **fields):
    return Outcome(
        name=name,
        library=name.partition("-")[0],
        repeats=100,
        turn_seconds=turn_seconds,
        first_turn_seconds=10,
        facts={"device": device, "peak_bytes": 5e8, "versions": {"jax": "1.2"}},
        **fields,
    )


def report(*outcomes):
    return " ".join(render(summarize("name", "title", outcomes)).split())


def test_the_table_has_medians_spread_ratios_and_each_librarys_best():
    text = report(
        outcome("purenet", [1, 9, 2]),
        outcome("torch-nchw", [1, 8, 8]),
        outcome("torch-compile", [3, 3, 3]),
    )
    assert "| purenet | 20.000 | 10.000 to 90.000 | 1.00x | 8.0 | 500 |" in text
    assert "| torch-nchw | 80.000 | 10.000 to 80.000 | 4.00x | 2.0 | 500 |" in text
    assert "1.50x the speed of torch at its best (torch-compile)" in text
    assert "Versions: jax 1.2" in text


def test_a_contender_that_failed_midway_keeps_its_row_but_no_figure():
    text = report(outcome("purenet", [2]), outcome("flax", [1], status="failed", problem="why"))
    assert "| flax | failed | - |" in text
    assert "flax failed: why" in text
    assert "speed of" not in text


def test_no_ratio_is_given_across_devices():
    text = report(outcome("purenet", [1], device="H100"), outcome("torch-nchw", [50]))
    assert "50.00x" not in text
    assert "purenet on H100, torch-nchw on cpu" in text


def test_contests_side_by_side_keep_each_figure_in_its_column():
    full = summarize("a", "first", [outcome("purenet", [1, 2, 3]), outcome("lax", [6])])
    full.rows[0].share = 0.8
    partial = summarize("b", "second", [outcome("lax", [], status="failed", problem="why")])
    text = " ".join(side_by_side("title", "case", [full, partial], []).text.split())
    assert "| case | purenet ms | lax ms | lax / purenet | paths |" in text
    assert "| first | 20.000 +-50% (80%) | 60.000 +-0% | 3.00x | - |" in text
    assert "| second | - | failed | - | - |" in text
    assert "b: lax failed: why" in text
