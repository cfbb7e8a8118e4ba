from types import SimpleNamespace

import numpy as np
import pytest

from purenet.train._epoch import Pace


@pytest.mark.parametrize(("step_seconds", "steps"), [(1 / 64, 64), (0.25, 8), (1, 4), (30, 1)])
def test_a_dispatch_lasts_a_second_or_up_to_four_for_slow_steps(step_seconds, steps):
    plan = SimpleNamespace(
        devices=SimpleNamespace(gathered=np.atleast_1d),
        inner_steps=1,
        steps_per_dispatch=None,
    )
    pace = Pace(plan)
    pace.note(1, step_seconds)
    assert next(pace.spans(1000)) == (0, steps)
