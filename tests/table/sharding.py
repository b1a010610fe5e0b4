"""A sharding constraint changes no value."""

import hostler as hl
from tests.table.case import Arg, Case

CASES = [
    Case(
        "sharding_constraint",
        lambda x: hl.with_sharding_constraint(x * x, hl.P(None, ("data", "model"))),
        lambda x: x * x,
        (Arg("n,4"),),
    )
]
