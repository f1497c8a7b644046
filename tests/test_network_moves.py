"""Geweke tests of the moves on networks."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist

import bdfpjax as bd
from bdfpjax.features import proposals
from bdfpjax.fit import network_model
from bdfpjax.fit.feature_options import FeatureOptions
from bdfpjax.fit.network_input import NetworkInput
from bdfpjax.infer.model import BoundModel, is_latent
from bdfpjax.network import links, ties
from bdfpjax.network import scores as network_scores
from bdfpjax.numerics import subsets
from bdfpjax.numerics.keys import fast_key
from tests.geweke import Z_LIMIT, allocation_statistics, assert_invariant, z_scores
from tests.test_moves import CAPACITY, NUM_OBJECTS, PROPOSERS, TIMES, exchanging, isolate, proposing, refining, run

slow = pytest.mark.slow
SHAPE = (len(TIMES), NUM_OBJECTS, NUM_OBJECTS)
OBSERVED, OFFSET = np.random.default_rng(0).random(SHAPE) > 0.3, np.random.default_rng(1).normal(-0.7, 0.5, SHAPE)
SCALE = 1.2


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(subsets, "BLOCK", 3)


@dataclass(frozen=True)
class Links:
    """The test's values are the weights with any time axis last."""

    num_axes: int
    directed: bool
    integrates: bool = True
    loc: float = 0.8

    def values(self, key):
        return self.loc + SCALE * jax.random.normal(key, (CAPACITY, CAPACITY, len(TIMES))[: self.num_axes])

    def law(self, features, values):
        return bd.SigmoidNetwork(features, values.T, OFFSET, directed=self.directed)

    def data(self, key, features, values):
        return jnp.where(OBSERVED, self.law(features, values).sample(key), jnp.nan)

    def scores(self, key, features, values, y):
        scores, weights = network_scores.begin_sweep(key, self.law(features, values), y, features, (self.loc, SCALE))
        return replace(scores, integrates=self.integrates), weights

    def values_after(self, values, memory):
        return memory.T

    def fit(self, features, values, y):
        return self.law(features, values).log_prob(y)


@slow
@pytest.mark.parametrize(
    ("proposer", "likelihood"),
    [
        (proposals.split_or_merge, Links(1, False)),
        *((each, Links(1, True)) for each in PROPOSERS),
        *((each, Links(2, False, integrates=False)) for each in PROPOSERS),
        (proposals.split_or_merge, Links(2, True)),
    ],
)
def test_proposal(proposer, likelihood):
    assert_invariant(*run(proposing(proposer), likelihood))


@pytest.mark.parametrize(
    ("move", "likelihood"),
    [
        ("update_members", Links(1, False, loc=3.0)),
        pytest.param("update_members", Links(2, True), marks=slow),
        pytest.param("update_span", Links(1, True), marks=slow),
        pytest.param("update_span", Links(2, False), marks=slow),
    ],
)
def test_refinement(move, likelihood, monkeypatch):
    isolate(move, monkeypatch)
    assert_invariant(*run(refining, likelihood, "bep"))


@slow
@pytest.mark.parametrize("likelihood", [Links(1, True), Links(2, False)])
def test_exchange(likelihood):
    assert_invariant(*run(exchanging, likelihood))


@slow
def test_nodes_that_ignore_each_others_changes_are_caught(monkeypatch):
    """This is the update of all nodes at once, which would be right for a panel."""
    knock_on = network_scores._NetworkFocus.knock_on
    monkeypatch.setattr(network_scores._NetworkFocus, "knock_on", lambda *given: knock_on(*given) * (len(given[3]) > 1))
    isolate("update_members", monkeypatch)
    scores, _ = run(refining, Links(1, False, loc=3.0), "bep")
    assert np.abs(list(scores.values())).max() > Z_LIMIT


@slow
def test_wrong_polya_gamma_variables_are_caught(monkeypatch):
    monkeypatch.setattr(links, "polya_gamma", lambda key, logits: bd.polya_gamma(key, logits / 2))
    scores, _ = run(proposing(proposals.split_or_merge), Links(1, True))
    assert np.abs(list(scores.values())).max() > Z_LIMIT


@pytest.mark.parametrize("directed", [pytest.param(False, marks=slow), True])
def test_ties(directed):
    gaps, num_parts, features = np.diff(TIMES) * 20, 1 + directed, bd.Features(jnp.zeros((1, 3), int), *SHAPE[:2])

    def law(state, scales):
        offset = OFFSET + jnp.tensordot(scales, state.patterns(NUM_OBJECTS), 1)
        return bd.SigmoidNetwork(features, jnp.zeros(1), offset, directed=directed)

    def observe(key, state, scales):
        return state, scales, jnp.where(OBSERVED, law(state, scales).sample(key), jnp.nan)

    def draw(key):
        keys, index = jax.random.split(key, 4), np.arange(len(TIMES))
        log_timescale = dist.Normal(ties.LOG_TIMESCALE_MEAN, ties.LOG_TIMESCALE_SD).sample(keys[0], (num_parts,))
        decay = jnp.exp(-20 * abs(TIMES[:, None] - TIMES) / jnp.exp(log_timescale)[:, None, None])
        factor = jnp.linalg.cholesky(decay * 0.9995 ** abs(index[:, None] - index))
        series = factor @ jax.random.normal(keys[1], (num_parts, len(TIMES), 6))
        scales = dist.HalfNormal(ties.SCALE_PRIOR).sample(keys[2], (num_parts,))
        return observe(keys[3], ties.Ties(series, log_timescale), scales)

    def step(key, carry):
        data_key, key = jax.random.split(key)
        state, scales, y = observe(data_key, *carry[:2])
        before = law(state, scales)
        return *ties.update_ties(fast_key(key), state, scales, before.signs(y), before.logits, gaps), y

    def statistics(carry):
        state, scales, y = carry
        by_part = {
            "scale": scales,
            "scale squared": scales**2,
            "timescale": state.log_timescale,
            "timescale squared": (state.log_timescale - ties.LOG_TIMESCALE_MEAN) ** 2,
            "mean": state.series.mean((1, 2)),
            "squares": (state.series**2).mean((1, 2)),
            "roughness": (jnp.diff(state.series, axis=1) ** 2).mean((1, 2)) * jnp.exp(state.log_timescale / 2),
        }
        each = {f"{name} {part}": values[part] for name, values in by_part.items() for part in range(num_parts)}
        return each | {"fit": law(state, scales).log_prob(y)}

    scores, moved = z_scores(draw, step, statistics)
    assert min(moved.values()) > 0.9
    assert np.abs(list(scores.values())).max() < Z_LIMIT, f"drift: {scores}"


@slow
@pytest.mark.parametrize("directed", [False, True])
def test_complement_group(directed):
    """It must leave the logits as they were, and then it is enough that it leaves the prior unchanged."""
    model = network_model.NetworkModel("bdfp", True, CAPACITY, 0, directed, 1, True)
    given = NetworkInput.read(np.zeros(SHAPE), TIMES, directed, True, 1)
    data = given.working_data(
        model, FeatureOptions("bdfp", None, True, None, 0.5, 0.2), {"weight_loc": 0.4, "weight_scale": 0.3}
    )
    bound = BoundModel(model, (data, jnp.zeros((1 + directed, *SHAPE))), {})

    def draw(key):
        return latent_values(bound.run(lambda site: None, key))

    def statistics(values):
        trace = bound.trace(values)
        likelihood, terms = trace["y"]["fn"], bound.terms(values)
        logits = (likelihood.logits * (1 - np.eye(NUM_OBJECTS)) * OFFSET).sum()
        own = {"logits": 1e3 + logits, "steps": terms["steps"].sum(), "levels": terms["levels"].sum()}
        return allocation_statistics(likelihood.features) | own

    scores, moved = z_scores(draw, lambda key, values: network_model.complement_group(key, bound, values), statistics)
    assert moved["logits"] == 0
    assert_invariant(scores, moved)


@slow
@pytest.mark.parametrize(("module", "check"), [(ties, test_ties), (network_model, test_complement_group)])
def test_a_wrong_ratio_for_ties_or_complements_is_caught(module, check, monkeypatch):
    monkeypatch.setattr(module, "accepts", lambda uniform, log_ratio: jnp.log(uniform) < log_ratio / 2)
    with pytest.raises(AssertionError, match=r"drift: |'count': "):
        check(directed=False)


def latent_values(trace):
    return {
        name: site["value"] if name == "features" else dist.biject_to(site["fn"].support).inv(site["value"])
        for name, site in trace.items()
        if is_latent(site) and name != "y"
    }


def user_model(form, y=None):
    prior = bd.BEP(numpyro.sample("alpha", dist.Uniform(0.3, 1.5)), 0.6, TIMES[:3], NUM_OBJECTS, 2.0, capacity=16)
    features = prior.unpack(numpyro.sample("features", prior))
    scale, bias = numpyro.sample("scale", dist.Uniform(0.5, 2)), numpyro.sample("bias", dist.Normal(-1, 1))
    if form == "gamma":
        with features.plate():
            weights = numpyro.sample("weights", dist.Gamma(2, 2 / scale))
    else:
        weights = numpyro.sample("weights", dist.Normal(0.5, scale).expand(form).to_event())
    numpyro.sample("y", bd.SigmoidNetwork(features, weights, bias), obs=y)


@slow
@pytest.mark.parametrize("form", [(16,), (3, 16, 16), "gamma"])
def test_whole_sweep_leaves_the_joint_law_alone(form):
    kernel, unobserved = bd.GibbsNUTS(user_model), BoundModel(user_model, (form,), {})
    template = kernel.init(jax.random.key(0), 0, None, (form, np.zeros((3, *SHAPE[1:]))), {})
    template = template._replace(adapt_state=template.adapt_state._replace(step_size=jnp.array(0.4)))

    def draw(key):
        trace = unobserved.run(lambda site: None, key)
        return template._replace(z=latent_values(trace)), trace["y"]["value"]

    def step(key, pair):
        data_key, key = jax.random.split(key)
        y = BoundModel(user_model, (form, pair[1]), {}).trace(pair[0].z)["y"]["fn"].sample(data_key)
        return kernel.sample(pair[0]._replace(rng_key=key), (form, y), {}), y

    def statistics(pair):
        values, y = pair[0].z, pair[1]
        trace = BoundModel(user_model, (form, y), {}).trace(values)
        own = {"fit": trace["y"]["fn"].log_prob(y), "logits": (trace["y"]["fn"].logits ** 2).sum()}
        own |= {"weights": trace["weights"]["fn"].log_prob(trace["weights"]["value"]).sum()}
        own |= {f"{name}^{power}": values[name] ** power for name in ("alpha", "scale", "bias") for power in (1, 2)}
        return allocation_statistics(trace["y"]["fn"].features) | own

    assert_invariant(*z_scores(draw, step, statistics, num_replicates=1500, num_steps=5))
