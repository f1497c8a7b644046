"""The hidden Markov likelihood, its gradient and its paths, against enumeration and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import distributions as dist
from scipy import stats

import bdfpjax as bd
from bdfpjax.markov import messages, paths
from bdfpjax.numerics.keys import fast_key
from tests.geweke import replicate_all
from tests.markov_oracle import enumerate_paths

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
PRIOR = bd.SHGP(30.0, 30.0, 3)
WEIGHTS = np.random.default_rng(1).normal(0, 0.7, 9).astype("f4")
STARTS = np.isin(np.arange(7), [0, 5, 6])


def problem(name):
    rng = np.random.default_rng(0)
    matrix, initial, table = rng.dirichlet(np.ones(3), 3), rng.dirichlet(np.ones(3)), rng.normal(size=(7, 3))
    if name == "unreachable":  # a one-way ring from state 0, whose second step fits only state 2
        matrix, initial, table[1] = (np.eye(3) + np.roll(np.eye(3), 1, 1)) / 2, np.eye(3)[0], [-900, -901, 0]
    with np.errstate(divide="ignore"):
        log_matrix = np.log(matrix)
        if name == "rare":  # a transition far below float32's range, which the data insist on
            log_matrix[:, 2], table[3] = -150, [-151, -152, 0]
        return messages.LogLaw(jnp.asarray(log_matrix), jnp.log(initial)), jnp.asarray(table)


PROBLEMS = ["plain", "unreachable", "rare"]
value_and_slopes = jax.jit(jax.value_and_grad(messages.log_likelihood, (0, 1)))


@pytest.mark.parametrize("name", PROBLEMS)
def test_likelihood_gradient_and_best_path(name, algorithms):
    law, table = problem(name)
    every, chances, expected = enumerate_paths(law.initial, law.matrix, table, STARTS)
    value, (by_law, by_table) = value_and_slopes(law, table, STARTS)
    visits = np.eye(3)[every]
    pairs = np.einsum("p,pti,ptj,t->ij", chances, np.roll(visits, 1, 1), visits, ~STARTS)
    np.testing.assert_allclose(value, expected, rtol=1e-6)
    np.testing.assert_allclose(by_table, np.tensordot(chances, visits, 1), atol=1e-4)
    np.testing.assert_allclose(by_law.matrix, pairs, atol=2e-4)
    np.testing.assert_allclose(by_law.initial, np.tensordot(chances, visits, 1)[STARTS].sum(0), atol=2e-4)
    np.testing.assert_array_equal(jax.jit(messages.viterbi)(law, table, STARTS), every[chances.argmax()])


@jax.jit
def whole_draws(law, table):
    keys = jax.random.split(fast_key(KEY), 20_000)
    return replicate_all(lambda key: paths.draw_path(key, law, lambda rows: rows, table.T, STARTS)[0], keys)


@jax.jit
def block_draws(law, table, first):
    def run(key, path):
        def update(step, path):
            return paths.update_path(jax.random.fold_in(key, step), law, lambda rows: rows, table.T, STARTS, path)[0]

        return jax.lax.fori_loop(0, 4, update, path)

    return replicate_all(lambda pair: run(*pair), (jax.random.split(fast_key(KEY), len(first)), first))


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("in_blocks", [False, True])
def test_path_draws(name, in_blocks, algorithms):
    law, table = problem(name)
    every, chances, _ = enumerate_paths(law.initial, law.matrix, table, STARTS)
    first = every[np.random.default_rng(1).choice(len(every), 20_000, p=chances)].astype("i4")
    drawn = np.asarray(block_draws(law, table, first) if in_blocks else whole_draws(law, table))
    counts, expected = np.bincount(drawn @ 3 ** np.arange(6, -1, -1), minlength=len(every)), len(drawn) * chances
    common = expected > 5
    assert counts[chances == 0].sum() == 0 and (drawn != first).any(1).mean() > 0.5
    # Rare paths are pooled with the likeliest.
    pooled = np.where(common, np.arange(len(every)), chances.argmax())
    assert (
        stats.chisquare(*(np.bincount(pooled, each, len(every))[common] for each in (counts, expected))).pvalue > 1e-4
    )


def _multinomial(y, p):
    known = ~np.isnan(y)
    return stats.multinomial.logpmf(y[known], y[known].sum(), p[known] / p[known].sum()) if known.any() else 0


def _correlated(y, mean, scale, covariance):
    known = ~np.isnan(y)
    return stats.multivariate_normal.logpdf(y[known], mean[known], covariance[known][:, known]) if known.any() else 0


SIZES = np.array([0.5, 1.0, 2.0])
FAMILIES = {
    "gaussian": (bd.GaussianEmissions(3, 3), SIZES, lambda y, mean, scale: stats.norm.logpdf(y, mean + SIZES, scale)),
    "correlated": (bd.CorrelatedGaussianEmissions(3, 3, concentration=3), None, _correlated),
    "poisson": (bd.PoissonEmissions(3, 3), SIZES, lambda y, rate: stats.poisson.logpmf(y, rate * SIZES)),
    "negative_binomial": (
        bd.NegativeBinomialEmissions(3, 3),
        SIZES,
        lambda y, rate, dispersion: stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * rate * SIZES)),
    ),
    "categorical": (
        bd.CategoricalEmissions(3, 4, 3),
        None,
        lambda y, probability: np.log((probability * (y[:, None] == range(4))).sum(1) + 0 * y),
    ),
    "bernoulli": (bd.BernoulliEmissions(3, 3), None, lambda y, probability: stats.bernoulli.logpmf(y, probability)),
    "multinomial": (bd.MultinomialEmissions(3, 3), 6, lambda y, probability: _multinomial(y, probability)),
}


def with_gaps(y):
    """A missing cell and a missing step."""
    y = np.array(y, float)
    y[1, 0] = y[3] = np.nan
    return y


def assert_matches(hmm, y, log_density):
    table = [[np.nansum(log_density(step, state)) for state in range(3)] for step in y]
    every, chances, expected = enumerate_paths(*hmm.transitions.log_law[::-1], table, STARTS)
    np.testing.assert_allclose(hmm.log_prob(y), expected, rtol=2e-5)
    return np.tensordot(chances, np.eye(3)[every], 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_built_in_emissions(name):
    family, covariate, log_density = FAMILIES[name]
    packed = np.random.default_rng(0).normal(0, 0.7, family.event_shape)
    emissions = family.unpack(packed) if covariate is None else family.unpack(packed, covariate)
    hmm, named = bd.HiddenMarkov(PRIOR.unpack(WEIGHTS), emissions, [5, 1, 1]), emissions.parameters
    y = with_gaps(np.random.default_rng(0).integers(0, 2 if name == "bernoulli" else 4, (7, 3)))
    assert_matches(
        hmm, y, lambda step, state: log_density(step, **{k: np.array(v[state], float) for k, v in named.items()})
    )
    assert abs(hmm.log_prob(np.full_like(y, np.nan))) < 1e-5
    assert not np.isfinite(hmm.log_prob(np.where(np.isnan(y), np.inf if "mean" in named else -1, y)))


def test_a_users_distribution_with_smoothing_filtering_and_prediction():
    loc, covariance = RNG.normal(size=(3, 3)), np.eye(3) + 0.5
    y, chain = with_gaps(RNG.normal(size=(7, 3))), PRIOR.unpack(WEIGHTS)
    hmm = bd.HiddenMarkov(chain, dist.MultivariateNormal(loc, covariance), [5, 1, 1])
    assert_matches(hmm, y, lambda step, state: _correlated(step, loc[state], None, covariance))

    hmm = bd.HiddenMarkov(chain, dist.StudentT(4, loc).to_event(1), [5, 1, 1])
    posterior = assert_matches(hmm, y, lambda step, state: stats.t.logpdf(step, 4, loc[state]))
    np.testing.assert_allclose(hmm.smooth(y), posterior, atol=1e-5)
    np.testing.assert_allclose(hmm.predict(y), posterior @ loc, atol=1e-5)
    np.testing.assert_allclose(
        hmm.filter(y)[2], hmm.smooth(np.where(np.arange(7)[:, None] > 2, np.nan, y))[2], atol=1e-5
    )


def test_padding_is_never_read_and_sequences_are_independent():
    lengths, family, y = [1, 5, 50], bd.PoissonEmissions(3), RNG.poisson(2, 56).astype(float)

    def likelihood(y, lengths, **layout):
        def log_prob(weights, rates):
            return bd.HiddenMarkov(PRIOR.unpack(weights), family.unpack(rates), lengths, **layout).log_prob(y)

        return jax.flatten_util.ravel_pytree(jax.value_and_grad(log_prob, (0, 1))(WEIGHTS, jnp.arange(3.0)[:, None]))[0]

    joined = likelihood(y, lengths)
    for filler in (np.nan, -1, 1e30):
        padded = np.full((3, 52), filler, float)
        padded[np.arange(52) < np.array(lengths)[:, None]] = y
        np.testing.assert_allclose(likelihood(padded, lengths, padded_to=52), joined, rtol=1e-5)
    alone = [likelihood(np.where(np.repeat(range(3), lengths) == own, y, np.nan), lengths) for own in range(3)]
    np.testing.assert_allclose(sum(alone), joined, atol=1e-3)


@pytest.mark.parametrize("num_steps", [200, pytest.param(2_000_000, marks=pytest.mark.slow)])
def test_float32_keeps_up_with_float64(num_steps, algorithms):
    rng = np.random.default_rng(0)
    packed = np.concatenate([rng.normal(size=(3, 6)), np.full((3, 6), np.log(0.03))], 1).astype("f4")
    y = (packed[np.arange(num_steps) // 20 % 3, :6] + 0.03 * rng.normal(size=(num_steps, 6))).astype("f4")

    def log_prob(weights, packed, y):
        return bd.HiddenMarkov(PRIOR.unpack(weights), bd.GaussianEmissions(3, 6).unpack(packed), len(y)).log_prob(y)

    single, slopes = jax.value_and_grad(log_prob, (0, 1))(WEIGHTS, packed, y)
    with jax.enable_x64():
        double = float(log_prob(*(each.astype(float) for each in (WEIGHTS, packed, y))))
    assert all(np.isfinite(each).all() for each in slopes) and float(single) == pytest.approx(double, rel=1e-6)


def test_observed_chains_and_their_counts():
    chain, path = PRIOR.unpack(WEIGHTS), np.array([0, 0, 2, 1, 2, 1, 1])
    matrix, counts = np.asarray(chain.log_matrix), np.array([[1, 0, 1], [0, 1, 1], [0, 1, 0]])
    expected = (counts * matrix).sum() + chain.log_initial[np.array([0, 1])].sum()
    np.testing.assert_allclose(bd.MarkovChain(chain, [5, 2]).log_prob(path), expected, rtol=1e-6)
    np.testing.assert_allclose(bd.TransitionCounts(chain, first=[1, 1, 0]).log_prob(counts), expected, rtol=1e-6)
    listed = bd.TransitionCounts(chain, pairs=np.nonzero(counts), first=[1, 1, 0])
    np.testing.assert_allclose(listed.log_prob(counts[counts > 0]), expected, rtol=1e-6)
    assert bd.MarkovChain(chain, 7).log_prob(path + 1) == -np.inf


@pytest.mark.parametrize("family", [bd.GaussianEmissions, bd.CorrelatedGaussianEmissions])
def test_a_very_vague_prior_gives_usable_draws(family):
    prior = family(500, 2, concentration=0.01)
    table = jax.jit(lambda key: prior.table(prior.sample(key), prior.prepare(jnp.ones((2, 3)), None)))(KEY)
    assert not np.isnan(table).any()
