"""The one table of ops, which drives the tests of value, derivative, batching and symbolic size.

`CASES` gathers the `CASES` of every module in this folder.
"""

import importlib
import pkgutil

from tests.table.case import Arg, Case, assert_close, leaves, run_together

__all__ = ["CASES", "Arg", "Case", "assert_close", "leaves", "run_together"]

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    for case in getattr(importlib.import_module(f"{__name__}.{module.name}"), "CASES", [])
]
assert len({case.name for case in CASES}) == len(CASES), "two cases have one name"
