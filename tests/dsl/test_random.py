"""Each distribution passes a goodness-of-fit test. The keys are fixed, so a pass is for ever."""

import numpy as np
import pytest
from scipy import special, stats

import hostler as hl
from hostler import random
from hostler.dsl.random.continuous import racing_gumbel

COUNT = 20_000
LEVEL = 1e-3


def test_threefry_gives_the_published_answer():
    # From Random123's known-answer tests: a key and a counter of zeros.
    assert random.split(random.key(0), 1).tolist() == [[0x6B200159, 0x99BA4EFE]]


def test_bits_are_those_of_jax():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.random.bits(jax.random.key(7), (3, 5))
    np.testing.assert_array_equal(random.bits(random.key(7), (3, 5)), expected)


def test_a_key_gives_the_same_bits_on_the_cpu_and_the_gpu(gpu):
    def draws(key):
        return (
            random.bits(key, (1000,), hl.uint64),
            random.uniform(key, (1000,)),
            random.randint(random.fold_in(key, 3), (1000,), -5, 90),
            random.permutation(key, 1000),
        )

    on_cpu, on_gpu = (hl.jit(draws, device=device)(random.key(1)) for device in ("cpu", gpu))
    for a, b in zip(on_cpu, on_gpu, strict=True):
        np.testing.assert_array_equal(a, b)


CONTINUOUS = {
    "uniform": (lambda k, s, t: random.uniform(k, s, t, -2, 5), stats.uniform(-2, 7)),
    "normal": (random.normal, stats.norm()),
    "exponential": (random.exponential, stats.expon()),
    "gumbel": (random.gumbel, stats.gumbel_r()),
}


def assert_fits(sample, distribution):
    assert stats.kstest(np.asarray(sample, float), distribution.cdf).pvalue > LEVEL


@pytest.mark.parametrize("dtype", [hl.float32, hl.float64])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions_fit(name, dtype):
    draw, distribution = CONTINUOUS[name]
    sample = draw(random.key(0), (COUNT,), dtype)
    assert sample.dtype == dtype
    assert_fits(sample, distribution)


@pytest.mark.parametrize(
    ("low", "high"), [(-1.0, 2.0), (0.0, np.inf), (2.5, 3.0), (9.0, np.inf), (-41.0, -40.0)]
)
def test_truncated_normal_fits_even_far_in_a_tail(low, high):
    assert_fits(
        random.truncated_normal(random.key(1), low, high, (COUNT,)), stats.truncnorm(low, high)
    )


@pytest.mark.slow
@pytest.mark.parametrize("a", [0.2, 1.0, 7.5, 1e5])
def test_gamma_and_beta_fit(a):
    assert_fits(random.gamma(random.key(2), a, (COUNT,)), stats.gamma(a))
    assert_fits(random.beta(random.key(2), a, 50.0, (COUNT,)), stats.beta(a, 50))


def test_the_derivative_of_gamma_follows_its_quantile():
    a = np.array([1.5, 3.0, 40.0, 2000.0, 5e4])
    x, slope = hl.jvp(lambda a: random.gamma(random.key(0), a), (a,), (np.ones(5),))
    quantile, step = special.gammainc(a, np.asarray(x)), 1e-5 * a
    expected = (
        special.gammaincinv(a + step, quantile) - special.gammaincinv(a - step, quantile)
    ) / (2 * step)
    np.testing.assert_allclose(slope, expected, rtol=1e-6)


def assert_counts_fit(sample, probabilities):
    probabilities = np.asarray(probabilities)
    counts = np.bincount(np.asarray(sample, int), minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    possible = probabilities > 0
    assert stats.chisquare(counts[possible], probabilities[possible] * counts.sum()).pvalue > LEVEL


def test_discrete_distributions_fit():
    key, weights = random.key(3), np.array([0.1, 0, 0.6, 0.3])
    assert_counts_fit(random.randint(key, (COUNT,), -3, 4) + 3, np.full(7, 1 / 7))
    assert_counts_fit(random.randint(key, (COUNT,), 0, 256, hl.uint8), np.full(256, 1 / 256))
    assert_counts_fit(
        random.randint(key, (COUNT,), 0, 3 * 2**62, hl.uint64) >> 62, np.full(3, 1 / 3)
    )
    assert_counts_fit(random.bernoulli(key, 0.3, (COUNT,)), [0.7, 0.3])
    assert_counts_fit(random.categorical(key, hl.log(weights), shape=(COUNT,)), weights)
    assert_counts_fit(random.choice(key, 4, (COUNT,), p=weights), weights)
    assert_counts_fit(random.bits(key, (COUNT,), hl.uint8), np.full(256, 1 / 256))


def test_every_permutation_is_as_likely():
    orders = np.asarray(
        hl.vmap(lambda key: random.permutation(key, 4))(random.split(random.key(4), COUNT))
    )
    distinct, which = np.unique(orders, axis=0, return_inverse=True)
    np.testing.assert_array_equal(np.sort(distinct), np.tile(np.arange(4), (24, 1)))
    assert_counts_fit(which.ravel(), np.full(24, 1 / 24))
    assert sorted(random.choice(random.key(0), 5, (5,), replace=False).tolist()) == list(range(5))


@pytest.mark.parametrize("dtype", [hl.bfloat16, hl.float16, hl.float32])
def test_uniform_never_reaches_its_upper_bound(dtype):
    for low, high in [(0.0, 1.0), (100.0, 101.0), (-1.0, 0.0)]:
        sample = np.asarray(random.uniform(random.key(5), (100_000,), dtype, low, high), float)
        assert low <= sample.min() and sample.max() < high


@pytest.mark.slow
def test_draws_do_not_depend_on_batching_or_on_a_symbolic_size():
    keys = random.split(random.key(6), 3)

    def draw(key, like):
        return random.normal(key, like.shape), random.gamma(key, like)

    like = np.float32([0.5, 2, 3, 9])
    batched = hl.vmap(draw, (0, None))(keys, like)
    exported = hl.load(hl.export(draw, "u32[2]", "f32[n]"))
    for lane, key in enumerate(keys):
        for own, together in zip(exported(key, like), batched, strict=True):
            np.testing.assert_allclose(own, together[lane], rtol=1e-5)


def test_fold_in_and_split_give_different_keys():
    key = random.key(0)
    keys = random.split(key, 4).tolist() + [random.fold_in(key, n).tolist() for n in range(4)]
    assert len(set(map(tuple, keys))) == 8


def test_a_seed_in_place_of_a_key_says_how_to_make_one():
    with pytest.raises(hl.DTypeError, match=r"hl.random.key\(seed\)"):
        random.normal(0, (3,))


def test_uniform_spans_bounds_whose_difference_overflows():
    key = hl.random.key(0)
    wide, plain = (hl.random.uniform(key, (50,), hl.float32, -top, top) for top in (3e38, 3.0))
    np.testing.assert_allclose(np.asarray(wide) / 1e38, plain, atol=1e-5)


def test_a_member_of_weight_zero_is_never_chosen():
    weights = np.random.default_rng(0).random(300_000).astype("f4") * (np.arange(300_000) % 3 == 1)
    draw = hl.jit(lambda key, p: hl.random.choice(key, len(p), (10**6,), p=p))
    assert weights[np.asarray(draw(hl.random.key(0), weights))].all()


def test_small_weights_after_a_large_one_keep_their_shares():
    """Each small weight is a sixth of the spacing of float32 at their running sum."""
    weights = np.float32([3e38] + [3e38 * 2e-8] * 200_000)
    drawn = np.asarray(hl.random.choice(hl.random.key(0), len(weights), (10**6,), p=weights))
    counts = np.bincount(drawn[drawn > 0] % 12, minlength=12)
    assert stats.binomtest(counts.sum(), 10**6, 4e-3 / (1 + 4e-3)).pvalue > 1e-3
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize(
    ("weights", "replace"),
    [([1, -1, 1], True), ([1, np.nan, 1], True), ([0, 0, 0], True), ([0, 1, 0], False)],
)
def test_weights_that_allow_no_such_draw_are_refused(weights, replace):
    with pytest.raises(hl.ArgumentError, match="weights"):
        hl.random.choice(hl.random.key(0), 3, (2,), replace, weights)


def test_a_rare_trial_is_no_likelier_than_its_chance():
    """The least uniform draw is 0 once in 2**24, which is below every chance but 0."""

    def count(key):
        trials = [hl.random.bernoulli(key, p, (2**24,)) for p in (0.0, 1e-12, 1.0)]
        return hl.stack([x.sum() for x in (hl.random.uniform(key, (2**24,)) == 0, *trials)])

    zeros, *found = sum(np.asarray(hl.jit(count)(hl.random.key(seed))) for seed in range(4))
    assert zeros > 0 and found == [0, 0, 2**26]


def test_the_noise_of_categorical_can_lift_a_rare_category():
    """Noise made from 24 bits is below 16.7."""
    noise = hl.jit(lambda key: hl.Array(racing_gumbel(key._data, (2**24,), hl.float32)))
    count = sum(int((noise(random.key(seed)) > 16.7).sum()) for seed in range(8))
    assert stats.binomtest(count, 2**27, stats.gumbel_r.sf(16.7)).pvalue > 0.01


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(np.int64(-5), 7, "uint64"), (0, np.uint64(2**63 + 5), "int64"), (0, 2**63, "int32")],
)
def test_bounds_beyond_the_dtype_are_cut_to_it(low, high, dtype):
    drawn = np.asarray(hl.random.randint(hl.random.key(0), (4000,), low, high, dtype))
    stop = min(int(high), np.iinfo(dtype).max + 1)
    assert (
        stats.chisquare(np.bincount((drawn / stop * 7 + 1e-9).astype(int), minlength=7)).pvalue
        > 1e-3
    )


@pytest.mark.parametrize("weights", [None, np.full(300_000, 1e-30, "f4")], ids=["even", "weighted"])
def test_a_long_shuffle_rises_as_often_as_it_falls(weights):
    order = np.asarray(random.choice(random.key(0), 300_000, (300_000,), False, weights))
    # The count of rises in a random permutation of n has the variance (n + 1) / 12.
    assert abs((np.diff(order) > 0).sum() - 149_999.5) < 4 * np.sqrt(300_001 / 12)
