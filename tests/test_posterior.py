"""`GibbsNUTS` under `MCMC` against importance sampling, and as a whole in a joint-distribution test."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.infer import MCMC
from scipy import stats

import bdfpjax as bd
from bdfpjax.infer.model import BoundModel
from tests import oracle
from tests.geweke import allocation_statistics, assert_invariant, z_scores

REAL = np.array([[1.9, 1.5, -0.2], [2.2, np.nan, 0.1], [0.3, -0.4, -1.6]])
COUNTS = np.array([[3, 2, 0], [2, 3, 0], [0, 1, 2]])
slow = pytest.mark.slow


def sample_features(prior):
    alpha = numpyro.sample("alpha", dist.Uniform(*oracle.ALPHA_RANGE))
    arguments = alpha, oracle.BIRTH_RATE, oracle.TIMES, oracle.NUM_OBJECTS
    prior = bd.BDFP(*arguments, capacity=24) if prior == "bdfp" else bd.BEP(*arguments, oracle.TRUNCATION, capacity=24)
    features = prior.unpack(numpyro.sample("features", prior))
    numpyro.deterministic("held", features.allocation().sum(-1))
    numpyro.deterministic("count", features.num_features)
    return features


def gaussian_model(prior, y=None, penalty=False):
    features = sample_features(prior)
    noise = numpyro.sample("noise", dist.Uniform(0.5, 1.5))
    numpyro.sample("y", bd.LinearGaussian(features, noise), obs=y)
    if penalty:
        numpyro.factor("penalty", jnp.where(features.num_features > 3, -2.0, 0.0))


def count_model(prior, y=None, reads_empty_slots=False):
    features = sample_features(prior)
    scale = numpyro.sample("scale", dist.Uniform(0.5, 2.0))
    with features.plate():
        effect = numpyro.sample("effect", dist.Gamma(2.0, 2.0 / scale))
    rate = numpyro.deterministic("rate", (effect[0] if reads_empty_slots else 0.3) + features.allocation() @ effect)
    numpyro.sample("y", dist.Poisson(rate), obs=y)


def run(model, *args, **kwargs):
    mcmc = MCMC(bd.GibbsNUTS(model), num_warmup=300, num_samples=8000, progress_bar=False)
    mcmc.run(jax.random.key(0), *args, **kwargs)
    return mcmc


def reference_for(prior):
    alphas, allocations = oracle.prior_draws(prior)
    return allocations, {"alpha": alphas, "held": allocations.sum(-1), "count": allocations.any((1, 2)).sum(1)}


@pytest.mark.parametrize(
    ("prior", "penalty"),
    [("bdfp", False), pytest.param("bep", False, marks=slow), pytest.param("bdfp", True, marks=slow)],
)
def test_linear_gaussian_matches_importance_sampling(prior, penalty):
    allocations, reference = reference_for(prior)
    noise = np.random.default_rng(1).uniform(0.5, 1.5, len(allocations))
    log_weights = oracle.gaussian_posterior(allocations, REAL, noise)[0] - 2.0 * penalty * (reference["count"] > 3)
    mcmc = run(gaussian_model, prior, REAL[..., None], penalty)
    assert bool(mcmc.last_state.latents) != penalty, "the fast path is for the model without the penalty"
    oracle.assert_matches(log_weights, reference | {"noise": noise}, mcmc.get_samples())


@slow
@pytest.mark.parametrize("prior", ["bdfp", "bep"])
def test_user_likelihood_matches_importance_sampling(prior):
    allocations, reference = reference_for(prior)
    rng = np.random.default_rng(1)
    scale = rng.uniform(0.5, 2.0, len(allocations))
    rate = 0.3 + np.einsum("stnk,sk->stn", allocations, rng.gamma(2.0, scale[:, None] / 2, (len(scale), oracle.WIDTH)))
    log_weights = stats.poisson.logpmf(COUNTS, rate).sum((1, 2))
    draws = run(count_model, prior, COUNTS).get_samples()
    oracle.assert_matches(log_weights, reference | {"scale": scale, "rate": rate}, draws)


@slow
@pytest.mark.parametrize(
    ("model", "options"),
    [(gaussian_model, {}), (count_model, {}), (count_model, {"reads_empty_slots": True})],
    ids=["fast path", "counts", "reads empty slots"],
)
def test_whole_sweep_leaves_the_joint_law_alone(model, options):
    kernel, example = bd.GibbsNUTS(model), COUNTS if model is count_model else REAL[..., None]
    template = kernel.init(jax.random.key(0), 0, None, ("bep", example), options)
    template = template._replace(adapt_state=template.adapt_state._replace(step_size=jnp.array(0.4)))
    unobserved = BoundModel(model, ("bep",), options)

    def draw(key):
        trace = unobserved.run(lambda site: None, key)
        latent = {
            name: trace[name]["value"]
            if name in template.blocks
            else dist.biject_to(trace[name]["fn"].support).inv(trace[name]["value"])
            for name in template.z
        }
        return template._replace(z=latent), trace["y"]["value"]

    def step(key, pair):
        data_key, key = jax.random.split(key)
        state, y = pair
        y = BoundModel(model, ("bep", y), options).trace(state.z)["y"]["fn"].sample(data_key)
        return kernel.sample(state._replace(rng_key=key), ("bep", y), options), y

    def statistics(pair):
        state, y = pair
        features = bd.Features(state.z["features"], len(oracle.TIMES), oracle.NUM_OBJECTS)
        own = {"fit": BoundModel(model, ("bep", y), options).terms(state.z)["y"].sum()}
        for name in set(state.z) - set(state.blocks):
            weights = features.filled if name == "effect" else 1
            own |= {name: (weights * state.z[name]).sum(), f"{name} squared": (state.z[name] ** 2).sum()}
        return allocation_statistics(features) | own

    assert_invariant(*z_scores(draw, step, statistics, num_replicates=2000, num_steps=6))
