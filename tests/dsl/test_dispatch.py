import numpy as np
import pytest

import hostler as hl


def test_repeated_calls_tell_trees_keywords_and_types_apart():
    @hl.jit
    def function(x, y=None):
        return x[0] if y is None else x - y

    x, y = hl.asarray([5.0, 7.0]), hl.asarray([1.0, 2.0])
    for _ in range(3):
        assert function(x).tolist() == 5
        assert function([x]).tolist() == [5, 7]
        assert function(x, y=y).tolist() == [4, 5]
        assert function(y, x).tolist() == [-4, -5]
        assert function(x.astype(hl.int32)).dtype == hl.int32
        assert hl.sum(x).shape == () and hl.sum(x, keepdims=True).shape == (1,)


def test_a_loaded_model_still_checks_a_call_that_follows_good_ones():
    model = hl.load(hl.export(lambda x, y: x - y, "f32[2]", "f32[2]"))
    x, y = hl.asarray([5.0, 7.0]), hl.asarray([1.0, 2.0])
    for _ in range(3):
        np.testing.assert_array_equal(model(x, y), [4, 5])
        np.testing.assert_array_equal(model(y=x, x=y), [-4, -5])
    with pytest.raises(hl.TraceError):
        model(x, y, z=y)
