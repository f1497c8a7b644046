"""Posterior means on a tiny problem by importance sampling from the continuous-time simulators."""

from functools import cache

import arviz as az
import numpy as np

import bdfpjax as bd

TIMES, NUM_OBJECTS, BIRTH_RATE, TRUNCATION = np.array([0.0, 0.7, 1.0]), 3, 0.6, 2.0
# alpha's prior is uniform on this range.
ALPHA_RANGE = (0.3, 1.5)
WIDTH = 20


@cache
def prior_draws(prior, times=tuple(TIMES), num_draws=40000):
    """`alpha[draw]` and `allocation[draw, time, object, feature]`."""
    rng = np.random.default_rng(0)
    alphas = rng.uniform(*ALPHA_RANGE, num_draws)
    allocations = np.zeros((num_draws, len(times), NUM_OBJECTS, WIDTH), bool)
    for alpha, allocation in zip(alphas, allocations, strict=True):
        if prior == "bdfp":
            path = bd.simulate_jump_process(rng, alpha, BIRTH_RATE, NUM_OBJECTS, max(times))
        else:
            path = bd.simulate_beta_process(rng, alpha, BIRTH_RATE, NUM_OBJECTS, max(times), TRUNCATION)
        drawn = path.allocation(times)
        drawn = drawn[..., drawn.any((0, 1))]
        allocation[..., : drawn.shape[-1]] = drawn
    return alphas, allocations


def gaussian_posterior(allocations, y, noise_scale):
    """Each draw's log likelihood of `y[time, object]` under standard normal loadings, and the signal's moments."""
    design = allocations.reshape(len(allocations), y.size, -1).astype(float)
    signal, seen = design @ design.swapaxes(1, 2), ~np.isnan(y.ravel())
    covariance = signal[:, seen][:, :, seen] + np.multiply.outer(noise_scale**2, np.eye(seen.sum()))
    inverse = np.linalg.inv(covariance)
    solved = inverse @ y.ravel()[seen]
    log_likelihood = -(solved @ y.ravel()[seen] + np.linalg.slogdet(covariance)[1]) / 2
    cross = signal[:, :, seen]
    variance = np.einsum("sii->si", signal) - ((cross @ inverse) * cross).sum(2)
    return log_likelihood, np.einsum("sij,sj->si", cross, solved), variance


def weighted_mean(log_weights, values):
    """A self-normalised estimate and its standard error, for each column."""
    weights = np.exp(log_weights - log_weights.max())
    weights, values = weights / weights.sum(), values.reshape(len(values), -1).astype(float)
    assert 1 / np.sum(weights**2) > 500, "too few effective draws to serve as a reference"
    mean = weights @ values
    return mean, np.sqrt(weights**2 @ (values - mean) ** 2)


def assert_matches(log_weights, reference, draws):
    """`draws[name][draw, ...]` of one chain agree with the weighted `reference[name]`, within both their errors."""
    for name, values in reference.items():
        mean, error = weighted_mean(log_weights, values)
        own = np.asarray(draws[name], float).reshape(len(draws[name]), -1)
        error = np.hypot(error, [np.ravel(az.mcse(column[None]))[0] for column in own.T])
        assert (error < 0.1 * own.std(0)).all(), f"{name}: too noisy to show anything"
        assert np.abs((own.mean(0) - mean) / error).max() < 4, (name, own.mean(0), mean, error)
