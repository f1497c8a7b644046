"""`GibbsNUTS` as a NumPyro kernel: which path it takes, what it refuses, and how it runs under `MCMC`."""

import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
import xarray as xr
from numpyro import distributions as dist
from numpyro.contrib import control_flow
from numpyro.infer import MCMC, Predictive

import bdfpjax as bd
from bdfpjax.features.model_scores import COUPLED
from bdfpjax.infer.allocation_block import AllocationBlock
from bdfpjax.infer.fast_paths import GaussianPath, find_route
from bdfpjax.infer.model import BoundModel

SIZE = 5  # as many times as objects, so that shapes cannot tell the axes apart
Y = np.random.default_rng(0).normal(size=(SIZE, SIZE, 2))
COUNTS = np.random.default_rng(0).poisson(2, (SIZE, SIZE))
slow = pytest.mark.slow


def sample_features(name="features", alpha=0.5, capacity=24):
    prior = bd.BDFP(alpha, 0.2, np.arange(SIZE), SIZE, capacity=capacity)
    return prior.unpack(numpyro.sample(name, prior))


def gaussian_model(y=None):
    features = sample_features(alpha=numpyro.sample("alpha", dist.Gamma(2, 4)))
    numpyro.deterministic("num_features", features.num_features)
    numpyro.sample("y", bd.LinearGaussian(features, numpyro.sample("noise", dist.LogNormal()), num_variables=2), obs=y)


def block_for(rest):
    model = BoundModel(lambda: rest(sample_features()), (), {})
    values = model.start(jax.random.key(0), numpyro.infer.init_to_uniform)[0]
    return AllocationBlock(model, "features", find_route(model, "features", values), values)


def observe(features, name="y", **options):
    numpyro.sample(name, bd.LinearGaussian(features, **{"noise_scale": 1.0} | options), obs=Y)


def scaled(features):
    with numpyro.handlers.scale(scale=0.5):
        observe(features)


def masked(features):
    with numpyro.handlers.mask(mask=jnp.array(False)):
        observe(features)


@pytest.mark.parametrize(
    ("rest", "fast"),
    [
        (observe, True),
        (lambda f: observe(f, mean=numpyro.sample("mean", dist.Normal().expand([2]))), True),
        (lambda f: (observe(f), numpyro.deterministic("z", f.allocation()), numpyro.factor("other", 1.0)), True),
        (lambda f: (observe(f), observe(f, "again")), False),
        (lambda f: (observe(f), numpyro.factor("threshold", jnp.where(f.sizes.max() > 99, -9.0, 0.0))), False),
        (lambda f: (observe(f), numpyro.sample("x", dist.Normal(f.num_features))), False),
        (lambda f: observe(f, noise_scale=1.0 + (f.num_features > 20)), False),
        (lambda f: observe(f, mean=jax.lax.stop_gradient(f.allocation().sum(-1, keepdims=True))), False),
        (lambda f: observe(f.with_packed(f.packed.at[0].set(0))), False),
        (lambda f: numpyro.sample("y", bd.LinearGaussian(f, 1.0), obs=Y * f.num_features), False),
        (scaled, False),
        (masked, False),
    ],
)
def test_the_fast_path_is_taken_only_when_valid(rest, fast):
    assert (block_for(rest).fast_path == GaussianPath("y")) == fast


ROWS, COLUMNS = np.nonzero(COUNTS > 1)
BY_TIME_AND_OBJECT = np.tile(np.arange(SIZE), SIZE)


@pytest.mark.parametrize(
    ("law", "data", "owners"),
    [
        (dist.Poisson, COUNTS, BY_TIME_AND_OBJECT),
        (lambda rate: dist.Poisson(rate.T).to_event(2), COUNTS.T, np.repeat(np.arange(SIZE), SIZE)),
        (lambda rate: dist.Poisson(rate[ROWS, COLUMNS]), COUNTS[ROWS, COLUMNS], COLUMNS),
        (lambda rate: dist.Poisson(rate.cumsum(0)), COUNTS, BY_TIME_AND_OBJECT),
        (lambda rate: dist.Poisson(rate + rate.mean(1, keepdims=True)), COUNTS, np.full(SIZE**2, COUPLED)),
    ],
    ids=["plain", "transposed event", "long format", "memory over time", "coupled"],
)
def test_objects_are_updated_together_when_the_model_allows(law, data, owners):
    block = block_for(lambda features: numpyro.sample("y", law(0.1 + features.allocation().sum(-1)), obs=data))
    np.testing.assert_array_equal(block.start({}).owners[1:], owners)


def plated():
    with numpyro.plate("group", 2):
        numpyro.sample("culprit", bd.IBP(1.0, num_objects=3))


def discrete_slot_site():
    with sample_features().plate():
        numpyro.sample("culprit", dist.Bernoulli(0.5))


def subsampled():
    with numpyro.plate("culprit", 10, subsample_size=5):
        numpyro.sample("x", dist.Normal())


def improper_slot_site():
    with sample_features().plate():
        numpyro.sample("culprit", dist.ImproperUniform(dist.constraints.real, (), ()))


@pytest.mark.parametrize(
    "model",
    [
        lambda: numpyro.sample("culprit", dist.Poisson(1.0)),
        plated,
        discrete_slot_site,
        subsampled,
        improper_slot_site,
        numpyro.handlers.scale(lambda: sample_features("culprit"), 2.0),
        lambda: numpyro.sample("culprit", bd.IBP(1.0, num_objects=3).mask(False)),
        lambda: numpyro.sample("culprit", bd.LinearGaussian(sample_features(), 1.0), obs=Y * np.inf),
    ],
)
def test_a_model_that_cannot_be_sampled_names_the_site(model):
    with pytest.raises(ValueError, match="'culprit'"):
        MCMC(bd.GibbsNUTS(model), num_warmup=2, num_samples=2, progress_bar=False).run(jax.random.key(0))


@pytest.mark.parametrize(
    "chain_method",
    [
        pytest.param("sequential", marks=slow),
        "vectorized",
        pytest.param("parallel", marks=slow),
        pytest.param(jax.vmap, marks=slow),
    ],
)
@pytest.mark.filterwarnings("ignore::bdfpjax.CapacityWarning", "ignore:Disabling progress bar")
def test_chain_methods_with_thinning_the_bar_and_arviz(chain_method, tmp_path, monkeypatch):
    for silencer in ("CI", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(silencer, raising=False)
    kernel = bd.GibbsNUTS(gaussian_model)
    mcmc = MCMC(kernel, num_warmup=100, num_samples=101, thinning=2, num_chains=2, chain_method=chain_method)
    mcmc.run(jax.random.key(0), Y)
    draws = mcmc.get_samples(group_by_chain=True)
    assert draws["features"].shape == (2, 50, 24, 3) and draws["noise"].shape == (2, 50)
    assert all((draws[name][0] != draws[name][1]).any() for name in draws)
    assert abs(draws["noise"].mean() - Y.std()) < 0.2

    idata = az.from_numpyro(mcmc)
    assert set(az.summary(idata, var_names=["alpha", "num_features"]).index) == {"alpha", "num_features"}
    assert not idata.sample_stats["overflow"].any() and "diverging" in idata.sample_stats
    idata.to_netcdf(tmp_path / "fit.nc")
    with xr.open_dataset(tmp_path / "fit.nc", group="posterior") as saved:
        np.testing.assert_array_equal(saved["features"], draws["features"])
    assert Predictive(gaussian_model, mcmc.get_samples())(jax.random.key(1))["y"].shape == (100, *Y.shape)


@slow
def test_resuming_after_pickling_gives_the_draws_of_one_run():
    def run(num_samples):
        mcmc = MCMC(bd.GibbsNUTS(gaussian_model), num_warmup=50, num_samples=num_samples, progress_bar=False)
        mcmc.run(jax.random.PRNGKey(0), Y)
        return mcmc

    whole, resumed = run(40).get_samples(), pickle.loads(pickle.dumps(run(20)))
    resumed.num_warmup = 1000  # it must not go back into warm-up
    resumed.post_warmup_state = resumed.last_state
    resumed.run(resumed.last_state.rng_key, Y)
    for name, draws in resumed.get_samples().items():
        np.testing.assert_allclose(draws, whole[name][20:], rtol=1e-4)


@pytest.mark.parametrize(
    "chain_method", ["sequential", pytest.param("vectorized", marks=slow), pytest.param("parallel", marks=slow)]
)
def test_full_slots_stop_the_run(chain_method):
    kernel = bd.GibbsNUTS(lambda: observe(sample_features(alpha=5.0, capacity=2), noise_scale=0.1))
    options = {"num_chains": 1 if chain_method == "sequential" else 2, "chain_method": chain_method}
    mcmc = MCMC(kernel, num_warmup=20, num_samples=20, progress_bar=False, **options)
    with pytest.raises(Exception, match=r"'features' filled all 2 of its feature slots"):
        mcmc.run(jax.random.key(0))
        jax.block_until_ready(mcmc.get_samples())


@slow
def test_two_allocations_with_scopes_a_scan_and_no_baseline_in_float64():
    def part():
        features = sample_features(capacity=40)
        with features.plate():
            return features.allocation() @ numpyro.sample("effect", dist.Gamma(2, 1))

    def drift(previous, _):
        value = numpyro.sample("drift", dist.LogNormal(jnp.log(previous), 0.1))
        return value, value

    def model(y):
        rate = sum(numpyro.handlers.scope(part, name, divider="_")() for name in "ab")
        exposure = control_flow.scan(drift, jnp.array(1.0), None, length=SIZE)[1]
        numpyro.sample("y", dist.Poisson(numpyro.deterministic("rate", exposure[:, None] * rate)), obs=y)

    with jax.enable_x64():
        mcmc = MCMC(bd.GibbsNUTS(model), num_warmup=200, num_samples=400, progress_bar=False, jit_model_args=True)
        mcmc.run(jax.random.key(0), COUNTS)
    draws = jax.tree.map(np.asarray, mcmc.get_samples())
    assert set(mcmc.last_state.curvatures) == {"a_effect", "b_effect"}
    assert (draws["rate"][:, COUNTS > 0] > 0).all() and abs(draws["rate"].mean() - COUNTS.mean()) < 0.4
    assert abs(np.diff(np.log(draws["drift"])).std() - 0.1) < 0.02


@slow
def test_planted_counts_are_recovered():
    panel = bd.planted_panel(1, (16, 100, 1), num_features=5)
    y = np.random.default_rng(0).poisson(0.3 + np.einsum("kt,kn,k->tn", panel.alive, panel.members, [18, 6, 15, 9, 12]))

    def model():
        alpha, birth_rate = (numpyro.sample(name, dist.Exponential(1)) for name in ("alpha", "birth_rate"))
        prior = bd.BDFP(alpha, birth_rate, np.arange(16), 100, capacity=32)
        features = prior.unpack(numpyro.sample("features", prior))
        with features.plate():
            effect = numpyro.sample("effect", dist.Gamma(3, 0.3))
        numpyro.sample("y", dist.Poisson(0.3 + features.allocation() @ effect), obs=y)

    mcmc = MCMC(bd.GibbsNUTS(model), num_warmup=500, num_samples=100, progress_bar=False)
    mcmc.run(jax.random.key(0))
    features = bd.Features(mcmc.get_samples()["features"][-1], 16, 100)
    assert (panel.jaccard(np.asarray(features.members), np.asarray(features.alive)).max(1) > 0.8).all()
    assert mcmc.last_state.num_divergences == 0


def test_another_allocation_conditions_on_the_fast_paths_loadings():
    """Integrating them out there would leave them stale for NUTS."""

    def model():
        features, other = sample_features(), sample_features("other")
        observe(features, mean=other.allocation().sum(-1, keepdims=True))

    model = BoundModel(model, (), {})
    values = model.start(jax.random.key(0), numpyro.infer.init_to_uniform)[0]
    loadings = find_route(model, "features", values).fast_path.blank_latents(model.trace(values))
    other = AllocationBlock(model, "other", find_route(model, "other", values), values)
    owners = jax.eval_shape(other.start, loadings).owners
    assert list(loadings) == ["y"] and owners.size > SIZE * Y.shape[2]  # a term for each series, not one in all


@pytest.mark.slow
def test_arviz_converts_a_model_with_sites_for_each_slot():
    def model():
        prior = bd.BDFP(0.5, 0.1, np.arange(3), 4, capacity=16)
        features = prior.unpack(numpyro.sample("features", prior))
        with features.plate():
            effect = numpyro.sample("effect", dist.Gamma(4, 1))
        numpyro.sample("y", dist.Poisson(0.2 + features.allocation() @ effect), obs=np.ones((3, 4)))

    mcmc = numpyro.infer.MCMC(bd.GibbsNUTS(model), num_warmup=2, num_samples=4, progress_bar=False)
    mcmc.run(jax.random.key(0))
    assert az.from_numpyro(mcmc).posterior["effect"].dims == ("chain", "draw", "slot")
