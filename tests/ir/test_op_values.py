"""Every case of the table against its oracle."""

import pytest

from tests.table import CASES, run_together


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_values_match_the_oracle(case, rng):
    inputs = [case.inputs(rng, case.dtype, n) for n in (4,)]
    for given, results in zip(
        inputs, run_together((case.function, x) for x in inputs), strict=True
    ):
        case.check(results, given)
