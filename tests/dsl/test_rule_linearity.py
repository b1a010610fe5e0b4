"""Reverse mode transposes a custom_jvp rule, which is right only if the rule is linear."""

import numpy as np
import pytest

import hostler as hl

X = np.array([0.5, 1.0, 2.0])


def gradient_with(tangent):
    """Of the sum of a function whose slope is cos(x), if `tangent(x, t)` is right."""
    function = hl.custom_jvp(hl.sin)
    function.defjvp(lambda xs, ts: (function(*xs), tangent(*xs, *ts)))
    return hl.grad(lambda x: function(x).sum())(X)


NONLINEAR = {
    "square": lambda x, t: t * t,
    "clip": lambda x, t: hl.clip(t * hl.cos(x), -1, 1),
    "abs": lambda x, t: hl.abs(t) * x,
    "divisor": lambda x, t: x / t,
    "offset": lambda x, t: 2 * (t + hl.cos(x)),
    "choice": lambda x, t: hl.where(t == 0, 0, t * x),
    "maximum": lambda x, t: t.max() * x,
    "product": lambda x, t: (t @ t) * x,
    "in a call": hl.jit(lambda x, t: hl.tanh(t) * x),
}
LINEAR = {
    "plain": lambda x, t: hl.cos(x) * t / 2 - (-(t**1)) * hl.cos(x) / 2 + 0 * x,
    "by jvp": lambda x, t: hl.jvp(hl.sin, (x,), (t,))[1],
    "by vjp": lambda x, t: hl.vjp(lambda x: hl.where(x > 0, hl.sin(x), 0), x)[1](t)[0],
    "solve": lambda x, t: hl.linalg.solve(hl.diag(1 / hl.cos(x)), t),
    "least squares": lambda x, t: hl.linalg.lstsq(hl.diag(1 / hl.cos(x)), t).solution,
    "guarded": lambda x, t: hl.nan_to_num(t * hl.cos(x)),
    "outside its domain": lambda x, t: t * hl.cos(x) + hl.where(x > 0, 0, hl.nan),
    "packed": lambda x, t: hl.cos(hl.stack([x, t])[0]) * t,
    "moved": lambda x, t: hl.zeros_like(t).at[[2, 1, 0]].add(hl.pad(t, 1)[3:0:-1]) * hl.cos(x),
    "cancelling": lambda x, t: (x + t * hl.cos(x)) - x,
    "with solved zeros": lambda x, t: t * hl.cos(x) + hl.linalg.solve(hl.diag(x), 0 * x),
    "scan": lambda x, t: hl.scan(lambda _, row: (None, hl.cos(row[0]) * row[1]), None, (x, t))[1],
    "loop": lambda x, t: hl.fori_loop(0, hl.asarray(1), lambda _, u: u * hl.cos(x), t),
    "spectrum": lambda x, t: hl.fft.ifft(hl.fft.fft(t * hl.cos(x))).real,
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_a_rule_that_is_not_linear_is_refused_in_reverse_mode(name):
    with pytest.raises(hl.TraceError, match="linear in its tangents") as caught:
        gradient_with(NONLINEAR[name])
    assert caught.value.location.file == __file__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_rule_is_accepted(name):
    np.testing.assert_allclose(gradient_with(LINEAR[name]), np.cos(X), rtol=1e-12)


@pytest.mark.filterwarnings("error")
def test_a_rule_may_give_zeros():
    for zeros in (lambda x, t: hl.zeros_like(x), lambda x, t: 0 * x, lambda x, t: 0 * t):
        assert gradient_with(zeros).tolist() == [0, 0, 0]


def test_a_term_for_an_argument_that_is_not_differentiated_does_not_count():
    function = hl.custom_jvp(hl.multiply)
    function.defjvps(lambda t, _, x, y: t * y, lambda t, _, x, y: hl.clip(t, -1, 1) * x)
    assert hl.grad(function)(2.0, 3.0) == 3


def test_a_rule_that_forgets_its_tangent_warns():
    with pytest.warns(UserWarning, match="does not use its tangents"):
        gradient_with(lambda x, t: hl.cos(x))


def test_a_rule_that_iterates_until_its_tangent_converges_warns():
    def solve(x, t):
        return hl.while_loop(lambda u: hl.abs(u - t).max() > 1e-9, lambda u: (u + t) / 2, 0 * t)

    with pytest.warns(UserWarning, match="stops according to the tangents"):
        gradient_with(solve)
