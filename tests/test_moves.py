"""Each move alone leaves the joint law of allocation and data unchanged, and the test notices when it does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import distributions as dist

import bdfpjax as bd
from bdfpjax.features import gaussian_scores, model_scores, proposals, refine, sweep
from bdfpjax.numerics.draws import to_choice
from bdfpjax.numerics.keys import fast_key
from tests.geweke import Z_LIMIT, allocation_statistics, assert_invariant, z_scores

TIMES, NUM_OBJECTS, CAPACITY = np.array([0.3, 1.0, 1.2, 2.7, 3.0, 3.4, 3.5, 4.4, 5.0]), 4, 16
SHAPE = (len(TIMES), NUM_OBJECTS, 2)
OBSERVED = np.random.default_rng(0).random(SHAPE) > 0.25
NOISE, LOADING, LEVEL = np.array([0.9, 1.6]), np.array([1.0, 0.7]), np.array([0.8, 0.3])

PRIORS = {
    "bdfp": lambda: bd.BDFP(0.5, 0.2, TIMES, NUM_OBJECTS, capacity=CAPACITY),
    "bep": lambda: bd.BEP(1.5, 0.7, TIMES, NUM_OBJECTS, 1.0, capacity=CAPACITY, stationary=False),
    "ibp": lambda: bd.IBP(0.2, times=TIMES, num_objects=NUM_OBJECTS, capacity=CAPACITY),
}


class Gaussian:
    """The fast path, with levels and missing entries."""

    def values(self, key):
        return LOADING * jax.random.normal(key, (CAPACITY, 2))

    def data(self, key, features, loadings):
        level_key, noise_key = jax.random.split(key)
        noise = LEVEL * jax.random.normal(level_key, SHAPE[1:]) + NOISE * jax.random.normal(noise_key, SHAPE)
        return jnp.where(OBSERVED, features.allocation() @ loadings + noise, jnp.nan)

    def scores(self, key, features, loadings, y):
        likelihood = bd.LinearGaussian(features, NOISE, LOADING, level_scale=LEVEL)
        return gaussian_scores.begin_sweep(key, likelihood, y, features, loadings)

    def values_after(self, values, memory):
        return memory.loadings

    def fit(self, features, loadings, y):
        return jnp.nansum((y - features.allocation() @ loadings) ** 2)


class Counts:
    """A likelihood that is only ever evaluated. `spillover` makes each object's rate depend on the others."""

    def __init__(self, spillover):
        self.spillover = spillover

    def values(self, key):
        return jax.random.exponential(key, (CAPACITY,))

    def law(self, features, effects):
        own = features.allocation() @ effects
        return dist.Poisson(0.5 + own + (self.spillover * own.sum(1, keepdims=True) ** 2 if self.spillover else 0))

    def data(self, key, features, effects):
        return self.law(features, effects).sample(key)

    def scores(self, key, features, effects, y):
        def terms(packed):
            return self.law(features.with_packed(packed), effects).log_prob(y).ravel()

        # Coupled terms are given owners too: the moves must be right whatever their guide says.
        owners = jnp.tile(jnp.arange(NUM_OBJECTS), len(TIMES)).at[0].set(model_scores.COUPLED if self.spillover else 0)
        return model_scores.ModelScores(terms, terms(features.packed), owners, NUM_OBJECTS), None

    def values_after(self, values, memory):
        return values

    def fit(self, features, effects, y):
        return self.law(features, effects).log_prob(y).sum()


LIKELIHOODS = {"gaussian": Gaussian(), "counts": Counts(0.0), "coupled": Counts(0.1)}


def refining(key, chain, intensity, scores):
    small = chain.features.filled & (chain.features.num_cells <= 4)
    return sweep.refine_each(key, chain, intensity, scores.for_refinement(), 2 * small, 4.0)


def proposing(proposer):
    return lambda key, chain, *rest: sweep.restructure(key, chain, *rest, 6, CAPACITY, [proposer])[0]


def run(move, likelihood, prior="bdfp"):
    likelihood, prior = LIKELIHOODS.get(likelihood, likelihood), PRIORS[prior]()

    def draw(key):
        keys = jax.random.split(key, 3)
        features, values = prior.unpack(prior.sample(keys[0])), likelihood.values(keys[1])
        return features, values, likelihood.data(keys[2], features, values)

    def step(key, state):
        keys = jax.random.split(key, 3)
        features, values, _ = state
        y = likelihood.data(keys[0], features, values)
        scores, memory = likelihood.scores(fast_key(keys[1]), features, values, y)
        features, memory = move(fast_key(keys[2]), sweep.Chain(features, memory), prior.intensity(), scores)
        return features, likelihood.values_after(values, memory), y

    def statistics(state):
        features, values, _ = state
        squares = (values.reshape(CAPACITY, -1) ** 2).sum(1)
        own = {"fit": likelihood.fit(*state), "values": squares @ features.filled, "weighted": squares @ features.sizes}
        return allocation_statistics(features) | own

    return z_scores(draw, step, statistics)


PROPOSERS = list(dict.fromkeys(sweep.ROUND))
slow = pytest.mark.slow


@pytest.mark.parametrize("proposer", PROPOSERS)
@pytest.mark.parametrize(("likelihood", "prior"), [("gaussian", "bdfp"), pytest.param("counts", "bep", marks=slow)])
def test_proposal(proposer, likelihood, prior):
    if proposer is proposals.turn_inside_out:
        prior = "bdfp"  # under the paper's BEP too few features are alive at the first time for it to act
    assert_invariant(*run(proposing(proposer), likelihood, prior))


@slow
def test_all_moves_under_the_ibp():
    def everything(key, chain, *rest):
        keys = jax.random.split(key, 3)
        chain = sweep.restructure(keys[0], chain, *rest, 1, CAPACITY)[0]
        return exchanging(keys[2], refining(keys[1], chain, *rest), *rest)

    assert_invariant(*run(everything, "gaussian", "ibp"))


def exchanging(key, chain, intensity, scores):
    return sweep.exchange_members(key, chain, intensity, scores.for_refinement(), 3)


@pytest.mark.parametrize(
    "likelihood", ["gaussian", pytest.param("counts", marks=slow), pytest.param("coupled", marks=slow)]
)
def test_exchange(likelihood):
    assert_invariant(*run(exchanging, likelihood))


REFINEMENTS = {"update_members", "flip_members", "update_span"}


def isolate(move, monkeypatch):
    for other in REFINEMENTS - {move}:
        monkeypatch.setattr(refine, other, lambda uniforms, row, *_: row)


@pytest.mark.parametrize(
    ("move", "likelihood", "prior"),
    [
        ("update_members", "gaussian", "bep"),
        ("update_span", "gaussian", "bep"),
        pytest.param("update_members", "counts", "bdfp", marks=slow),
        *(pytest.param(move, "coupled", "bep", marks=slow) for move in sorted(REFINEMENTS)),
    ],
)
def test_refinement(move, likelihood, prior, monkeypatch):
    isolate(move, monkeypatch)
    assert_invariant(*run(refining, likelihood, prior))


@slow
def test_a_residual_kept_in_blocks_of_time(monkeypatch):
    monkeypatch.setattr("bdfpjax.features.running_residual.MIN_BLOCKED_ENTRIES", 0)
    assert_invariant(*run(refining, "gaussian"))


@slow
def test_loadings_drawn_in_blocks(monkeypatch):
    monkeypatch.setattr(gaussian_scores, "JOINT_DRAW_SIZE", 2)
    assert_invariant(*run(refining, "gaussian"))


@slow
@pytest.mark.parametrize("proposer", PROPOSERS)
def test_a_wrong_acceptance_ratio_is_caught(proposer):
    def broken(dice, features, *rest):
        """Off by half a nat, in favour of more features or else of later ones."""
        proposal = proposer(dice, features, *rest)
        new, old = features.with_packed(proposal.rows), features.take(proposal.slots)
        change = len(TIMES) * (new.num_features - old.num_features) + new.start[0] - old.start[0]
        return proposal._replace(log_correction=proposal.log_correction + 0.5 * jnp.sign(change))

    scores, _ = run(proposing(broken), "gaussian")
    assert np.abs(list(scores.values())).max() > Z_LIMIT


@slow
@pytest.mark.parametrize(
    ("move", "likelihood", "name", "wrong"),
    [
        ("update_members", "coupled", "accepts", lambda uniform, log_ratio: log_ratio > -jnp.inf),
        ("update_members", "gaussian", "to_log_beta", lambda uniforms, first, second: -jnp.log1p(second / first)),
        ("update_span", "gaussian", "to_choice", lambda uniforms, log_weights: to_choice(uniforms, 1.5 * log_weights)),
        ("flip_members", "coupled", "open_uniform", lambda key, size: jax.random.uniform(key, (size,)) ** 2),
    ],
    ids=["no correction", "weight not drawn", "greedy span", "eager flip"],
)
def test_a_wrong_refinement_is_caught(move, likelihood, name, wrong, monkeypatch):
    isolate(move, monkeypatch)
    monkeypatch.setattr(refine, name, wrong)
    scores, _ = run(refining, likelihood, "bep")
    assert np.abs(list(scores.values())).max() > Z_LIMIT


@slow
def test_an_exchange_that_ignores_the_overlap_is_caught(monkeypatch):
    shared = gaussian_scores._GaussianFocus._shared_information
    monkeypatch.setattr(gaussian_scores._GaussianFocus, "_shared_information", lambda *given: 0 * shared(*given))
    scores, _ = run(exchanging, "gaussian")
    assert np.abs(list(scores.values())).max() > Z_LIMIT
