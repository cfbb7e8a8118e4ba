import statistics

from benchmarks._contest import Row
from benchmarks._report import contender_page, summarize
from benchmarks.networks.catalogue import Job
from benchmarks.networks.sections import summary


def outcome(name, turn_seconds, device="cpu", **fields):
    library = name.partition("-")[0]
    if not turn_seconds:
        return Row(name=name, library=library, **fields)
    times = [10 * seconds for seconds in turn_seconds]
    fields |= {"milliseconds": times, "median_milliseconds": statistics.median(times)}
    return Row(
        name=name, library=library, device=device, compile_seconds=8, peak_bytes=5e8, **fields
    )


def report(*outcomes):
    return " ".join(contender_page("", "Job", [summarize("a", list(outcomes))]).text.split())


def test_the_table_has_medians_ranges_and_ratios():
    text = report(
        outcome("purenet", [1, 9, 2]),
        outcome("torch-nchw", [1, 8, 8]),
    )
    assert "| a | purenet | 20.0 (10.0-90.0) | 1.00 | 8.0 | 500 |" in text
    assert "| | torch-nchw | 80.0 (10.0-80.0) | 4.00 | 8.0 | 500 |" in text


def test_a_contender_that_failed_keeps_its_row_but_no_figure():
    text = report(outcome("purenet", [2]), outcome("flax", [], status="failed", problem="why"))
    assert "| flax | failed | | | |" in text
    assert "flax failed: why" in text


def test_no_ratio_is_given_across_devices():
    text = report(outcome("purenet", [1], device="H100"), outcome("torch-nchw", [50]))
    assert "| 50.0 |" not in text
    assert "purenet on H100, torch-nchw on cpu" in text


def test_a_summary_takes_each_librarys_fastest_form_for_training_and_for_inference():
    def result(*times):
        names = ("purenet", "torch-nchw", "torch-compile")
        outcomes = [
            outcome(name, [step], measures={"inference": [inference]})
            for name, (step, inference) in zip(names, times, strict=True)
        ]
        outcomes.append(outcome("flax", [], status="missing", problem="no flax"))
        return Job(network="net", width=1, batch_size=7, steps=1), summarize("net", outcomes)

    results = [result((1, 0.002), (2, 0.005), (3, 0.001)), result((1, 0.002), (9, 0.004), (8, 1))]
    text = " ".join(summary("", results).text.split())
    assert "| Step, ms | PyTorch | Flax | Inference, ms | PyTorch | Compiling, s |" in text
    assert "| net | 7 | 10.0 | 2.00 | missing | 2.00 | 0.500 | 8.0 | 500 | 500 |" in text
    assert "| Geometric mean | | | 4.00 | | | 1.00 |" in text
    assert text.count("flax missing: no flax") == 1
