"""The Markov priors and likelihoods again, in plain NumPy and from their definitions."""

import itertools

import numpy as np
from scipy.special import logsumexp, softmax


def _log_gamma(rng, shape):
    return np.log(rng.gamma(shape + 1)) - rng.exponential(size=np.shape(shape)) / np.maximum(shape, 1e-200)


def draw_chains(rng, prior, alpha0, alpha, size, stickiness=0.0):
    """Each draw's first-state law and transition matrix. `alpha0` and `alpha` have one entry for each draw."""
    logs = _log_gamma(rng, np.repeat(alpha0[:, None] / size, size, 1))
    weights, shares = np.exp(logs) / alpha0[:, None], softmax(logs, 1)
    rows, columns = (np.ones_like(shares), shares) if prior == "hdp" else (weights, weights)
    logs = _log_gamma(rng, rows[..., None] * (alpha[:, None, None] * columns[:, None] + stickiness * np.eye(size)))
    return shares, softmax(np.triu(logs) + np.triu(logs, 1).mT if prior == "shgp" else logs, 2)


def forward(initial, matrices, likelihoods):
    """Each draw's likelihood of one sequence, from `likelihoods[draw, step, state]`."""
    joint = initial * likelihoods[:, 0]
    for step in range(1, likelihoods.shape[1]):
        joint = np.einsum("di,dij->dj", joint, matrices) * likelihoods[:, step]
    return joint.sum(1)


def enumerate_paths(log_initial, log_matrix, table, starts):
    """Every path, its posterior probability, and the log likelihood."""
    paths = np.array(list(itertools.product(range(len(log_initial)), repeat=len(table))))
    steps = np.where(starts, np.asarray(log_initial)[paths], np.asarray(log_matrix)[np.roll(paths, 1, 1), paths])
    joint = (steps + np.asarray(table)[np.arange(len(table)), paths]).sum(1, dtype=float)
    return paths, softmax(joint), logsumexp(joint)
