"""Rows of bfloat16 arrays are read and written without a float32 copy of the rest."""

import numpy as np
import pytest

import hostler as hl
from hostler.compiler.mlir import JAXLIB_VERSION

USES = {
    "rows": lambda x, i, new: x[i],
    "rows of a middle axis": lambda x, i, new: x[:, i.reshape(2, 2)],
    "two indices": lambda x, i, new: x[i, :, i[::-1]],
    "one row": lambda x, i, new: x[:, i[1]],
    "set rows": lambda x, i, new: x.at[:, i].set(new),
    "set one row": lambda x, i, new: x.at[:, i[1]].set(new[:, 0]),
    "set a clipped row": lambda x, i, new: x.at[:, :, i[1]].set(new[0, 0, 0], mode="clip"),
}


@pytest.mark.parametrize("name", USES)
def test_windows_inside_and_outside_the_array(at_any_size, rng, name):
    x, new = (rng.normal(size=(9, rows, 11)).astype(hl.bfloat16) for rows in (10, 4))
    x[2, 2, :3] = np.nan, np.inf, -0.0
    model = hl.load(hl.export(USES[name], x, "i32[4]", new), device="cpu")
    for indices in np.int32([[0, 2, 8, 2], [3, 99, -1, -99], [1, -(2**31), 2**31 - 1, 4]]):
        expected = hl.jit(USES[name])(x.astype(np.float32), indices, new.astype(np.float32))
        np.testing.assert_array_equal(np.float32(model(x, indices, new)), expected)
    assert JAXLIB_VERSION >= (0, 12) or "C++ windows" in str(model.explain(x, indices, new))


def test_a_loop_neither_widens_nor_copies_a_table_and_a_cache(rng):
    def look_up(cache, table, tokens):
        return hl.fori_loop(
            0, 5, lambda i, cache: cache.at[i].set(table[tokens[i][None]][0]), cache
        )

    table, tokens = rng.normal(size=(2000, 300)).astype(hl.bfloat16), np.int32([7, 1999, 0, 7, 3])
    cache = np.zeros_like(table)
    model = hl.load(hl.export(look_up, cache, table, tokens), device="cpu", donate_argnums=0)
    assert model.explain(cache, table, tokens).temporary_bytes < table.nbytes // 10
    found = np.asarray(model(cache, table, tokens))
    assert (found[:5] == table[tokens]).all() and not found[5:].any()
