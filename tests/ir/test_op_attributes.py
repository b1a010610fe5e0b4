import copy

import pytest

from hostler.ir import ops


def test_ops_are_equal_however_their_attributes_are_passed():
    op = ops.Attention(0.5, has_mask=True)
    same = ops.Attention(has_mask=True, causal=False, scale=0.5)
    assert op == same == copy.deepcopy(op) and hash(op) == hash(same)
    assert op != op.replace(causal=True)
    assert ops.Softmax((0,)) != ops.LogSoftmax((0,))


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2), {}), ((1,), {"n": 2}), ((1,), {"k": 2})]
)
def test_an_op_takes_exactly_its_attributes(args, kwargs):
    with pytest.raises(TypeError, match="takes the attributes k"):
        ops.TopK(*args, **kwargs)


def test_an_op_cannot_change():
    with pytest.raises(AttributeError):
        ops.TopK(1).k = 2


def test_two_op_classes_of_one_name_are_an_error():
    with pytest.raises(TypeError, match=r"two ops are named 'add': .*elementwise\.Add and .*Plus"):

        class Plus(ops.Binary, name="add"): ...

    assert ops.OPS["add"] is ops.Add
