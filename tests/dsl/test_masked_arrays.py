"""A NumPy masked array is refused wherever an array is taken, unless it hides nothing."""

import numpy as np
import pytest

import hostler as hl
from hostler import nn


def through_checkpoint(x, folder):
    hl.save_checkpoint(folder / "state", {"x": x})
    return hl.load_checkpoint(folder / "state")["x"]


def as_new_weight(x, folder):
    weight = np.zeros(3, x.dtype)
    artifact = hl.export(lambda: hl.asarray(weight))
    return hl.load(artifact, weights={"weight": x})()


def after_a_plain_call(function, x):
    function(np.zeros(3, x.dtype))
    return function(x)


def assigned(x, _):
    y = hl.zeros(3, x.dtype)
    y[:] = x
    return y


# Each gives x back, for x = [0, 1, 2].
USES = {
    "asarray": lambda x, _: hl.asarray(x),
    "asarray with a dtype": lambda x, _: hl.asarray(x, hl.float32),
    "function": lambda x, _: after_a_plain_call(hl.abs, x),
    "left operand": lambda x, _: x + hl.zeros(3),
    "right operand": lambda x, _: hl.zeros(3) + x,
    "in a list": lambda x, _: hl.asarray([x.data, x])[1],
    "in a list with a dtype": lambda x, _: hl.asarray([x.data, x], hl.float32)[1],
    "its elements": lambda x, _: hl.asarray(list(x), hl.float32),
    "stack": lambda x, _: hl.stack([x.data, x])[1],
    "index": lambda x, _: hl.arange(3)[x],
    "mask": lambda x, _: hl.arange(3)[x >= 0],
    "comparison": lambda x, _: hl.where(hl.arange(3) == x, x.data, -1),
    "assignment": assigned,
    "shape": lambda x, _: hl.zeros(x).shape,
    "size": lambda x, _: hl.arange(x[2:] + 1),
    "widths": lambda x, _: hl.pad(hl.arange(3), x[2:] * 0),
    "counts": lambda x, _: hl.repeat(hl.arange(3), x * 0 + 1),
    "unique": lambda x, _: hl.unique(x),
    "capture": lambda x, _: hl.jit(lambda y: y + x)(0),
    "jit": lambda x, _: after_a_plain_call(hl.jit(lambda y: y), x),
    "model": lambda x, _: after_a_plain_call(hl.load(hl.export(lambda y: y, "i64[3]")), x),
    "grad": lambda x, _: hl.grad(lambda y: (y * y).sum() / 2)(x * 1.0),
    "vmap": lambda x, _: hl.vmap(lambda y: y)(x),
    "scan": lambda x, _: hl.scan(lambda c, y: (c, y), 0, x)[1],
    "layer": lambda x, _: nn.relu(x),
    "device_put": lambda x, _: hl.device_put(x, hl.devices()[0]),
    "from_dlpack": lambda x, _: hl.from_dlpack(x),
    "weight": as_new_weight,
    "checkpoint": through_checkpoint,
}


@pytest.mark.parametrize("name", USES)
def test_a_mask_is_never_dropped(name, tmp_path):
    plain = np.ma.array([0, 1, 2], mask=False)
    np.testing.assert_array_equal(USES[name](plain, tmp_path), [0, 1, 2])
    with pytest.raises(hl.DTypeError, match="masked array"):
        USES[name](np.ma.array([0, 1, 2], mask=[0, 0, 1]), tmp_path)
