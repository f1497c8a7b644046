"""The linear-Gaussian likelihood against dense multivariate normals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bdfpjax as bd
from bdfpjax.features.gaussian_scores import begin_sweep, redraw_loadings
from bdfpjax.numerics.draws import to_normal
from tests.geweke import replicate_all

RNG = np.random.default_rng(0)
SHAPE = (5, 4, 2)
FEATURES = bd.Features.from_spans([0, 0, 2, 1, 4, 1], [5, 0, 4, 3, 5, 3], RNG.random((6, 4)) < 0.6, 5)
Y = np.where(RNG.random(SHAPE) < 0.25, np.nan, RNG.normal(size=SHAPE))
Y[:, 1, 0] = np.nan
CASES = {
    "plain": {"noise_scale": 0.7},
    "per variable": {
        "noise_scale": np.array([0.3, 1.2]),
        "loading_scale": np.array([2.0, 0.5]),
        "mean": np.array([1.0, -1]),
    },
    "levels": {"noise_scale": RNG.uniform(0.3, 1, (4, 2)), "level_scale": np.array([0.8, 3.0])},
    "per entry": {"noise_scale": RNG.uniform(0.3, 1, SHAPE), "level_scale": 0.6, "mean": RNG.normal(size=SHAPE)},
}
each_case = pytest.mark.parametrize("options", CASES.values(), ids=CASES)


def dense(noise_scale, loading_scale=1.0, mean=0.0, level_scale=0.0):
    """The mean, and the covariances of the signal and of the noise, over all entries."""
    allocation = np.asarray(FEATURES.allocation(), float).reshape(20, -1)
    same_object = np.kron(np.ones((5, 5)), np.eye(4))
    signal = np.kron(allocation @ allocation.T, np.diag(np.broadcast_to(loading_scale, 2) ** 2))
    signal += np.kron(same_object, np.diag(np.broadcast_to(level_scale, 2) ** 2))
    return (np.broadcast_to(mean, SHAPE).ravel(), signal, np.diag(np.broadcast_to(noise_scale, SHAPE).ravel() ** 2))


def dense_log_prob(options):
    (mean, signal, noise), seen = dense(**options), ~np.isnan(Y.ravel())
    return stats.multivariate_normal(mean[seen], (signal + noise)[np.ix_(seen, seen)]).logpdf(Y.ravel()[seen])


@each_case
def test_log_prob_and_its_gradient(options):
    def log_prob(options):
        return bd.LinearGaussian(FEATURES, **options).log_prob(Y)

    value, gradient = jax.jit(jax.value_and_grad(log_prob))(options)
    assert value == pytest.approx(dense_log_prob(options), rel=1e-5)
    for name in options:
        above, below = (dense_log_prob(options | {name: options[name] + step}) for step in (1e-5, -1e-5))
        assert gradient[name].sum() == pytest.approx((above - below) / 2e-5, rel=1e-3, abs=1e-3)


def assert_moments(draws, mean, covariance):
    draws, variance = np.asarray(draws).reshape(len(draws), -1), np.diag(covariance) + 1e-8
    assert np.abs((draws.mean(0) - mean) / np.sqrt(variance / len(draws))).max() < 4.5
    error = np.sqrt((np.outer(variance, variance) + covariance**2) / len(draws))
    assert np.abs((np.cov(draws.T) - covariance) / error).max() < 5


def test_prior_and_posterior_draws():
    likelihood = bd.LinearGaussian(FEATURES, **CASES["per entry"])
    (mean, signal, noise), seen = dense(**CASES["per entry"]), ~np.isnan(Y.ravel())
    assert_moments(likelihood.sample(jax.random.key(0), (8000,)), mean, signal + noise)
    gain = signal[:, seen] @ np.linalg.inv((signal + noise)[np.ix_(seen, seen)])
    keys = jax.random.split(jax.random.key(1), 8000)
    _, panels = jax.jit(jax.vmap(lambda key: likelihood.sample_posterior(key, Y)))(keys)
    assert_moments(panels, mean + gain @ (Y.ravel() - mean)[seen], signal - gain @ signal[seen])


def check_some_loadings_given_the_others():
    likelihood, loadings = bd.LinearGaussian(FEATURES, 0.7, 2.0), jnp.sin(jnp.arange(12.0)).reshape(6, 2)
    chosen, keys = np.array([True, False, True, False, False, True]), jax.random.split(jax.random.key(0), 8000)
    drawn = np.asarray(replicate_all(lambda key: redraw_loadings(key, likelihood, Y, loadings, chosen), keys))
    assert (drawn[:, ~chosen] == np.asarray(loadings)[~chosen]).all()
    for variable, y in enumerate(Y.reshape(20, 2).T):
        design = np.asarray(FEATURES.allocation(), float).reshape(20, -1)[~np.isnan(y)] / 0.7
        target = y[~np.isnan(y)] / 0.7 - design[:, ~chosen] @ np.asarray(loadings)[~chosen, variable]
        covariance = np.linalg.inv(design[:, chosen].T @ design[:, chosen] + np.eye(3) / 4)
        assert_moments(drawn[:, chosen, variable], covariance @ design[:, chosen].T @ target, covariance)


def test_some_loadings_given_the_others():
    check_some_loadings_given_the_others()


def test_loadings_drawn_too_widely_are_caught(monkeypatch):
    monkeypatch.setattr("bdfpjax.features.gaussian_scores.to_normal", lambda uniforms: 1.1 * to_normal(uniforms))
    with pytest.raises(AssertionError):
        check_some_loadings_given_the_others()


def test_nothing_observed_has_probability_one():
    log_prob = jax.jit(bd.LinearGaussian(FEATURES, 0.5, level_scale=1.0).log_prob)
    assert log_prob(np.full(SHAPE, np.nan)) == pytest.approx(0, abs=1e-5)


def test_float32_holds_up_under_large_levels():
    panel = bd.planted_panel(0)
    features = bd.Features.from_spans(
        panel.alive.argmax(1), panel.alive.argmax(1) + panel.alive.sum(1), panel.members, 24
    )
    y = panel.y + 100 * np.random.default_rng(0).normal(size=(200, 4))

    def log_prob():
        return float(jax.jit(bd.LinearGaussian(features, 0.5, level_scale=100.0).log_prob)(y))

    with jax.enable_x64():
        exact = log_prob()
    assert log_prob() == pytest.approx(exact, abs=0.05)


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match="mean has shape"):
        bd.LinearGaussian(FEATURES, jnp.ones(2), mean=jnp.ones(3))
    with pytest.raises(ValueError, match=r"y\[time, object, variable\]"):
        bd.LinearGaussian(FEATURES, 1.0).log_prob(Y[..., 0])


@pytest.mark.parametrize("noise_scale", [0.5, 1e-3])
def test_float32_scores_for_moves_match_the_marginal_likelihood(noise_scale):
    """Split a member off a feature and shorten it. With little noise, that is 30 nats out of 1e8."""
    panel = bd.planted_panel(0, (24, 500, 4), num_features=1, noise_scale=noise_scale)
    start, stop = panel.alive.argmax(), panel.alive.argmax() + panel.alive.sum()
    lone = np.arange(500) == panel.members.argmax()
    rest = panel.members[0] & ~lone
    whole = bd.Features.from_spans([start, 0], [stop, 0], [panel.members[0], lone], 24)
    split = bd.Features.from_spans([start, start], [stop, stop], [rest, lone], 24)
    shortened = bd.Features.from_spans([start, start + 1], [stop, stop], [rest, lone], 24)

    def likelihood(features):
        return bd.LinearGaussian(features, noise_scale, level_scale=noise_scale)

    @jax.jit
    def evidence(rows):
        scores, memory = begin_sweep(jax.random.key(0), likelihood(whole), panel.y, whole, jnp.zeros((2, 4)))
        return scores.focus(memory, whole, jnp.arange(2)).log_evidence(rows)

    with jax.enable_x64():
        exact = [float(jax.jit(likelihood(rows).log_prob)(panel.y)) for rows in (whole, split, shortened)]
    for rows, expected in zip((split, shortened), exact[1:], strict=True):
        assert evidence(rows) - evidence(whole) == pytest.approx(expected - exact[0], abs=0.03, rel=1e-4)


@pytest.mark.parametrize("shape", [(23, 30, 2), (40, 600, 10)], ids=["whole", "in blocks"])
def test_the_running_residual_follows_changes_to_the_features(shape):
    rng, y = np.random.default_rng(0), bd.planted_panel(0, shape).y
    features = bd.Features.from_spans([0, 5, 0], [shape[0], 7, 0], rng.random((3, shape[1])) < 0.3, shape[0])
    likelihood = bd.LinearGaussian(features, 0.5, level_scale=1.0)
    scores, memory = begin_sweep(jax.random.key(0), likelihood, y, features, jnp.zeros((3, shape[2])))

    @jax.jit
    def settle(memory, features, slots, rows):
        return scores.focus(memory, features, slots).settle(rows, jnp.full((2, shape[2]), 0.3))

    for _ in range(20):
        slots, (start, stop) = rng.permutation(4)[:2], np.sort(rng.integers(0, shape[0] + 1, (2, 2)), 0)
        rows = bd.Features.from_spans(start, stop * (slots < 3), rng.random((2, shape[1])) < 0.3, shape[0])
        memory, features = settle(memory, features, slots, rows), features.put(slots, rows)
    residual = np.nan_to_num(y - features.combine(memory.loadings)).swapaxes(1, 2)
    kept = memory.running_residual.at(jnp.arange(shape[0] + 1), scores.noise.running_weight)
    np.testing.assert_allclose(kept[1:], np.cumsum(scores.noise.weigh(residual), 0), atol=2e-3)
    assert (memory.running_residual.by_block is None) == (shape[1] < 100)


def test_the_distribution_is_a_pytree():
    likelihood = bd.LinearGaussian(FEATURES, **CASES["levels"])
    assert jax.jit(lambda own: own.log_prob(Y))(likelihood) == pytest.approx(dense_log_prob(CASES["levels"]), rel=1e-5)
