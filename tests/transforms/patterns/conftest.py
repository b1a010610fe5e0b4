import numpy as np
import pytest

import hostler as hl
from hostler.transforms import patterns
from hostler.transforms.patterns import core


@pytest.fixture
def both_forms(monkeypatch):
    """Runs a function with the rewrites and without. Also gives the ops of the rewritten graph."""

    def run(function, *arguments):
        def results():
            return [np.asarray(y) for y in hl.tree.leaves(hl.jit(function)(*arguments))]

        found = [node.op for node in patterns.optimize(hl.trace(function, *arguments)).walk()]
        rewritten = results()
        with monkeypatch.context() as patch:
            patch.setattr(core, "PATTERNS", [])
            return found, rewritten, results()

    return run
