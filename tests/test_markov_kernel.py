"""Markov chains in users' own models: which moves they get, and how they run under NumPyro."""

from contextlib import nullcontext

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_uniform

import bdfpjax as bd
from bdfpjax.infer.model import BoundModel
from bdfpjax.infer.plan import Plan
from benchmarks.sequences import simulate
from tests.geweke import Z_LIMIT

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
PATH = simulate(RNG, np.array([[20, 1], [1, 12.0]]), 600)
RAMP = np.linspace(-1, 1, 600)
Y = 2.0 * PATH - 1 + 0.6 * RAMP + 0.2 * RNG.normal(size=600)
slow = pytest.mark.slow


def drifting(y, extra=None):
    slope = numpyro.sample("slope", dist.Normal())
    family = bd.GaussianEmissions(6, scale=0.2, loc_weight=0.04)
    emissions = family.unpack(numpyro.sample("levels", family), offset=slope * RAMP[: len(y)])
    initial = jax.nn.softmax(emissions.parameters["mean"][:, 0]) if extra == "initial" else "weights"
    prior = bd.SHGP(0.1, 2.0, 6, normalised=True, initial=initial)
    chain = prior.unpack(numpyro.sample("weights", prior))
    numpyro.deterministic("matrix", chain.matrix)
    if extra == "threshold":
        return numpyro.sample("y", bd.MarkovChain(chain, len(y)), obs=(y > slope).astype(int))
    with numpyro.handlers.scale(scale=0.5) if extra == "scaled" else nullcontext():
        numpyro.sample("y", bd.HiddenMarkov(chain, emissions, len(y)), obs=y)
    if extra == "penalty":
        numpyro.factor("penalty", jnp.where(chain.matrix[0, 0] > 2, -1.0, 0.0))
    if extra == "ordered":
        numpyro.factor("ordered", -jnp.diff(emissions.parameters["mean"][:, 0]).sum())


@pytest.mark.parametrize(
    ("extra", "owned"),
    [
        (None, ["weights", "levels"]),
        ("ordered", ["weights"]),
        ("initial", ["weights"]),
        ("penalty", []),
        ("scaled", []),
        ("threshold", []),
    ],
)
def test_custom_moves_are_used_only_where_they_are_valid(extra, owned):
    plan = Plan.of(BoundModel(drifting, (Y, extra), {}), init_to_uniform)
    assert [name for block in plan.chains for name in block.owned] == owned
    assert set(plan.continuous) == {"slope", "levels", "weights"} - set(owned)


@slow
@pytest.mark.parametrize("chain_method", ["sequential", "vectorized", "parallel"])
def test_a_drifting_baseline_under_each_chain_method(chain_method):
    options = {"num_chains": 2, "thinning": 2, "chain_method": chain_method, "progress_bar": chain_method != "parallel"}
    mcmc = MCMC(bd.GibbsNUTS(drifting), num_warmup=200, num_samples=202, **options)
    mcmc.run(KEY, Y, extra_fields=("num_states", "chains.weights.visits"))
    idata, extra = az.from_numpyro(mcmc), mcmc.get_extra_fields(group_by_chain=True)
    slope = idata.posterior["slope"].values
    assert slope.shape == (2, 101) and (slope[0] != slope[1]).all() and np.abs(slope.mean(1) - 0.6).max() < 0.06
    assert (np.median(extra["num_states"], 1) == 2).all()
    chain = bd.SHGP(0.1, 2.0, 6).unpack(mcmc.get_samples(group_by_chain=True)["weights"])
    assert 4 < bd.Kinetics.of(chain, extra["chains.weights.visits"] > 0).timescales(1).median() < 14


@slow
def test_a_users_own_emission_finds_its_states():
    def model(y):
        prior = bd.SHGP(0.1, 2.0, 8, normalised=True)
        chain = prior.unpack(numpyro.sample("weights", prior))
        with chain.plate():
            level = numpyro.sample("level", dist.Normal(0, 2))
        emissions = dist.StudentT(4, level, numpyro.sample("scale", dist.HalfNormal(1)))
        numpyro.sample("y", bd.HiddenMarkov(chain, emissions, len(y)), obs=y)

    rng = np.random.default_rng(1)
    path = simulate(rng, 1 + 50 * np.eye(4), 3000)
    mcmc = MCMC(bd.GibbsNUTS(model), num_warmup=400, num_samples=200, num_chains=2, progress_bar=False)
    mcmc.run(KEY, path - 1.5 + 0.12 * rng.standard_t(4, 3000), extra_fields=("num_states",))
    assert (np.abs(np.median(mcmc.get_extra_fields(True)["num_states"], 1) - 4) <= 1).all()
    assert mcmc.get_samples()["scale"].mean() == pytest.approx(0.12, abs=0.01)


@slow
def test_plain_nuts_agrees_with_the_custom_moves():
    def model(y):
        prior = bd.SHGP(8.0, 8.0, 2)
        chain = prior.unpack(numpyro.sample("weights", prior))
        numpyro.deterministic("leaving", chain.matrix[0, 1])
        gap = numpyro.sample("gap", dist.LogNormal())
        numpyro.sample("y", bd.HiddenMarkov(chain, dist.Normal(gap * jnp.array([-1, 1]), 0.8), len(y)), obs=y)

    draws = []
    for kernel in (NUTS(model, target_accept_prob=0.9), bd.GibbsNUTS(model)):
        mcmc = MCMC(kernel, num_warmup=500, num_samples=6000, progress_bar=False)
        mcmc.run(KEY, Y[:60])
        draws.append(mcmc.get_samples())
    for name in ("leaving", "gap"):
        each = [np.asarray(own[name]) for own in draws]
        error = np.hypot(*(own.std() / np.sqrt(float(az.ess(own[None]))) for own in each))
        assert abs(each[0].mean() - each[1].mean()) < Z_LIMIT * error


@slow
def test_a_nan_emission_stops_the_run_and_keeps_the_last_good_state():
    def model(y, scale):
        prior = bd.SHGP(2.0, 2.0, 2)
        chain = prior.unpack(numpyro.sample("weights", prior))
        emissions = dist.Normal(jnp.array([-1.0, 1.0]), scale, validate_args=False)
        numpyro.sample("current", bd.HiddenMarkov(chain, emissions, len(y)), obs=y)

    kernel = bd.GibbsNUTS(model)
    state, step = (
        kernel.init(KEY, 0, None, (Y, 1.0), {}),
        jax.jit(lambda state, scale: kernel.sample(state, (Y, scale), {})),
    )
    for _ in range(3):
        state = step(state, jnp.ones(2))
    with pytest.raises(Exception, match=r"In sweep 3, .* site 'current' was NaN"):
        jax.block_until_ready(step(state, jnp.array([1, np.nan])))
    np.testing.assert_array_equal(kernel.last_good_state.z["weights"], state.z["weights"])
    assert step(kernel.last_good_state, jnp.ones(2)).i == 4


@slow
def test_a_state_that_is_never_entered_reaches_its_tail():
    def model():
        prior = bd.SHGP(0.9, 1.0, 3, normalised=True)
        chain = prior.unpack(numpyro.sample("weights", prior))
        numpyro.deterministic("share", chain.log_initial[2])
        numpyro.sample("y", bd.TransitionCounts(chain), obs=np.array([[5, 5, 0], [5, 5, 0], [1, 0, 0.0]]))

    with jax.enable_x64():
        mcmc = MCMC(bd.GibbsNUTS(model, max_tree_depth=5), num_warmup=500, num_samples=40_000, progress_bar=False)
        mcmc.run(KEY)
        share = np.asarray(mcmc.get_samples()["share"])
    # Far out the likelihood is flat, so the log share falls off as the prior's does, at the rate alpha0 / 3.
    assert np.mean(share < -9) / np.mean(share < -5) == pytest.approx(np.exp(-0.3 * 4), abs=0.08)
