"""Joint-distribution tests of the Gibbs updates for levels, noise and trends, against priors written out densely."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from bdfpjax.features import baselines, factors, trends
from bdfpjax.numerics.draws import gamma
from bdfpjax.numerics.drift import MAX_CORRELATION
from tests.geweke import Z_LIMIT, z_scores

GAPS = np.array([0.3, 2.0, 1.0])
SHAPE = (4, 2, 3)
WEIGHT = np.random.default_rng(0).choice([0.0, 100.0, 400.0], SHAPE)


def draw_factors(key, rank, gaps, num_rows, num_columns):
    keys = jax.random.split(key, 6)
    log_timescale = factors.LOG_TIMESCALE_MEAN + factors.LOG_TIMESCALE_SD * jax.random.normal(keys[0], (rank,))
    times, index = np.append(0, np.cumsum(gaps)), np.arange(len(gaps) + 1)
    covariance = jnp.exp(-abs(times[:, None] - times) / jnp.exp(log_timescale)[:, None, None])
    covariance *= MAX_CORRELATION ** abs(index[:, None] - index)
    profiles = jnp.linalg.cholesky(covariance) @ jax.random.normal(keys[1], (rank, len(times), num_rows))
    by_factor = factors.FACTOR_SQUARES / jax.random.chisquare(keys[2], factors.FACTOR_DEGREES, (rank,))
    by_column = factors.SPREAD_DEGREES / jax.random.chisquare(keys[3], factors.SPREAD_DEGREES, (num_columns,))
    scores = jnp.sqrt(jnp.outer(by_factor, by_column)) * jax.random.normal(keys[4], (rank, num_columns))
    by_row = factors.SPREAD_DEGREES / jax.random.chisquare(keys[5], factors.SPREAD_DEGREES, (num_rows,))
    return factors.Factors(profiles * jnp.sqrt(by_row), scores, by_factor, by_row, by_column, log_timescale)


def noisy(key, mean, weight=WEIGHT):
    return jnp.where(weight > 0, mean + jax.random.normal(key, SHAPE) / jnp.sqrt(weight), 0)


def log_sizes(tree):
    """Logs tame the priors' heavy tails."""
    return {jax.tree_util.keystr(path): jnp.log(abs(leaf)).mean() for path, leaf in jax.tree.leaves_with_path(tree)}


def worst_z(draw, step, statistics):
    scores, _ = z_scores(draw, step, statistics, num_replicates=4000, num_steps=10)
    return np.abs(list(scores.values())).max()


def trend_z(own=False):
    def total(state):
        return state.shared.term() + state.drift.term().swapaxes(1, 2)

    def draw(key):
        keys = jax.random.split(key, 3)
        state = trends.Trends(draw_factors(keys[0], 3, GAPS, 2, 3), draw_factors(keys[1], 2, GAPS, 3, 2))
        return state, noisy(keys[2], total(state))

    def step(key, pair):
        data_key, key = jax.random.split(key)
        y = noisy(data_key, total(pair[0]))
        arguments = key, pair[0], y, WEIGHT, GAPS
        return trends.update_own_trends(*arguments) if own else trends.update_trends(*arguments, 3), y

    def statistics(pair):
        state, y = pair
        own = {"fit": (WEIGHT * (y - total(state)) ** 2).sum(), "timescale": state.shared.log_timescale.sum()}
        return log_sizes(state) | own | {"roughness": jnp.log(abs(jnp.diff(state.shared.profiles, axis=1))).mean()}

    return worst_z(draw, step, statistics)


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
def test_trends(own):
    assert trend_z(own) < Z_LIMIT


@pytest.mark.slow
def test_wrong_random_walks_are_caught(monkeypatch):
    walk = factors.random_walk
    monkeypatch.setattr(factors, "random_walk", lambda u, density, *rest: walk(u, lambda x: density(x) + x, *rest))
    assert trend_z() > Z_LIMIT


def baseline_z(own):
    level_scale = jnp.array([0.03, 0.1])

    def draw(key):
        keys = jax.random.split(key, 6)
        own = draw_factors(keys[0], 1, np.zeros(0), 2, 3)
        intercept = baselines.INTERCEPT_SCALE * jax.random.normal(keys[1], (2,))
        shared = intercept[:, None] + own.term()[0]
        levels = shared + level_scale[:, None] * jax.random.normal(keys[2], (2, 3))
        lowest = (baselines.MIN_LOG_EVENNESS - baselines.LOG_EVENNESS_MEAN) / baselines.LOG_EVENNESS_SD
        log_evenness = baselines.LOG_EVENNESS_MEAN + baselines.LOG_EVENNESS_SD * jax.random.truncated_normal(
            keys[3], lowest, 9
        )
        precision = jax.random.gamma(keys[4], jnp.exp(log_evenness), (3,)) / jnp.exp(log_evenness)
        state = baselines.Baselines(intercept, own, shared, levels, precision, log_evenness)
        return state, noisy(keys[5], levels, WEIGHT * precision)

    def step(key, pair):
        keys, state = jax.random.split(key, 3), pair[0]
        weight = WEIGHT * state.noise_precision
        y = noisy(keys[0], state.levels, weight)
        arguments = keys[1], state, baselines.LevelEvidence.of(y, weight, level_scale)
        state = baselines.update_own_levels(*arguments) if own else baselines.update_levels(*arguments, 1)
        squares = (WEIGHT * (y - state.levels) ** 2).sum((0, 1))
        update_noise = baselines.update_own_noise if own else baselines.update_noise
        return update_noise(keys[2], state, squares, (WEIGHT > 0).sum((0, 1))), y

    def statistics(pair):
        state, y = pair
        own = {"own levels": ((state.levels - state.shared_levels) ** 2).sum(), "evenness": state.log_evenness}
        return log_sizes(state) | own | {"fit": (WEIGHT * state.noise_precision * (y - state.levels) ** 2).sum()}

    return worst_z(draw, step, statistics)


@pytest.mark.parametrize("own", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_levels_and_noise(own):
    assert baseline_z(own) < Z_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("z", "module", "name"),
    [(trend_z, factors, "to_normal"), (trend_z, factors, "gamma"), (baseline_z, baselines, "to_normal")],
)
def test_wrong_draws_for_each_object_are_caught(z, module, name, monkeypatch):
    draw = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: 1.2 * draw(*arguments))
    assert z(own=True) > Z_LIMIT


@pytest.mark.parametrize("shape", [0.4, 1.0, 7.5, 900.0])
def test_gamma_draws(shape):
    drawn = jax.jit(gamma)(jax.random.key(0), jnp.full(20000, shape, float))
    assert stats.kstest(np.asarray(drawn), stats.gamma(shape).cdf).pvalue > 1e-4
