"""Optimizers that keep a float32 copy of narrow weights."""

import numpy as np
import pytest

import hostler as hl


def train(optimizer, weights, state, steps):
    def step(_, carry):
        return optimizer.update(carry[0], hl.tree.map(hl.ones_like, carry[0]), carry[1])

    return hl.fori_loop(0, steps, step, (weights, state))


@pytest.mark.parametrize("make", [hl.optim.adamw, hl.optim.sgd])
@pytest.mark.parametrize("dtype", [hl.bfloat16, hl.float16, hl.float32])
def test_small_updates_add_up(make, dtype):
    """With a constant gradient of 1, each step of either optimizer is the learning rate."""
    optimizer = make(1e-5, weight_decay=0, master_weights=True)
    weights = {"w": hl.ones(3, dtype)}
    weights, state = train(optimizer, weights, optimizer.init(weights), 2000)
    master = np.asarray(state["master"]["w"])
    np.testing.assert_allclose(master, np.float32([0.98] * 3), rtol=1e-4, strict=True)
    np.testing.assert_array_equal(weights["w"], master.astype(dtype), strict=True)


def test_a_saved_state_without_a_master_copy_gains_one(tmp_path):
    plain, weights = hl.optim.adamw(1e-5), hl.ones(3, hl.bfloat16)
    weights, state = train(plain, weights, plain.init(weights), 100)
    assert state.keys() == {"step", "mean", "square"} and weights.tolist() == [1, 1, 1]
    hl.save_checkpoint(tmp_path / "state", state)
    optimizer = hl.optim.adamw(1e-5, weight_decay=0, master_weights=True)
    _, state = optimizer.update(weights, hl.ones(3), hl.load_checkpoint(tmp_path / "state"))
    np.testing.assert_allclose(state["master"], 1 - 1e-5, rtol=1e-7)


def test_a_weight_that_changed_between_steps_replaces_its_master_copy():
    optimizer, weights = hl.optim.sgd(1e-4, master_weights=True), hl.ones(2, hl.bfloat16)
    weights, state = optimizer.update(weights, hl.ones(2), optimizer.init(weights))
    _, state = optimizer.update(weights.at[0].set(0.5), hl.ones(2), state)
    np.testing.assert_allclose(state["master"], [0.4999, 0.9998], rtol=1e-6)
