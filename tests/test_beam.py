"""The infinite HMM baseline, against importance sampling from the Chinese restaurant franchise."""

from collections import Counter

import arviz as az
import numpy as np
import pytest
from scipy.special import gammaln

from benchmarks import beam

Y = np.array([[0.0], [3.0], [np.nan], [4.0]])


def franchise_path(rng):
    alpha, gamma, customers, tables, path = *rng.exponential(size=2), {}, [], []
    for _ in Y:
        own = customers.setdefault(path[-1] if path else "start", [])
        if rng.random() * (alpha + len(own)) < alpha:
            is_new = rng.random() * (gamma + len(tables)) < gamma
            tables.append(len(set(tables)) if is_new else tables[rng.integers(len(tables))])
            own.append(tables[-1])
        else:
            own.append(own[rng.integers(len(own))])
        path.append(own[-1])
    return tuple(path)


def log_evidence(family, values):
    count, total = len(values), values.sum()
    if family is beam.Poisson:
        return gammaln(1 + total) - (1 + total) * np.log(1 + count)
    rate = 1 + (values @ values - total**2 / (1 + count)) / 2
    return gammaln(1 + count / 2) - (1 + count / 2) * np.log(rate) - np.log(1 + count) / 2


def summaries(path):
    return [len(set(path)), path[0] == path[1], path[1] == path[3], path[1] == path[2]]


def z_scores(family):
    rng, seen = np.random.default_rng(0), ~np.isnan(Y[:, 0])
    paths = Counter(franchise_path(rng) for _ in range(60_000))
    weights = [
        count * np.exp(sum(log_evidence(family, Y[seen & np.equal(path, state), 0]) for state in set(path)))
        for path, count in paths.items()
    ]
    expected = np.average([summaries(path) for path in paths], 0, weights)
    state, drawn = beam.State(np.zeros(len(Y), int), np.full(2, 0.5), 1.0, 1.0), []
    for _ in range(8000):
        state = beam.sweep(rng, family, Y, state)[0]
        drawn.append(summaries(state.path))
    columns = np.transpose(drawn).astype(float)
    sizes = np.array([az.ess(each[None], method="mean") for each in columns], float)
    return (columns.mean(1) - expected) / (columns.std(1) * np.sqrt(1 / sizes + 1 / 20_000))


@pytest.mark.slow
@pytest.mark.parametrize("family", [beam.Poisson, beam.Gaussian])
def test_the_beam_sampler_has_the_right_posterior(family):
    assert np.abs(z_scores(family)).max() < 4


@pytest.mark.slow
def test_a_beam_that_never_breaks_sticks_far_enough_is_caught(monkeypatch):
    extend = beam._extend
    monkeypatch.setattr(beam, "_extend", lambda rng, state, rows, smallest: extend(rng, state, rows, smallest + 0.3))
    assert np.abs(z_scores(beam.Poisson)).max() > 4
