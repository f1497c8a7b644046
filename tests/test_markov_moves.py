"""Each move alone, and whole sweeps, leave the joint law of a Markov model and its data unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist

import bdfpjax as bd
from bdfpjax.markov import collapsed, split_merge, transients
from bdfpjax.markov.counts import Counts
from bdfpjax.markov.observed import simulate_path
from bdfpjax.markov.sequences import Sequences
from bdfpjax.numerics.keys import fast_key
from tests.geweke import Z_LIMIT, z_scores

SIZE, SEQUENCES = 4, Sequences((5, 3))
OBSERVED = np.random.default_rng(0).random((8, 3)) > 0.25
SIZE_FACTORS = np.linspace(0.5, 2, 8)
ALLOWED = ~np.eye(SIZE, dtype=bool)[::-1]
slow = pytest.mark.slow

PRIORS = {
    "shgp": lambda alpha0, alpha: bd.SHGP(alpha0, alpha, SIZE),
    "normalised": lambda alpha0, alpha: bd.SHGP(alpha0, alpha, SIZE, normalised=True, stickiness=0.7),
    "stationary": lambda alpha0, alpha: bd.SHGP(alpha0, alpha, SIZE, initial="stationary", allowed=ALLOWED),
    "given": lambda alpha0, alpha: bd.SHGP(alpha0, alpha, SIZE, initial=np.arange(1, 5) / 10, normalised=True),
    "hgp": lambda alpha0, alpha: bd.SHGP(alpha0, alpha, SIZE, reversible=False, allowed=ALLOWED),
    "hdp": lambda alpha0, alpha: bd.HDP(alpha0, alpha, SIZE, stickiness=0.7),
}
FAMILIES = {
    "gaussian": (lambda: bd.GaussianEmissions(SIZE, 3, loc=0.5, loc_weight=2.0, concentration=3.0), SIZE_FACTORS),
    "correlated": (lambda: bd.CorrelatedGaussianEmissions(SIZE, 3, loc=0.5, loc_weight=2.0, concentration=4.0), None),
    "poisson": (lambda: bd.PoissonEmissions(SIZE, 3, mean_rate=2.0, concentration=3.0), SIZE_FACTORS),
    "negative_binomial": (
        lambda: bd.NegativeBinomialEmissions(SIZE, 3, mean_rate=3.0, concentration=3.0),
        SIZE_FACTORS,
    ),
    "categorical": (lambda: bd.CategoricalEmissions(SIZE, 3, 3, concentration=np.array([1, 2, 3])), None),
    "multinomial": (lambda: bd.MultinomialEmissions(SIZE, 3, concentration=2.0), 4),
    "bernoulli": (lambda: bd.BernoulliEmissions(SIZE, 3), None),
}


def chain_statistics(chain, path):
    counts, matrix = Counts.of_path(path, SEQUENCES.starts(), SIZE), chain.matrix
    used, weights = counts.visits > 0, chain.packed[:SIZE]
    return {
        "states": used.sum(),
        "first label": used[0],
        "switches": counts.matrix.sum() - jnp.trace(counts.matrix),
        "largest": counts.visits.max(),
        "staying": jnp.trace(matrix),
        "path chance": (counts.matrix * matrix).sum(),
        "first chance": counts.first @ jnp.exp(chain.log_initial),
        "used weights": weights @ used,
        "unused weights": weights @ ~used,
        "first weight": weights[path[0]],
        "edges": jnp.tanh(chain.packed[SIZE:] / 3).sum(),
        "top edge": jnp.tanh(chain.packed[SIZE:].max()),
        "return": jnp.arcsinh(jnp.maximum(chain.log_matrix[path[1], path[0]], -300)),
    }


def emission_statistics(likelihood, y, path):
    evidence, packed = likelihood.evidence(y), likelihood.emissions.packed
    by_column = {f"parameter {column}": jnp.tanh(packed[path, column]).sum() for column in range(packed.shape[1])}
    return by_column | {"fit": evidence.along(path).sum(), "size": jnp.log1p(packed**2).sum()}


def assert_invariant(scores, moved, statistic):
    assert moved[statistic] > 0.2, "the move hardly ever changes anything, so the test shows nothing"
    assert np.abs(list(scores.values())).max() < Z_LIMIT, str({name: round(float(z)) for name, z in scores.items()})


def run_weights(prior, stretch=False):
    prior = PRIORS[prior](3.0, 4.0)

    def draw(key):
        weights = prior.sample(key)
        return weights, simulate_path(jax.random.fold_in(key, 1), prior.unpack(weights), SEQUENCES)

    def step(key, state):
        keys, (weights, path) = jax.random.split(fast_key(key), 4), state
        counts = Counts.of_path(path, SEQUENCES.starts(), SIZE)
        point, pooling = (
            collapsed.collapse(keys[0], prior, counts, prior.unpack(weights)),
            collapsed.Pooling.of(prior, counts),
        )
        point = transients.stretch_transient(keys[1], prior, counts, point) if stretch else point
        point = point._replace(log_weights=pooling.share_out(keys[2], prior, pooling.pool(point.log_weights)))
        return collapsed.restore(keys[3], prior, counts, point), path

    return z_scores(draw, step, lambda state: chain_statistics(prior.unpack(state[0]), state[1]), 10_000, 8)


@pytest.mark.parametrize("prior", ["shgp", *(pytest.param(name, marks=slow) for name in ("stationary", "hgp", "hdp"))])
def test_integrating_out_the_edges_and_drawing_them_again(prior):
    assert_invariant(*run_weights(prior), "staying")


@slow
def test_stretching_a_transient_state():
    assert_invariant(*run_weights("given", stretch=True), "staying")


def run_hidden(family, prior=None, tabulated=False):
    """The emissions' update, and before it, if there is a prior, splits and merges."""
    (make, covariate), splitting, prior = FAMILIES[family], prior is not None, PRIORS[prior or "shgp"](3.0, 4.0)
    family = make()

    def likelihood(weights, packed):
        return bd.HiddenMarkov(prior.unpack(weights), bd.Emissions(family, packed, covariate), SEQUENCES.lengths)

    def with_data(key, weights, packed, path):
        return weights, packed, path, jnp.where(OBSERVED, likelihood(weights, packed)._emit(key, path), jnp.nan)

    def draw(key):
        keys = jax.random.split(key, 4)
        weights = prior.sample(keys[0])
        return with_data(
            keys[1], weights, family.sample(keys[2]), simulate_path(keys[3], prior.unpack(weights), SEQUENCES)
        )

    def step(key, state):
        keys, (weights, packed, path, y) = jax.random.split(fast_key(key), 5), state
        evidence, starts = likelihood(weights, packed).evidence(y), SEQUENCES.starts()
        if splitting:
            own = evidence._replace(data=family.complete(keys[0], packed, evidence.data, path))
            own, counts = evidence.tabulated() if tabulated else own, Counts.of_path(path, starts, SIZE)
            now = split_merge.Hidden(
                path, counts, collapsed.collapse(keys[1], prior, counts, prior.unpack(weights)), own.parameters
            )
            now = split_merge.split_or_merge(keys[2], prior, own, starts, now, jnp.array(False))
            weights, path = collapsed.restore(keys[3], prior, now.counts, now.point), now.path
            packed = packed if tabulated else now.parameters
        packed = family.update(keys[4], packed, evidence.data, path)
        return with_data(jax.random.fold_in(key, 1), weights, packed, path)

    def statistics(state):
        weights, packed, path, y = state
        return chain_statistics(prior.unpack(weights), path) | emission_statistics(likelihood(weights, packed), y, path)

    return z_scores(draw, step, statistics, 5000, 20 if splitting else 6)


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_emission_updates(family):
    assert_invariant(*run_hidden(family), "fit")


@slow
@pytest.mark.parametrize(
    ("family", "prior", "tabulated"),
    [
        ("gaussian", "shgp", False),
        ("correlated", "normalised", False),
        ("negative_binomial", "hdp", False),
        ("multinomial", "hgp", False),
        ("poisson", "stationary", True),
    ],
)
def test_splits_and_merges(family, prior, tabulated):
    assert_invariant(*run_hidden(family, prior, tabulated), "states")


@slow
def test_splits_and_merges_in_parallel_over_time():
    with bd.gpu_algorithms():
        assert_invariant(*run_hidden("gaussian", "shgp"), "states")


@slow
@pytest.mark.parametrize(
    ("target", "wrong"),
    [
        (
            "bdfpjax.markov.split_merge._log_partner_chances",
            lambda signatures, used, state: jnp.log(1.0 * used.at[state].set(False)),
        ),
        ("bdfpjax.markov.allocate.Allocator.log_prob_terms", lambda self, is_second: jnp.zeros(len(is_second))),
    ],
    ids=["partner not normalised", "sharing not counted"],
)
def test_a_wrong_split_ratio_is_caught(target, wrong, monkeypatch):
    monkeypatch.setattr(target, wrong)
    assert np.abs(list(run_hidden("bernoulli", "shgp")[0].values())).max() > Z_LIMIT


@slow
def test_a_wrong_stretch_is_caught(monkeypatch):
    monkeypatch.setattr(transients, "accepts", lambda uniform, log_ratio: jnp.log(uniform) < log_ratio / 3)
    assert np.abs(list(run_weights("given", stretch=True)[0].values())).max() > Z_LIMIT


def run_sweeps(prior, kind):
    """Whole sweeps of the kernel, with learnt hyperparameters and, under a hidden chain, a learnt drift."""

    def model(y=None):
        alpha0, alpha = (numpyro.sample(name, dist.LogNormal(1.2, 0.5)) for name in ("alpha0", "alpha"))
        own = PRIORS[prior](alpha0, alpha)
        chain = own.unpack(numpyro.sample("weights", own))
        if kind == "observed":
            return numpyro.sample("y", bd.MarkovChain(chain, SEQUENCES.lengths), obs=y)
        drift, scale = (
            numpyro.sample("drift", dist.Normal()) * np.linspace(-1, 1, 8),
            numpyro.sample("scale", dist.LogNormal(0, 0.3)),
        )
        if kind == "conjugate":
            family = bd.GaussianEmissions(SIZE, scale=scale, concentration=3.0)
            emissions = family.unpack(numpyro.sample("levels", family), drift)
        else:
            with chain.plate():
                emissions = dist.StudentT(5, numpyro.sample("levels", dist.Normal(0, scale)) + drift[:, None])
        numpyro.sample("y", bd.HiddenMarkov(chain, emissions, SEQUENCES.lengths), obs=y)

    kernel, positive = bd.GibbsNUTS(model, on_fault="record", max_tree_depth=3), ("alpha0", "alpha", "scale")
    blank = kernel.init(jax.random.key(0), 0, None, (jnp.zeros(8, int if kind == "observed" else float),), {})
    own = blank.chains["weights"]
    # The data change at every step here, so an observed chain keeps a plain mass matrix, and not one for its counts.
    plain = None if own.unwhitener is None else own.unwhitener / 2
    chains = {"weights": own._replace(typical=jax.tree.map(jnp.ones_like, own.typical), unwhitener=plain)}
    blank = blank._replace(
        i=blank.i * 0 + 41, chains=chains, adapt_state=blank.adapt_state._replace(step_size=jnp.array(0.35, float))
    )

    def likelihood(state):
        values = {name: jnp.exp(value) if name in positive else value for name, value in state.z.items()}
        return numpyro.handlers.trace(numpyro.handlers.substitute(model, values)).get_trace(jnp.zeros(8, int))["y"][
            "fn"
        ]

    def with_data(key, state):
        if kind == "observed":
            return state, simulate_path(key, likelihood(state).transitions, SEQUENCES)
        return state, likelihood(state)._emit(key, state.latents["y"])

    def draw(key):
        keys = jax.random.split(key, 3)
        sites = numpyro.handlers.trace(numpyro.handlers.seed(model, keys[0])).get_trace(jnp.zeros(8, int))
        state = blank._replace(
            z={name: (jnp.log if name in positive else jnp.asarray)(sites[name]["value"]) for name in blank.z}
        )
        if kind != "observed":
            path = simulate_path(keys[1], likelihood(state).transitions, SEQUENCES)
            own = chains["weights"]._replace(visits=jnp.bincount(path, length=SIZE).astype(float))
            state = state._replace(latents={"y": path}, chains={"weights": own})
        return with_data(keys[2], state)

    def step(key, pair):
        state = kernel.sample(pair[0]._replace(rng_key=key), (pair[1],), {})
        return with_data(jax.random.fold_in(key, 7), state)

    def statistics(pair):
        state, y = pair
        path = y if kind == "observed" else state.latents["y"]
        own = {name: state.z[name].sum() for name in state.z if name != "weights"}
        own |= {f"{name} squared": jnp.log1p(state.z[name] ** 2).sum() for name in list(own)}
        own |= {} if kind == "observed" else {"fit": likelihood(state).evidence(y).along(path).sum()}
        return chain_statistics(likelihood(state).transitions, path) | own

    return z_scores(draw, step, statistics, 4000, 11)


@slow
@pytest.mark.parametrize(
    ("prior", "kind"), [("shgp", "conjugate"), ("normalised", "user"), ("stationary", "observed"), ("hdp", "observed")]
)
def test_whole_sweeps(prior, kind):
    assert_invariant(*run_sweeps(prior, kind), "alpha")


@slow
def test_a_wrong_collapsed_density_is_caught(monkeypatch):
    monkeypatch.setattr(collapsed, "weighted_pair_logs", lambda mask, weights, logs: 0.0)
    assert np.abs(list(run_sweeps("shgp", "observed")[0].values())).max() > Z_LIMIT
