"""Pointwise terms are leave-one-out densities, and `to_arviz` gathers them from any model."""

import arviz as az
import jax
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS

import bdfpjax as bd

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
FEATURES = bd.Features.from_spans([0, 1, 0], [3, 4, 0], RNG.random((3, 5)) < 0.6, 4)
PANEL = np.where(RNG.random((4, 5, 2)) < 0.2, np.nan, RNG.normal(size=(4, 5, 2)))
STEPS = np.where(np.arange(7)[:, None] == [2, 2], np.nan, RNG.poisson(3, (7, 2)))
STEPS[4, 0] = np.nan


def hidden_markov(rate):
    prior = bd.SHGP(6.0, 3.0, 3)
    emissions = dist.Poisson(rate * np.array([[1.0, 2], [4, 1], [3, 6]])).to_event(1)
    return bd.HiddenMarkov(prior.unpack(prior.sample(KEY)), emissions, [3, 4])


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (lambda: bd.LinearGaussian(FEATURES, np.array([0.5, 1.2]), 1.5, mean=0.3, level_scale=0.8), PANEL),
        (lambda: hidden_markov(1), STEPS),
    ],
    ids=["panel", "hmm"],
)
def test_each_term_is_what_leaving_it_out_takes_from_the_log_density(likelihood, y):
    terms, fresh = jax.jit(likelihood().pointwise)(KEY, y)
    log_prob = jax.jit(likelihood().log_prob)
    for index in np.ndindex(terms.shape):
        without = y.copy()
        without[index] = np.nan
        expected = np.nan if np.isnan(y[index]).all() else log_prob(y) - log_prob(without)
        np.testing.assert_allclose(terms[index], expected, atol=1e-4)
    assert fresh.shape == y.shape and np.isfinite(fresh).all()


@pytest.mark.slow
def test_a_users_model_with_several_likelihoods():
    links, path = bd.planted_network(0, 4, 5, 2, bias=0).y, np.array([0, 1, 1, 2, 0])
    links[0, 1] = links[0, :, 1] = np.nan

    def model(panel):
        scale = numpyro.sample("scale", dist.LogNormal())
        numpyro.sample("panel", bd.LinearGaussian(FEATURES, scale), obs=panel)
        numpyro.sample("steps", hidden_markov(scale), obs=STEPS)
        numpyro.sample("links", bd.SigmoidNetwork(FEATURES, np.ones(3), -scale), obs=links)
        numpyro.sample("laplace", bd.LaplaceSigmoidNetwork(FEATURES, 0.0, 1.0, weights="within"), obs=links)
        numpyro.sample("path", bd.MarkovChain(hidden_markov(1).transitions, 5), obs=path)
        numpyro.sample("plain", dist.Normal(0, scale).mask(np.arange(5) > 1), obs=path)
        numpyro.sample("single", dist.Normal(0, scale), obs=0.5)

    mcmc = MCMC(NUTS(model), num_warmup=50, num_samples=120, progress_bar=False)
    mcmc.run(KEY, PANEL)
    idata = bd.to_arviz(mcmc, PANEL, num_draws=100)
    counts = {
        "panel": np.isfinite(PANEL).sum(),
        "steps": 6,
        "links": 36,
        "laplace": 36,
        "path": 5,
        "plain": 3,
        "single": 1,
    }
    for name, count in counts.items():
        assert idata.log_likelihood[name].shape == (1, 100, count) and np.isfinite(idata.log_likelihood[name]).all()
        assert idata.posterior_predictive[name].shape[2:] == idata.observed_data[name].shape
    np.testing.assert_allclose(
        idata.log_likelihood["path"][0, 0].sum(),
        bd.MarkovChain(hidden_markov(1).transitions, 5).log_prob(path),
        rtol=1e-5,
    )
    assert az.loo(idata, var_name="panel", pointwise=True).pareto_k.shape == (counts["panel"],)
