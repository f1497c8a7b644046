import jax
import numpy as np
import pytest
from polyagamma import polyagamma_cdf, random_polyagamma
from scipy import stats

import bdfpjax as bd

# Either side of the switch between envelopes, and far into the tails.
LOGITS = np.array([0.0, 1e-4, -0.7, 1.15, 1.17, 3.0, -8.0, 40.0, 1e3])
NUM_DRAWS = 200_000


@pytest.fixture(scope="module", params=[False, True], ids=["float32", "float64"])
def draws(request):
    with jax.enable_x64(request.param):
        return np.asarray(jax.jit(bd.polya_gamma)(jax.random.key(0), np.tile(LOGITS, (NUM_DRAWS, 1))), float)


def test_moments_and_laplace_transform(draws):
    z = np.maximum(np.abs(LOGITS), 1e-3)
    mean = np.tanh(z / 2) / (2 * z)
    variance = (np.tanh(z / 2) - z / 2 * (1 - np.tanh(z / 2) ** 2)) / (2 * z**3)
    tilted = np.sqrt(z**2 + 2 / mean) / 2
    transform = np.exp(np.logaddexp(z / 2, -z / 2) - np.logaddexp(tilted, -tilted))
    for values, expected in [(draws, mean), ((draws - mean) ** 2, variance), (np.exp(-draws / mean), transform)]:
        assert np.abs((values.mean(0) - expected) / stats.sem(values)).max() < 4


def test_agrees_with_an_independent_implementation(draws):
    for logit, own in zip(LOGITS[:-1], draws.T, strict=False):
        theirs = random_polyagamma(1, logit, size=NUM_DRAWS, method="devroye", random_state=1)
        assert stats.ks_2samp(own, theirs).pvalue > 1e-4
    assert stats.kstest(draws[:20_000, 2], lambda x: polyagamma_cdf(x, 1, 0.7)).pvalue > 1e-4


def test_draws_are_independent_and_odd_entries_end_the_loop(draws):
    assert np.abs(np.corrcoef(draws.T) - np.eye(len(LOGITS))).max() < 4.5 / np.sqrt(NUM_DRAWS)
    np.testing.assert_array_equal(bd.polya_gamma(jax.random.key(0), np.array([np.inf, np.nan])), [0, np.nan])
    assert 0 < bd.polya_gamma(jax.random.key(0), 1e30) < 1e-29
