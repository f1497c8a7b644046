"""The priors as NumPyro distributions."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.infer import Predictive
from scipy import stats

import bdfpjax as bd

TIMES = np.array([0.5, 0.9, 2.4])
MAKERS = {
    "bdfp": lambda alpha, **options: bd.BDFP(alpha, 0.4, TIMES, **options),
    "bep": lambda alpha, **options: bd.BEP(alpha, 0.4, TIMES, truncation=1.5, **options),
    "paper": lambda alpha, **options: bd.BEP(alpha, 0.4, TIMES, truncation=1.5, stationary=False, **options),
    "ibp": lambda alpha, **options: bd.IBP(alpha, times=TIMES, **options),
}
each_prior = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@each_prior
@pytest.mark.filterwarnings("ignore::bdfpjax.CapacityWarning")
def test_log_prob_is_the_law_of_sample(make):
    """Enumerate every value with two slots and two objects."""
    prior = make(0.15, num_objects=2, capacity=2)
    rows = [(0, 0, 0), *((a, b, bits) for a, b in itertools.combinations(range(4), 2) for bits in (1, 2, 3))]
    values = np.array(list(itertools.product(rows, repeat=2)))
    chances = np.exp(np.asarray(prior.log_prob(values), float))
    assert chances.sum() == pytest.approx(stats.poisson.cdf(2, float(prior.expected_num_features)), rel=1e-5)

    # Full draws include those cut short, so compare the others.
    drawn = np.asarray(prior.sample(jax.random.key(0), (20000,)))
    used = (values[:, :, 1] == 0).any(1) & (chances > 0)
    counts = np.array([(drawn == value).all((1, 2)).sum() for value in values[used]])
    expected = len(drawn) * chances[used]
    assert stats.chi2.sf(np.sum((counts - expected) ** 2 / expected), used.sum()) > 1e-4


@each_prior
def test_batches_jit_gradients_and_pickling(make):
    alphas = jnp.array([0.3, 0.8])
    prior = pickle.loads(pickle.dumps(make(alphas, num_objects=30, capacity=40)))
    values = jax.jit(lambda prior, key: prior.sample(key, (3,)))(prior, jax.random.key(0))
    assert prior.batch_shape == (2,) and values.shape == (3, 2, *prior.event_shape)
    assert prior.unpack(values).allocation().shape == (3, 2, 3, 30, 40)

    def alone(alpha, value):
        return make(alpha, num_objects=30, capacity=40).log_prob(value)

    one_by_one, slopes = jax.jit(jax.vmap(jax.value_and_grad(alone)))(alphas, values[0])
    np.testing.assert_allclose(jax.jit(lambda prior: prior.log_prob(values))(prior)[0], one_by_one, rtol=1e-5)
    with jax.enable_x64():
        wide = jax.jit(jax.vmap(alone))
        difference = wide(np.float64(alphas) + 1e-6, values[0]) - wide(np.float64(alphas) - 1e-6, values[0])
    np.testing.assert_allclose(slopes, np.asarray(difference) / 2e-6, rtol=1e-3)


def test_predictive_with_plates_and_slot_sites():
    def model():
        with numpyro.plate("group", 2):
            numpyro.sample("grouped", bd.IBP(1.0, num_objects=4))
        prior = bd.BDFP(numpyro.sample("alpha", dist.Gamma(20, 10)), 0.5, TIMES, 5)
        features = prior.unpack(numpyro.sample("features", prior))
        with features.plate():
            effect = numpyro.sample("effect", dist.Exponential(1))
        numpyro.sample("y", dist.Poisson(0.1 + features.allocation() @ effect))

    draws = Predictive(model, num_samples=1500)(jax.random.key(0))
    assert draws["grouped"].shape[:2] == (1500, 2) and draws["y"].shape == (1500, 3, 5)
    means = np.mean(draws["y"], (1, 2))
    assert abs(means.mean() - 2.1) < 4 * stats.sem(means)


def test_extreme_weights_score_their_own_draws():
    prior = bd.BEP(2.0, 0.1, np.arange(20.0), 50, truncation=1000)
    values = prior.sample(jax.random.key(0), (20,))
    exact = bd.BDFP(2.0, 0.1, np.arange(20.0), 50)
    np.testing.assert_allclose(prior.log_prob(values), exact.log_prob(values), atol=0.02)


def test_nothing_is_alive_when_the_papers_form_begins():
    def prior(alpha):
        return bd.BEP(alpha, 1.0, np.arange(3.0), 4, 5.0, stationary=False)

    values = prior(2.0).sample(jax.random.key(0), (100,))
    alive = prior(2.0).unpack(values).alive
    assert not alive[..., 0].any() and alive[..., 1].any()
    assert np.isfinite(jax.grad(lambda alpha: prior(alpha).log_prob(values).sum())(2.0))


def test_epoch_seconds_keep_their_gaps():
    value = bd.BDFP(1.0, 0.5, TIMES, 4).sample(jax.random.key(1))
    shifted = bd.BDFP(1.0, 0.5, TIMES + 1.8e9, 4).log_prob(value)
    assert shifted == pytest.approx(float(bd.BDFP(1.0, 0.5, TIMES, 4).log_prob(value)), rel=1e-5)


def test_impossible_values_have_no_probability():
    rows = [(2, 1, 1), (0, 4, 1), (0, 1, 0), (0, 1, 4), (-1, 1, 1)]
    assert np.isneginf(bd.BDFP(1.0, 1.0, TIMES, 2, capacity=1).log_prob(np.array(rows)[:, None])).all()


def test_a_draw_that_does_not_fit_warns():
    prior = bd.IBP(20.0, num_objects=10, capacity=4)
    for sample in (prior.sample, jax.jit(prior.sample)):
        with pytest.warns(bd.CapacityWarning, match="capacity=4"):
            sample(jax.random.key(0)).block_until_ready()
            jax.effects_barrier()


@pytest.mark.parametrize(
    ("times", "message"),
    [([0, 2, 1], r"times\[2\]"), ([0, 1, 1], r"times\[2\]"), ([0, np.nan], r"times\[1\]"), ([], "non-empty")],
)
def test_bad_times_are_named(times, message):
    with pytest.raises(ValueError, match=message):
        bd.BDFP(1.0, 1.0, times, 3)


@pytest.mark.parametrize("capacity", [5, 100])
def test_packing_round_trip_and_combine(capacity):
    rng = np.random.default_rng(0)
    members, start = rng.random((capacity, 53)) < 0.3, rng.integers(0, 6, capacity)
    stop = np.minimum(start + rng.integers(0, 4, capacity), 6)
    features = bd.Features.from_spans(start, stop, members, 6)
    alive = (start[:, None] <= np.arange(6)) & (np.arange(6) < stop[:, None])
    allocation, loadings = np.einsum("kt,kn->tnk", alive, members), rng.normal(size=(capacity, 2))
    np.testing.assert_array_equal(features.allocation(), allocation)
    np.testing.assert_array_equal(features.num_cells, allocation.sum((0, 1)))
    np.testing.assert_allclose(features.combine(loadings), allocation @ loadings, atol=1e-5)


@pytest.mark.parametrize("count", [0, 32, 33, 64, 65, 128, 129, 150])
def test_combine_leaves_out_no_feature_however_full_the_slots_are(count):
    rng = np.random.default_rng(count)
    filled, loadings = rng.permutation(150) < count, rng.normal(size=(150, 2))
    features = bd.Features.from_spans(np.zeros(150, int), 3 * filled, np.tile(filled[:, None], 4), 3)
    np.testing.assert_allclose(features.combine(loadings), np.tile(loadings[filled].sum(0), (3, 4, 1)), atol=1e-4)


def test_features_are_aligned_across_slots_and_rare_ones_are_left_out():
    rng, members = np.random.default_rng(0), np.arange(9) // 3 == np.arange(3)[:, None]
    orders, stops = [rng.permutation(3) for _ in range(20)], [np.array([2, 4, 4 * (draw < 4)]) for draw in range(20)]
    each = [
        bd.Features.from_spans(order, stop[order], members[order], 4) for order, stop in zip(orders, stops, strict=True)
    ]
    found = bd.align_features(bd.Features(np.stack([one.packed for one in each]).reshape(2, 10, 3, -1), 4, 9))
    np.testing.assert_array_equal(found.membership, members[:2])
    assert found.alive.values.tolist() == [[1, 1, 0, 0], [0, 1, 1, 1]] and (found.probability == 1).all()
