"""Simulated chains and hidden Markov models, and the real sequences in the folder named by BDFPJAX_DATA."""

import numpy as np
import pandas as pd

from benchmarks import FOLDER

SHAPES = ("basins", "line", "ring", "hub", "sparse")
EMISSIONS = ("gaussian", "correlated", "poisson", "negative_binomial", "categorical", "multinomial", "bernoulli")


def simulate(rng, weights, num_steps):
    """A path of the reversible chain with these edge weights, from equilibrium."""
    bounds = np.cumsum(weights / weights.sum(1, keepdims=True), 1)[:, :-1]
    path = np.empty(num_steps, int)
    state = rng.choice(len(weights), p=weights.sum(1) / weights.sum())
    for step, uniform in enumerate(rng.random(num_steps)):
        path[step] = state = bounds[state].searchsorted(uniform)
    return path


def slowest_timescale(weights):
    root = np.sqrt(weights.sum(1))
    return -1 / np.log(np.sort(np.abs(np.linalg.eigvalsh(weights / np.outer(root, root))))[-2])


def metastable(rng, shape, size):
    """Edge weights with a few slow barriers."""
    index, weights = np.arange(size), rng.lognormal(0, 0.7, (size, size))
    basin, apart = index * 3 // size, np.abs(index[:, None] - index)
    same = basin[:, None] == basin
    strength = {
        "basins": same + 0.05 * (apart == 1),
        "line": (apart <= 1) * np.where(same, 1, 0.05),
        "ring": ((apart <= 1) | (apart == size - 1)) * np.where(same, 1, 0.03),
        "hub": same + 0.02 * (np.minimum.outer(index, index) == 0),
        "sparse": (apart <= 1) * same
        + (rng.random((size, size)) < 0.3) * np.where(same, 1, 0.003)
        + 0.003 * (apart == 1),
    }[shape]
    weights = np.triu(weights * strength)
    return weights + weights.T


def planted_hmm(seed, emission, num_states, num_steps=10_000):
    """Observations of separated states with stays of about 20 steps, the arguments to fit them, and the path."""
    rng = np.random.default_rng(seed)
    weights = np.triu(rng.gamma(1, 1, (num_states, num_states)), 1)
    weights += weights.T
    path = simulate(rng, weights + np.diag(weights.sum(1) * rng.uniform(10, 30, num_states)), num_steps)
    level, options = rng.permutation(num_states), {"emission": emission}
    rates = 2 * 4.0 ** np.stack([level % 3, level // 3 % 2, level // 6 + level % 2], 1)
    favoured = np.where(np.arange(2 * num_states) // 2 == level[:, None], 0.45, 0.1 / (2 * num_states - 2))
    if emission == "gaussian":
        y = 40 + 0.01 * (level[path] + rng.uniform(0.1, 0.25, num_states)[path] * rng.normal(size=num_steps))
    elif emission == "correlated":
        mixing = 0.25 * rng.normal(size=(num_states, 3, 3))
        y = np.log(rates)[path] + np.einsum("tij,tj->ti", mixing[path], rng.normal(size=(num_steps, 3)))
        options = {"emission": "gaussian"}
    elif emission == "poisson":
        options["size_factors"] = rng.uniform(0.7, 1.5, num_steps)
        y = rng.poisson(rates[path] * options["size_factors"][:, None])
    elif emission == "negative_binomial":
        y = rng.poisson(rates[path] * rng.gamma(8, 1 / 8, (num_steps, 3)))
    elif emission == "categorical":
        y = rng.multinomial(1, favoured[path]).argmax(1)
    elif emission == "multinomial":
        y = rng.multinomial(5, favoured[path])
    else:
        y = rng.random((num_steps, 8)) < np.where(np.tile((level[:, None] >> np.arange(4)) & 1, 2), 0.9, 0.1)[path]
    return y, options, path


def hp35(column):
    return pd.read_csv(FOLDER / "hp35_states/states.csv.gz")[column].to_numpy()


def _chipseq_chr21():
    table = pd.read_csv(FOLDER / "chipseq_chr21/counts.csv.gz").query("region == 1")
    return table[["H3K4me3", "H3K36me3", "H3K9me3"]].to_numpy(), "poisson"


REAL = {
    "ion_channel": lambda: (pd.read_csv(FOLDER / "ion_channel/current.csv").current.to_numpy(), "gaussian"),
    "rnase_h_force": lambda: (pd.read_csv(FOLDER / "rnase_h_force/force.csv").force_pN.to_numpy(), "gaussian"),
    "chipseq_chr21": _chipseq_chr21,
}


def split(y):
    """The first 80% to train on, and the rest to score."""
    return np.split(y, [int(0.8 * len(y))])
