"""The SHGP and HDP as distributions."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from scipy import stats

import bdfpjax as bd
from tests.markov_oracle import draw_chains

KEY, LINE = jax.random.key(0), np.abs(np.subtract.outer(range(4), range(4))) <= 1
PRIORS = {"shgp": bd.SHGP, "hgp": lambda *a, **k: bd.SHGP(*a, reversible=False, **k), "hdp": bd.HDP}


@pytest.mark.parametrize("name", PRIORS)
def test_draws_match_the_definition(name):
    prior, count = PRIORS[name](2.0, 5.0, 3, stickiness=1.5), 20_000
    ours = prior.unpack(prior.sample(KEY, (count,)))
    initial, matrix = draw_chains(np.random.default_rng(0), name, np.full(count, 2.0), np.full(count, 5.0), 3, 1.5)
    for summary in (lambda p, m: p[:, 0], lambda p, m: m[:, 0, 0], lambda p, m: m[:, 0, 1] * m[:, 1, 0] + p[:, 1]):
        drawn = summary(np.exp(ours.log_initial), np.asarray(ours.matrix))
        assert stats.ks_2samp(drawn.round(4).astype("f4"), summary(initial, matrix).round(4).astype("f4")).pvalue > 1e-4


def test_density_is_that_of_the_two_gamma_levels():
    prior, value = bd.SHGP(3.0, 2.0, 4, allowed=LINE), np.random.default_rng(0).normal(-0.5, 0.5, 11)
    weights, edges = np.split(np.exp(np.sinh(value)), [4])
    shapes = 2 * np.outer(weights, weights)[np.triu(LINE)]
    expected = (
        stats.gamma.logpdf(weights, 3 / 4, scale=1 / 3).sum() + stats.gamma.logpdf(edges, shapes, scale=0.5).sum()
    )
    np.testing.assert_allclose(prior.log_prob(value), expected + (np.sinh(value) + np.log(np.cosh(value))).sum(), 1e-5)


@pytest.mark.parametrize(("x64", "concentration"), [(False, 0.1), (True, 0.1), (False, 20.0)])
def test_every_draw_is_scored_and_in_detailed_balance(x64, concentration):
    with jax.enable_x64(x64):
        prior = bd.SHGP(concentration, concentration, 50)
        drawn = prior.sample(KEY, (100,))
        chain, log_prob = prior.unpack(drawn), prior.log_prob(drawn)
        matrix, stationary = np.asarray(chain.matrix), np.exp(chain.log_stationary)
    assert np.isfinite(log_prob).all() and np.isfinite(drawn).all()
    np.testing.assert_allclose(matrix.sum(2), 1, atol=1e-5)
    np.testing.assert_allclose(stationary.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(stationary[..., None] * matrix, (stationary[..., None] * matrix).mT, atol=1e-5)


def test_options_batches_and_predictive():
    def model():
        prior = bd.SHGP(4.0, 8.0, 4, allowed=LINE, initial=[0, 0, 1, 0])
        numpyro.sample("x", bd.MarkovChain(prior.unpack(numpyro.sample("weights", prior)), [6, 4]))

    paths = numpyro.infer.Predictive(model, num_samples=200)(KEY)["x"]
    assert (paths[:, [0, 6]] == 2).all() and np.abs(np.diff(paths[:, :6])).max() == 1

    batch = pickle.loads(pickle.dumps(bd.SHGP(jnp.array([1.0, 5.0]), 2.0, 3, normalised=True)))
    drawn = batch.sample(KEY, (5,))
    alone = bd.SHGP(5.0, 2.0, 3, normalised=True).log_prob(drawn[:, 1])
    np.testing.assert_allclose(jax.jit(lambda prior: prior.log_prob(drawn))(batch)[:, 1], alone, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed": np.triu(LINE)}, r"allowed\[0, 1\] differs"),
        ({"allowed": np.diag([1, 1, 0, 1])}, r"allowed\[2\]"),
        ({"initial": [0.5, 0.5]}, "4 probabilities"),
        ({"initial": [1, 1, 1, 1]}, "sum to 1"),
        ({"initial": "stationary", "reversible": False}, "reversible"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        bd.SHGP(1.0, 1.0, 4, **options)
