"""`method="svi"`, and the likelihoods under NumPyro's own SVI."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from numpyro import distributions as dist
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_value
from scipy import stats
from scipy.special import softmax

import bdfpjax as bd
from bdfpjax.features.object_moves import draw_members, with_members
from bdfpjax.fit.hmm_input import SequenceInput
from bdfpjax.fit.hmm_svi import _rare_first
from bdfpjax.infer.mean_field import Ascent, pace
from benchmarks.panels import hide
from benchmarks.sequences import planted_hmm, split
from tests.results import check_export

pytestmark = pytest.mark.filterwarnings("ignore::bdfpjax.ConvergenceWarning")
slow, QUIET = pytest.mark.slow, {"progress_bar": False}


def test_the_ascent_finds_normal_posteriors_of_any_scale_from_minibatches():
    scales = np.array([1e-2, 1, 30])
    y = jnp.asarray(scales * np.random.default_rng(0).normal(0.05, 1, (10_000, 3)))

    def step(number, ascent):
        batch = jax.lax.dynamic_slice_in_dim(y, 500 * (number % 20), 500)
        log_joint = lambda values: (20 * dist.Normal(values["x"], scales).log_prob(batch).sum(), None)  # noqa: E731
        return ascent.step(jax.random.key(number), log_joint, pace(number, 600))[0]

    law = jax.lax.fori_loop(0, 600, step, Ascent.start({"x": jnp.zeros(3)})).law
    assert (np.abs(law.loc["x"] - y.mean(0)) < scales / 100).all()
    np.testing.assert_allclose(np.exp(law.log_scale["x"]), scales / 100, rtol=0.3)


def membership_p_value(bias):
    """Of three features, two of which overlap, for many copies of one object; against enumeration."""
    spans, loadings = np.array([[0, 2], [0, 0], [1, 3], [3, 4]], "i4"), jnp.array([[1.0], [9], [-0.8], [0.7]])
    series, log_odds = np.array([0.9, 0.3, np.nan, 0.2]), jnp.array([-0.5, 0, 0.4, -1])
    y, choices = np.tile(series[:, None, None], (1, 4000, 1)), (np.arange(16)[:, None] >> np.arange(4)) & 1

    def step(number, members):
        likelihood = bd.LinearGaussian(with_members(spans, members, 4), 0.6, level_scale=0.5)
        return draw_members(jax.random.key(number), likelihood, y, loadings, log_odds + bias).members

    drawn = np.asarray(jax.lax.fori_loop(0, 5, step, jnp.zeros((4, 4000), bool)))
    possible, seen = choices[:, 1] == 0, ~np.isnan(series)
    means = (choices * loadings.T) @ ((spans[:, :1] <= np.arange(4)) & (np.arange(4) < spans[:, 1:]))
    logs = stats.multivariate_normal(series[seen], 0.36 * np.eye(3) + 0.25).logpdf(means[:, seen]) + choices @ log_odds
    counts = np.bincount(2 ** np.arange(4) @ drawn, minlength=16)
    return stats.chisquare(counts[possible], 4000 * softmax(np.asarray(logs, float)[possible])).pvalue


def test_each_objects_memberships_have_their_exact_law():
    assert membership_p_value(0) > 1e-3 > membership_p_value(0.2)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [False, True])
def test_the_marginal_likelihoods_work_under_numpyros_svi(hidden):
    rng = np.random.default_rng(0)
    path = np.cumsum(rng.random(2000) < 0.1) % 2

    def model():
        prior, family = bd.SHGP(2.0, 1.0, 2), bd.GaussianEmissions(2)
        chain = prior.unpack(numpyro.sample("weights", prior))
        numpyro.deterministic("matrix", chain.matrix)
        if hidden:
            emissions = family.unpack(numpyro.sample("emissions", family))
            numpyro.sample("y", bd.HiddenMarkov(chain, emissions, len(path)), obs=y)
        else:
            numpyro.sample("y", bd.MarkovChain(chain, len(path)), obs=path)

    y, start = (
        path + rng.normal(0, 0.3, len(path)),
        {"weights": jnp.zeros(5), "emissions": jnp.array([[-1.0, 0], [2, 0]])},
    )
    guide = autoguide.AutoNormal(model, init_loc_fn=init_to_value(values=start))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, 800))
    fitted = SVI(model, guide, optimiser, Trace_ELBO()).run(jax.random.key(0), 800, progress_bar=False)
    matrix = bd.SHGP(2.0, 1.0, 2).unpack(guide.median(fitted.params)["weights"]).matrix
    np.testing.assert_allclose(matrix, [[0.9, 0.1], [0.1, 0.9]], atol=0.02)


@slow
def test_a_variational_hmm_agrees_with_the_mcmc_that_it_starts(tmp_path):
    y, options, path = planted_hmm(5, "gaussian", 4, 60_000)
    (train, test), settings = split(y), QUIET | {"num_chains": 2, "num_warmup": 150, "num_samples": 200}
    train[1000:1010] = np.nan
    bd.fit_hmm(np.split(train, [30_001]), **options, **settings, method="svi", checkpoint=tmp_path / "fit.nc")
    fit = bd.load(tmp_path / "fit.nc")
    assert fit.approximate and not fit.convergence and "APPROXIMATE" in repr(fit)
    assert fit.idata.posterior.attrs["method"] == "svi" and fit.idata.posterior.sizes["draw"] == 200
    states = np.concatenate(fit.states())
    assert (
        np.array([np.bincount(states[path[: len(train)] == k]).argmax() for k in range(4)])[path[: len(train)]]
        == states
    ).mean() > 0.99

    exact = fit.resume(200, **QUIET)
    assert not exact.approximate and fit.score(test) == pytest.approx(exact.score(test), rel=0.001)
    for quantity in (lambda each: each.timescales(1), lambda each: each.emissions()["mean"][:, :, :4]):
        ours, theirs = (quantity(each).quantile([0.16, 0.5, 0.84], ("chain", "draw")).values for each in (fit, exact))
        width = theirs[2] - theirs[0]
        assert (abs(ours[1] - theirs[1]) < width).all() and (abs(np.log((ours[2] - ours[0]) / width)) < 0.5).all()


@slow
@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("emission", "prior"), [("correlated", "hgp"), ("negative_binomial", "shgp"), ("multinomial", "hdp")]
)
def test_other_emissions_and_priors(emission, prior):
    y, options, path = planted_hmm(5, emission, 3, 25_000)
    fit = bd.fit_hmm(y, **options, prior=prior, truncation=8, method="svi", num_warmup=150, num_samples=20, **QUIET)
    assert sum(np.bincount(fit.states()[path == state]).max() for state in range(3)) > 0.97 * len(path)


def test_the_search_prefers_a_rare_symbol_and_a_rare_rate():
    rng, first = np.random.default_rng(0), np.arange(400) * 256
    symbols, depth = 2 * rng.integers(0, 40, 102_400), np.where(np.arange(102_400) < 51_200, 1.0, 20.0)
    counts = rng.poisson(30 * depth)
    symbols[25_600:25_610], counts[25_600:25_610] = 41, 600
    for y, emission, size_factors in [(symbols, "categorical", None), (counts, "poisson", depth)]:
        given = SequenceInput.read("y", y, emission, size_factors, None)
        assert all(25_600 in _rare_first(given, seed, first)[:80] for seed in range(10))


@slow
def test_a_state_that_is_seen_once_in_a_long_series_is_found():
    level = np.arange(300_000) // 50 % 2
    level[201_234:201_294] = 3
    y = np.random.default_rng(0).normal(level, 0.2)
    y[20_000:120_000] = np.nan
    fit = bd.fit_hmm(y, truncation=6, method="svi", num_warmup=150, num_samples=20, num_chains=1, **QUIET)
    state = fit.states()[201_260]
    assert ((fit.states() == state) == (level == 3)).all()
    mean, error = fit.emissions()["mean"].sel(state=state), 0.2 / np.sqrt(60)
    assert abs(mean.mean() - y[level == 3].mean()) < error and error / 2 < mean.std() < 2 * error


@slow
def test_short_sequences_that_start_in_a_state_of_their_own(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    y = list(rng.normal(3.0 * (np.arange(10) == 0), 1, (2500, 10)))
    settings = QUIET | {"num_warmup": 100, "num_samples": 20, "num_chains": 1}
    fit = bd.fit_hmm(y, prior="hgp", truncation=4, method="svi", **settings)
    assert np.mean([each[0] for each in fit.predict()]) == pytest.approx(3, abs=0.15)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("bdfpjax.fit.hmm.HMMJob.new_chain", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit.resume(checkpoint=tmp_path / "fit.nc", **QUIET)
    kept = bd.load(tmp_path / "fit.nc")
    assert kept.approximate and not kept.finished and kept.summary().equals(fit.summary())


@slow
def test_a_variational_panel_finds_the_features_in_objects_that_it_did_not_search(tmp_path):
    panel = bd.planted_panel(3, (16, 700, 4), 6)
    fit = bd.fit_features(panel.y, method="svi", num_chains=2, num_samples=50, **QUIET)
    fit.save(tmp_path / "fit.nc")
    fit = bd.load(tmp_path / "fit.nc")
    found = fit.features()
    assert (panel.jaccard(found.membership.values > 0.5, found.alive.values > 0.5).max(1) > 0.9).all()
    assert "Approximate" in str(fit.convergence) and len(check_export(fit, tmp_path)["features"]) == 6
    assert np.isfinite(fit.to_arviz(8).log_likelihood["y"]).all()

    exact, fresh = fit.resume(100, **QUIET), np.random.default_rng(0).normal(panel.signal, 0.5)
    assert not exact.approximate and fit.score(fresh) == pytest.approx(exact.score(fresh), rel=0.01)
    ours, theirs = (each.idata.posterior["noise_scale"] for each in (fit, exact))
    np.testing.assert_allclose(ours.mean(("chain", "draw")), theirs.mean(("chain", "draw")), rtol=0.02)


@slow
def test_a_feature_that_most_minibatches_miss_keeps_its_loadings():
    panel, searched = bd.planted_panel(3, (10, 6000, 2), 2, missing=0), np.random.default_rng(0).permutation(6000)[:2]
    y = panel.y.copy()
    y[2:7, searched] += [6, -5]
    fit = bd.fit_features(y, method="svi", trends=False, num_chains=1, num_samples=40, num_warmup=200, **QUIET)
    assert abs((fit.predict() - y)[2:7, searched].mean((0, 1))).max() < 0.5 / np.sqrt(10)


@slow
@pytest.mark.end_to_end
def test_a_variational_panel_follows_trends_and_levels():
    rng, wave = np.random.default_rng(0), np.sin(np.arange(12)[:, None, None] / 2 + np.arange(3))
    signal = wave * rng.normal(size=(600, 1)) + 3 * rng.normal(size=(600, 3))
    y = hide(signal + 0.2 * rng.normal(size=signal.shape))
    fit = bd.fit_features(y, method="svi", num_chains=1, num_samples=50, num_warmup=200, **QUIET)
    for each in (fit, fit.resume(20, **QUIET)):
        assert each.has_trends and np.sqrt(np.mean((each.predict() - signal)[np.isnan(y)] ** 2)) < 0.11


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="method must be one of 'mcmc', 'svi'"):
        bd.fit_hmm([1.0, 2.0], method="vi")
