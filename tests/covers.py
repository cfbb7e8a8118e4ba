"""A product of parameters, of which the quick suite runs a cover and the slow suite the rest."""

import itertools

import pytest


def covered(strength, **axes):
    """`parametrize` over the product of `axes`, whose values may be `pytest.param`s with marks.

    The quick cases hold every value (strength 1), or every pair of values (strength 2), but for
    the values that are marked slow.
    """
    lists = [[_as_param(value) for value in values] for values in axes.values()]
    product = list(itertools.product(*(range(len(values)) for values in lists)))

    def params(row):
        return [values[index] for values, index in zip(lists, row, strict=True)]

    def marks(row):
        return [mark for param in params(row) for mark in param.marks]

    def combinations(row):
        return set(itertools.combinations(enumerate(row), strength))

    may_be_quick = [row for row in product if all(mark.name != "slow" for mark in marks(row))]
    quick, lacking = set(), set().union(*map(combinations, may_be_quick))
    while lacking:
        row = max(may_be_quick, key=lambda row: len(combinations(row) & lacking))
        quick.add(row)
        lacking -= combinations(row)
    cases = [
        pytest.param(
            *(param.values[0] for param in params(row)),
            marks=marks(row) if row in quick else [*marks(row), pytest.mark.slow],
            id="-".join(param.id for param in params(row)),
        )
        for row in product
    ]
    return pytest.mark.parametrize(tuple(axes), cases)


def _as_param(value):
    param = value if isinstance(value, type(pytest.param())) else pytest.param(value)
    [own] = param.values
    return param._replace(id=param.id or getattr(own, "__name__", str(own)))
