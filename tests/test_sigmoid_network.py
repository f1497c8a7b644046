"""The network likelihoods and scores against explicit designs, with one row for each pair."""

from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from scipy import special, stats

import bdfpjax as bd
from bdfpjax.infer.fast_paths import NetworkPath, find_route
from bdfpjax.infer.model import BoundModel
from bdfpjax.network import scores as network_scores

NUM_TIMES, NUM_NODES, CAPACITY = 3, 7, 4
RNG = np.random.default_rng(0)
FEATURES = bd.Features.from_spans([0, 1, 0, 0], [3, 3, 0, 2], RNG.random((CAPACITY, NUM_NODES)) < 0.6, NUM_TIMES)
OFFSET = RNG.normal(size=(NUM_TIMES, NUM_NODES, NUM_NODES))
SHAPES = {"within": (CAPACITY,), "shared": (CAPACITY,) * 2, "independent": (NUM_TIMES, CAPACITY, CAPACITY)}
every_form = pytest.mark.parametrize(("form", "directed"), list(product(SHAPES, [False, True])))


def network(directed, seed=1):
    """With a node that is absent for two waves, and junk on the diagonal."""
    y = np.random.default_rng(seed).choice([0, 1, np.nan], OFFSET.shape, p=[0.5, 0.4, 0.1])
    y = y if directed else np.triu(y) + np.triu(y).swapaxes(1, 2)
    y[:2, 3] = y[:2, :, 3] = np.nan
    y[:, np.eye(NUM_NODES, dtype=bool)] = [9, np.inf, -1, 0, 1, np.nan, 0.5]
    return y


def design(features, y, shape, directed):
    """The observed pairs, and each one's coefficient on every weight."""
    held = np.asarray(features.allocation(), float)
    pairs = [(t, i, j) for t, i, j in np.argwhere(~np.isnan(y)) if i < j or (directed and i > j)]
    rows = np.zeros((len(pairs), *shape))
    for row, (t, i, j) in zip(rows, pairs, strict=True):
        outer = np.outer(held[t, i], held[t, j])
        outer = outer if directed else np.triu(outer + np.triu(outer.T, 1))
        row[t if len(shape) == 3 else ...] = np.diag(outer) if len(shape) == 1 else outer
    return tuple(np.transpose(pairs)), rows.reshape(len(pairs), -1)


def log_likelihood(features, weights, y, directed):
    pairs, rows = design(features, y, weights.shape, directed)
    return stats.bernoulli.logpmf(y[pairs], special.expit(rows @ weights.ravel() + OFFSET[pairs])).sum()


@every_form
def test_log_prob_counts_each_observed_pair_once(form, directed):
    y, weights = network(directed), RNG.normal(size=SHAPES[form])
    likelihood = bd.SigmoidNetwork(FEATURES, weights, OFFSET, directed=directed)
    expected = log_likelihood(FEATURES, weights, y, directed)
    assert likelihood.log_prob(y) == pytest.approx(expected, rel=1e-5)
    assert jax.jit(lambda fn, y: fn.log_prob(y))(likelihood, np.stack([y, y])) == pytest.approx(expected, rel=1e-5)
    draws = likelihood.sample(jax.random.key(0), (4000,))
    assert np.abs(draws.mean(0) - likelihood.mean).max() < 4.5 * 0.5 / np.sqrt(4000)
    assert (draws == draws.mT).all() != directed


def test_an_undirected_pair_is_read_from_either_end_but_never_symmetrised():
    likelihood, y = bd.SigmoidNetwork(FEATURES, np.ones(CAPACITY)), network(False)
    assert likelihood.log_prob(np.where(np.tri(NUM_NODES), y, np.nan)) == likelihood.log_prob(y)
    y[2, 0, 1], y[2, 1, 0] = 0, 1
    with pytest.raises(ValueError, match=r"y\[2, 1, 0\] is 1 but y\[2, 0, 1\] is 0"):
        likelihood.log_prob(y)
    assert np.isnan(jax.jit(likelihood.log_prob)(y))
    y[2, 0, 1] = 2
    with pytest.raises(ValueError, match=r"y\[2, 0, 1\] is 2"):
        likelihood.log_prob(y)
    with pytest.raises(ValueError, match=r"offset\[:, None, None\]"):
        bd.SigmoidNetwork(FEATURES, np.ones(CAPACITY), np.zeros(NUM_NODES))


@every_form
def test_scores_match_the_explicit_design(form, directed):
    offset = np.where(np.isnan(network(directed)), np.nan, np.where(np.eye(NUM_NODES), np.inf, OFFSET))
    rng, y, shape = np.random.default_rng(2), network(directed), SHAPES[form]
    loc, scale, slots = rng.normal(size=shape), rng.uniform(0.5, 1.5, shape), jnp.array([3, 1])
    candidates = [bd.Features.from_spans([0, 1], [2, 3], rng.random((2, NUM_NODES)) < 0.6, NUM_TIMES) for _ in "ab"]

    @jax.jit
    def run(weights):
        likelihood = bd.SigmoidNetwork(FEATURES, weights, offset, directed=directed)
        scores, weights = network_scores.begin_sweep(jax.random.key(0), likelihood, y, FEATURES, (loc, scale))
        fixed = scores.for_refinement().focus(weights, FEATURES, slots)
        collapsed = replace(scores, integrates=True).focus(weights, FEATURES, slots)
        changes = [
            focus.log_evidence(candidates[1]) - focus.log_evidence(candidates[0]) for focus in (fixed, collapsed)
        ]
        mean = collapsed.settle(candidates[1], jnp.full((2, scores.num_uniforms), 0.5))
        return weights, scores.augmented.precision[0], *changes, mean

    weights, precision, *changes, mean = map(np.asarray, run(rng.normal(size=shape)))
    own = np.isin(np.arange(CAPACITY), slots)
    free = np.broadcast_to(own if form == "within" else own[:, None] | own, shape).ravel()
    expected = []
    for rows in candidates:
        features = FEATURES.put(slots, rows)
        pairs, x = design(features, y, shape, directed)
        # Given the Polya-Gamma variables, each pair is a normal observation of its logit.
        seen = (y[pairs] - 0.5) / precision[pairs] - OFFSET[pairs] - x @ np.where(free, loc.ravel(), weights.ravel())
        x = x * free * scale.ravel()
        covariance = x @ x.T + np.diag(1 / precision[pairs])
        expected.append(
            [log_likelihood(features, weights, y, directed), stats.multivariate_normal.logpdf(seen, cov=covariance)]
        )
    np.testing.assert_allclose(changes, np.diff(expected, axis=0)[0], atol=2e-3)
    posterior_mean = loc.ravel() + scale.ravel() * (x.T @ np.linalg.solve(covariance, seen))
    np.testing.assert_allclose(mean.ravel()[x.any(0)], posterior_mean[x.any(0)], atol=2e-3)
    np.testing.assert_array_equal(mean.ravel()[~free], weights.ravel()[~free])


@pytest.mark.parametrize(("form", "directed"), [("within", True), ("shared", False), ("independent", False)])
def test_laplace_approaches_quadrature(form, directed):
    errors, (points, masses) = [], np.polynomial.legendre.leggauss(48)
    for size in (10, 30):
        rng, node = np.random.default_rng(0), np.arange(size)
        features = bd.Features.from_spans([0, 0], [1, 1], [node < 0.6 * size, node >= 0.4 * size], 1)
        shape = {"within": (2,), "shared": (2, 2), "independent": (1, 2, 2)}[form]
        truth = bd.SigmoidNetwork(features, rng.normal(0.5, 0.5, shape), -0.5, directed=directed)
        y = np.asarray(truth.sample(jax.random.key(0)))
        pairs, x = design(features, y, shape, directed)
        cases, counts = np.unique(np.c_[x[:, x.any(0)], y[pairs]], axis=0, return_counts=True)
        reach = 45 / size
        grid = np.array(list(product(0.5 + reach * points, repeat=cases.shape[1] - 1)))
        log_masses = np.log(list(product(reach * masses, repeat=cases.shape[1] - 1))).sum(1)
        log_joint = special.log_expit((grid @ cases[:, :-1].T - 0.5) * (2 * cases[:, -1] - 1)) @ counts
        exact = special.logsumexp(log_masses + log_joint + stats.norm(0.3, 0.8).logpdf(grid).sum(1))
        approximate = bd.LaplaceSigmoidNetwork(features, 0.3, 0.8, -0.5, weights=form, directed=directed).log_prob(y)
        errors.append(abs(approximate - exact))
    assert errors[0] < 0.05 and errors[1] < 0.01, errors


@every_form
def test_laplace_and_its_gradient_match_the_explicit_design(form, directed):
    y = network(directed)
    pairs, x = design(FEATURES, y, SHAPES[form], directed)

    def explicit(loc, scale, bias):
        standard = np.zeros(x.shape[1])
        for step in range(30):
            chance = special.expit(x @ (loc + scale * standard) + bias)
            precision = np.eye(len(standard)) + scale**2 * x.T * (chance * (1 - chance)) @ x
            standard += np.linalg.solve(precision, scale * x.T @ (y[pairs] - chance) - standard) / (1 + (step < 9))
        return (
            stats.bernoulli.logpmf(y[pairs], chance).sum() - (standard @ standard + np.linalg.slogdet(precision)[1]) / 2
        )

    point = np.array([0.4, 1.3, -0.6])
    value, gradient = jax.value_and_grad(
        lambda point: bd.LaplaceSigmoidNetwork(FEATURES, *point, weights=form, directed=directed).log_prob(y)
    )(point)
    assert value == pytest.approx(explicit(*point), abs=1e-3)
    slopes = [(explicit(*point + step) - explicit(*point - step)) / 2e-5 for step in 1e-5 * np.eye(3)]
    np.testing.assert_allclose(gradient, slopes, atol=2e-3)


@pytest.mark.slow
def test_laplace_under_plain_nuts_and_svi():
    planted = bd.planted_network(0, 4, 40, 3)
    features = bd.Features.from_spans(planted.alive.argmax(1), 4 - planted.alive[:, ::-1].argmax(1), planted.members, 4)

    def model(y=None):
        bias, loc = (numpyro.sample(name, dist.Normal(0, 5)) for name in ("bias", "loc"))
        numpyro.sample("y", bd.LaplaceSigmoidNetwork(features, loc, 1.0, bias, weights="within"), obs=y)

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(0), planted.y)
    bias, guide = mcmc.get_samples()["bias"], autoguide.AutoDelta(model)
    result = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO()).run(
        jax.random.key(0), 500, planted.y, progress_bar=False
    )
    assert (
        abs(bias.mean() + 3.5) < 4 * bias.std() < 0.6
        and abs(guide.median(result.params)["bias"] - bias.mean()) < bias.std()
    )
    assert numpyro.infer.Predictive(model, mcmc.get_samples())(jax.random.key(0))["y"].shape == (300, 4, 40, 40)


def in_plate(features, law):
    with features.plate():
        return numpyro.sample("w", law)


def plain(features):
    return numpyro.sample("w", dist.Normal().expand([CAPACITY, CAPACITY]).to_event(2))


@pytest.mark.parametrize(
    ("weights", "offset", "expected"),
    [
        (plain, lambda f, w: numpyro.sample("b", dist.Normal()), NetworkPath("y", "w")),
        (
            lambda f: in_plate(f, dist.Normal(numpyro.sample("m", dist.Normal()))),
            lambda f, w: 0.0,
            NetworkPath("y", "w"),
        ),
        (lambda f: in_plate(f, dist.Gamma(2, 1)), lambda f, w: 0.0, NetworkPath("y")),
        (lambda f: 2 * plain(f), lambda f, w: 0.0, NetworkPath("y")),
        (plain, lambda f, w: w[0, 0], NetworkPath("y")),
        (plain, lambda f, w: numpyro.sample("b", dist.Normal(w[0, 0])), NetworkPath("y")),
        (plain, lambda f, w: -0.1 * f.num_features, None),
        (lambda f: in_plate(f, dist.Normal(0, 1 + f.sizes)), lambda f, w: 0.0, None),
    ],
)
def test_weights_are_integrated_out_only_where_that_is_valid(weights, offset, expected):
    def model():
        prior = bd.BDFP(1.0, 1.0, np.arange(NUM_TIMES), NUM_NODES, capacity=CAPACITY)
        features = prior.unpack(numpyro.sample("features", prior))
        w = weights(features)
        numpyro.sample("y", bd.SigmoidNetwork(features, w, offset(features, w)), obs=network(False))

    model = BoundModel(model, (), {})
    assert find_route(model, "features", model.outline(numpyro.infer.init_to_uniform)[0]).fast_path == expected


@pytest.mark.slow
def test_empty_slots_move_when_the_weights_prior_reads_them():
    def model():
        prior = bd.BDFP(0.05, 0.01, np.arange(NUM_TIMES), NUM_NODES, capacity=32)
        features = prior.unpack(numpyro.sample("features", prior))
        with features.plate():
            weights = numpyro.sample("w", dist.Normal(0, numpyro.sample("scale", dist.HalfNormal(2))))
        numpyro.sample("y", bd.SigmoidNetwork(features, weights), obs=network(False))

    mcmc = MCMC(bd.GibbsNUTS(model), num_warmup=20, num_samples=50, progress_bar=False)
    mcmc.run(jax.random.key(0))
    assert np.mean(np.diff(mcmc.get_samples()["scale"], axis=0) != 0) > 0.9


def test_a_very_wide_prior_leaves_the_weights_finite():
    half = np.arange(60) < 30
    features = bd.Features.from_spans([0] * 3, [10] * 3, [half, ~half, half | True], 10)
    likelihood = bd.SigmoidNetwork(features, np.zeros((3, 3)))
    y = likelihood.sample(jax.random.key(0))
    draw = jax.jit(lambda key: network_scores.begin_sweep(key, likelihood, y, features, (0.0, 1e3))[1])
    assert all(np.isfinite(draw(key)).all() for key in jax.random.split(jax.random.key(1), 10))
