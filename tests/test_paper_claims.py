"""The paper's claims, for the priors and for both continuous-time constructions.

Every statistic here is a count of features of some kind. Those are Poisson, which gives exact errors.
"""

import itertools
from functools import cache

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import beta

import bdfpjax as bd

ALPHA, RATE, NUM_OBJECTS, TIMES = 1.3, 0.8, 3, np.array([0.0, 0.4, 1.7, 2.0])
NUM_DRAWS, SIGNIFICANCE = 6000, 1e-4
SOURCES = ["prior", "jump process", "beta process"]


def tally(members, alive):
    """Counts by [set of members, first time, last time] of the features that have a member and a time."""
    table = np.zeros((2 ** members.shape[1], alive.shape[1], alive.shape[1]), int)
    members, alive = members[members.any(1) & alive.any(1)], alive[members.any(1) & alive.any(1)]
    last = alive.shape[1] - 1 - alive[:, ::-1].argmax(1)
    np.add.at(table, (members @ 2 ** np.arange(members.shape[1]), alive.argmax(1), last), 1)
    return table


def from_prior(prior, seed=0):
    features = prior.unpack(prior.sample(jax.random.key(seed), (NUM_DRAWS,)))
    return np.array(list(map(tally, np.asarray(features.members), np.asarray(features.alive))))


def from_paths(simulate, times=TIMES, num_objects=NUM_OBJECTS, **options):
    rng = np.random.default_rng(1)
    paths = [simulate(rng, ALPHA, RATE, num_objects, times[-1], **options) for _ in range(NUM_DRAWS)]
    return np.array([tally(path.members, path.alive(times)) for path in paths])


@cache
def draws(source, times=tuple(TIMES), num_objects=NUM_OBJECTS):
    if source == "prior":
        return from_prior(bd.BDFP(ALPHA, RATE, np.array(times), num_objects, capacity=32), seed=num_objects)
    simulate = bd.simulate_jump_process if source == "jump process" else bd.simulate_beta_process
    return from_paths(simulate, np.array(times), num_objects)


def same_law(first, second):
    """The p-value that two tables of independent Poisson counts have the same means."""
    first, second = first.sum(0).ravel(), second.sum(0).ravel()
    used = first + second > 0
    return stats.chi2.sf(np.sum((first - second)[used] ** 2 / (first + second)[used]), used.sum())


def at_time(tables, index):
    return tables[:, 1:, : index + 1, index:].sum((2, 3))


def assert_ibp(counts):
    """Under IBP(alpha), each set of m members is held by an independent Poisson number of features."""
    sizes = np.array([bin(code).count("1") for code in range(1, 2**NUM_OBJECTS)])
    means = ALPHA * beta(sizes, NUM_OBJECTS - sizes + 1)
    assert stats.chi2.sf(NUM_DRAWS * np.sum((counts.mean(0) - means) ** 2 / means), len(means)) > SIGNIFICANCE
    error = np.sqrt((np.outer(means, means) + np.diag(means**2 + means)) / NUM_DRAWS)
    assert np.abs((np.cov(counts.T) - np.diag(means)) / error).max() < 4.5


@pytest.mark.parametrize("source", SOURCES)
def test_ibp_marginals_at_every_time(source):
    for index in range(len(TIMES)):
        assert_ibp(at_time(draws(source), index))


def test_ibp_prior_is_independent_over_time():
    tables = from_prior(bd.IBP(ALPHA, times=TIMES, num_objects=NUM_OBJECTS, capacity=32))
    assert not np.triu(tables, 1).any()
    for index in range(len(TIMES)):
        assert_ibp(at_time(tables, index))


@pytest.mark.parametrize("source", SOURCES)
def test_reversibility(source):
    backwards = draws(source, tuple(TIMES[-1] - TIMES[::-1]))[:, :, ::-1, ::-1].swapaxes(2, 3)
    half = NUM_DRAWS // 2
    assert same_law(draws(source)[:half], backwards[half:]) > SIGNIFICANCE


@pytest.mark.parametrize("source", SOURCES)
def test_exchangeability(source):
    bits, half = (np.arange(2**NUM_OBJECTS)[:, None] >> np.arange(NUM_OBJECTS)) & 1, NUM_DRAWS // 2
    for order in itertools.permutations(range(NUM_OBJECTS)):
        assert same_law(draws(source)[:half], draws(source)[half:, bits @ 2 ** np.array(order)]) > SIGNIFICANCE


@pytest.mark.parametrize("source", SOURCES)
def test_projectivity(source):
    larger, half = draws(source, num_objects=NUM_OBJECTS + 1), NUM_DRAWS // 2
    without_first = larger[:, 0::2] + larger[:, 1::2]
    assert same_law(without_first[:half, 1:], draws(source)[half:, 1:]) > SIGNIFICANCE


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(SOURCES, 2)))
def test_the_constructions_agree(first, second):
    assert same_law(draws(first), draws(second)) > SIGNIFICANCE


@pytest.mark.parametrize("stationary", [True, False])
def test_bep_prior_matches_the_papers_recipe(stationary):
    times = TIMES + 0.5
    prior = bd.BEP(ALPHA, RATE, times, NUM_OBJECTS, 2.0, capacity=32, stationary=stationary)
    recipe = from_paths(bd.simulate_beta_process, times, truncation=2.0, stationary=stationary)
    assert same_law(from_prior(prior), recipe) > SIGNIFICANCE
    assert same_law(recipe, draws("prior")) < SIGNIFICANCE  # so the comparison can tell laws apart


@pytest.mark.parametrize("stationary", [True, False])
def test_proposition_5(stationary):
    """K alpha / R features are alive at any time; in the paper's form, only once the start is forgotten."""
    rng, times, truncation = np.random.default_rng(2), np.array([0.0, 1.0, 15.0]), 4.0
    paths = [bd.simulate_beta_process(rng, ALPHA, RATE, 2, 15.0, truncation, stationary) for _ in range(2000)]
    expected = truncation * ALPHA / RATE * (1 if stationary else -np.expm1(-RATE / ALPHA * times))
    mean = np.mean([path.alive(times).sum(0) for path in paths], axis=0)
    assert (np.abs(mean - expected) <= 4 * np.sqrt(expected / len(paths))).all()


def test_bep_tends_to_bdfp():
    with jax.enable_x64():
        exact = bd.BDFP(ALPHA, RATE, TIMES, NUM_OBJECTS)
        values = exact.sample(jax.random.key(0), (50,))
        gaps = [
            float(
                abs(bd.BEP(ALPHA, RATE, TIMES, NUM_OBJECTS, truncation).log_prob(values) - exact.log_prob(values)).max()
            )
            for truncation in (1e2, 1e4, 1e6)
        ]
    np.testing.assert_allclose(np.array(gaps[1:]) / gaps[:-1], 1e-2, rtol=0.05)
    assert same_law(from_paths(bd.simulate_beta_process, truncation=300.0), draws("jump process")) > SIGNIFICANCE


def test_beta_process_weights_and_lifetimes():
    path = bd.simulate_beta_process(0, ALPHA, RATE, 40, 1500.0)
    assert stats.kstest(path.lifetimes[path.births > 0], stats.expon(scale=ALPHA / RATE).cdf).pvalue > SIGNIFICANCE
    # Given m members, a weight is Beta(m, N - m + 1).
    sizes = path.members.sum(1)
    assert stats.kstest(stats.beta.cdf(path.weights, sizes, 40 - sizes + 1), "uniform").pvalue > SIGNIFICANCE


def test_path_density_by_hand():
    """Twins alive at the start, one of which dies at time 1, and a birth at time 1.5."""
    members = np.array([[1, 0], [1, 0], [1, 1]], bool)
    path = bd.FeaturePath(2.0, np.array([-np.inf, -np.inf, 1.5]), np.array([1.0, np.inf, np.inf]), members)
    death_rate, births = RATE / ALPHA, RATE * 1.5
    start = stats.poisson.pmf(2, ALPHA / 2) * stats.poisson.pmf(0, ALPHA / 2) ** 2
    waiting = np.exp(-(births + 2 * death_rate) * 1.5 - (births + death_rate) * 0.5)
    expected = start * (2 * death_rate) * (RATE / 2) * waiting
    assert bd.jump_process_log_density(path, ALPHA, RATE) == pytest.approx(np.log(expected))


def test_path_density_is_reversible_and_reweights_the_simulator():
    rng = np.random.default_rng(3)
    paths = [bd.simulate_jump_process(rng, ALPHA, RATE, 2, 2.0) for _ in range(4000)]
    own = np.array([bd.jump_process_log_density(path, ALPHA, RATE) for path in paths])
    mirrored = [path._replace(births=2 - path.deaths, deaths=2 - path.births) for path in paths[:200]]
    np.testing.assert_allclose([bd.jump_process_log_density(path, ALPHA, RATE) for path in mirrored], own[:200])
    weights = np.exp([bd.jump_process_log_density(path, 1.0, 0.7) for path in paths] - own)
    alive = np.array([path.alive([1.0]).sum() for path in paths])
    for values, expected in [(weights, 1.0), (weights * alive, 1.0 * 1.5)]:
        assert abs(values.mean() - expected) < 4 * stats.sem(values)
