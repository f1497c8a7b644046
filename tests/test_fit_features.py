"""`fit_features`. Most tests share one shape and length of warm-up, and so one compilation."""

import arviz as az
import jax
import numpy as np
import pytest
import xarray as xr
from numpyro import distributions as dist
from scipy import special, stats

import bdfpjax as bd
from bdfpjax.fit import convergence, feature_chain, panel_chain, panel_model
from bdfpjax.fit.arguments import log_normal_prior
from benchmarks import panels, recovery
from benchmarks.compiling import compilations
from tests import oracle
from tests.results import awkward_names, check_export, check_in_browser, check_pointwise, check_saving

PANEL = bd.planted_panel(3, (12, 60, 3), num_features=3, noise_scale=0.3)
TIMES = np.cumsum(np.random.default_rng(0).uniform(0.5, 2, 12))
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::bdfpjax.ConvergenceWarning")  # most of these fits are short


def quick_fit(y, times=TIMES, **options):
    return bd.fit_features(
        y, times, **{"num_warmup": 200, "num_samples": 100, "num_chains": 2, "progress_bar": False} | options
    )


def overlaps(fit):
    found = fit.features()
    return PANEL.jaccard(found.membership.values > 0.5, found.alive.values > 0.5)


def assert_recovered_up_to_levels(fit):
    """Beside free levels, a feature alive at one end of the series is the same as its opposite at the other times."""
    found = fit.features().sortby("time")
    match = np.abs(PANEL.members[:, None] - found.membership.values).sum(2).argmin(1)
    error = np.abs(found.membership.values[match] - PANEL.members)
    # The first two features all but cancel, so the data leave the objects that hold both in doubt.
    assert error[:, ~PANEL.members[:2].all(0)].max() < 0.5 and error.max() < 0.99
    same_times = (found.alive.values[match] > 0.5) == PANEL.alive
    assert (same_times.all(1) | ~same_times.any(1)).all()


def rmse(predicted, truth):
    return np.sqrt(np.mean((predicted - truth) ** 2))


@pytest.fixture(scope="module")
def fit():
    return quick_fit(PANEL.y)


def test_features_are_recovered(fit):
    found, overlap = fit.features(), overlaps(fit)
    assert found.membership.dims == ("feature", "object") and found.alive.dims == ("feature", "time")
    np.testing.assert_array_equal(found.time, TIMES)
    assert (overlap.max(1) > 0.9).all() and not fit.has_trends
    np.testing.assert_allclose(found.loading[overlap.argmax(1)], PANEL.loadings, atol=0.2)
    assert rmse(fit.predict(), PANEL.signal) < 0.1


def test_idata_summary_and_plot(fit, tmp_path):
    posterior = fit.idata.posterior
    assert posterior["noise_scale"].shape == (2, 100, 3) and (posterior["alpha"][0] != posterior["alpha"][1]).any()
    assert {"alpha", "birth_rate", "num_features"} <= set(az.summary(fit.idata).index) == set(fit.summary().index)
    np.testing.assert_allclose(posterior["noise_scale"].mean(["chain", "draw"]), 0.3, rtol=0.15)
    assert len(fit.plot().axes) == 5 and "12 x 60 x 3" in repr(fit)
    fit.idata.to_netcdf(tmp_path / "fit.nc")


def test_intervals_and_scores_are_calibrated(fit):
    fresh = PANEL.signal + 0.3 * np.random.default_rng(1).normal(size=PANEL.y.shape)
    lower, upper = fit.predict_interval(prob=0.9)
    assert np.mean((lower < fresh) & (fresh < upper)) == pytest.approx(0.9, abs=0.03)
    assert fit.score(fresh) / fresh.size == pytest.approx(
        stats.norm(0, 0.3).logpdf(fresh - PANEL.signal).mean(), abs=0.06
    )
    np.testing.assert_array_equal(fit.predict(TIMES[[5, 2]]), fit.predict()[[5, 2]])
    assert np.mean(np.diff(fit.predict_interval(TIMES[-1] + 50, 0.9), axis=0)) > 1.2 * np.mean(upper - lower)


def test_the_same_seed_gives_the_same_fit_and_new_masks_compile_nothing(fit):
    with compilations() as compiled:
        same = quick_fit(PANEL.y)
        other = quick_fit(np.ma.masked_where(np.random.default_rng(0).random(PANEL.y.shape) < 0.1, PANEL.y), seed=1)
    np.testing.assert_array_equal(same.predict(), fit.predict())
    assert rmse(other.predict(), PANEL.signal) < 0.15 and compiled.programs == []


@pytest.mark.slow
def test_the_score_of_hidden_entries_is_calibrated_when_trends_are_far_less_certain_than_the_noise():
    walks = np.cumsum(np.random.default_rng(0).normal(size=(60, 12, 1)), 0)
    hidden = (np.arange(60) % 5 == 2)[:, None, None]
    only_trends = {"trends": True, "noise_scale": 0.003, "alpha": 1e-6, "loading_scale": 1e-3}  # as in the reference
    fit = quick_fit(np.where(hidden, np.nan, walks), np.arange(60), **only_trends)
    bridge = stats.norm((np.roll(walks, 1, 0) + np.roll(walks, -1, 0)) / 2, 0.5**0.5).logpdf(walks)[hidden[:, 0, 0]]
    assert fit.score(np.where(hidden, walks, np.nan)) / bridge.size > bridge.mean() - 0.3


def test_units_levels_and_the_order_of_times_do_not_matter():
    rng, scale = np.random.default_rng(0), np.array([1e-6, 1.0, 1e7])
    levels, order = 1e4 + 20 * rng.normal(size=(60, 1)) + rng.normal(size=(60, 3)), rng.permutation(12)
    fit = quick_fit((scale * (PANEL.y + levels))[order], 1.8e9 + 3600 * TIMES[order])
    assert rmse(fit.predict() / scale, (PANEL.signal + levels)[order]) < 0.15
    np.testing.assert_allclose(fit.idata.posterior["noise_scale"].mean(["chain", "draw"]) / scale, 0.3, rtol=0.15)
    assert_recovered_up_to_levels(fit)


def test_graded_variation_gets_trends():
    rng = np.random.default_rng(0)

    def signal(times, amounts=rng.normal(size=(2, 60))):  # noqa: B008
        return np.stack([np.sin(times / 3), np.cos(times / 4)], 1) @ amounts

    truth, between = signal(TIMES)[..., None] * [1, 2, -1], (TIMES[1:] + TIMES[:-1]) / 2
    fit = quick_fit(truth + PANEL.y - PANEL.signal)
    assert fit.has_trends and rmse(fit.predict(), truth) < 0.15
    assert rmse(fit.predict(between), signal(between)[..., None] * [1, 2, -1]) < 0.2


@slow
def test_awkward_panels():
    y = PANEL.y.copy()
    y[:, :, 1], y[:, :, 2], y[4], y[:, 0], y[:, 1:20, 0] = 7.0, np.nan, np.nan, np.nan, 0.0
    predicted = quick_fit(y).predict()
    assert np.isfinite(predicted).all()
    np.testing.assert_allclose(predicted[:, 1:, 1], 7.0, atol=0.05)
    assert rmse(predicted[:, 20:, 0], PANEL.signal[:, 20:, 0]) < 0.4


@slow
def test_variables_that_never_change_hide_no_features(tmp_path):
    still = np.zeros((12, 60, 6)) + np.array([0, 0, 7, -1e4, 0, 0])
    still[..., 4:] = np.random.default_rng(0).normal(50, 10, (60, 2))
    y = np.concatenate([PANEL.y, still], 2)
    y[:, 0, -1], y[3, :, 3:] = np.nan, np.nan
    fit = quick_fit(y, trends=False)
    assert_recovered_up_to_levels(fit)
    np.testing.assert_allclose(fit.idata.posterior["noise_scale"].values.mean((0, 1))[:3], 0.3, rtol=0.1)
    np.testing.assert_allclose(fit.predict()[:, 1:, 3:], still[:, 1:], rtol=1e-5, atol=1e-4)
    lower, upper = (each[0, :2, -1] for each in fit.predict_interval())
    assert 30 < upper[0] - lower[0] < 50 and upper[1] - lower[1] < 0.01
    assert fit.to_arviz().log_likelihood["y"].shape[-1] == np.isfinite(PANEL.y).sum()
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(bd.load(tmp_path / "fit.nc").predict([99.0]), fit.predict([99.0]))


@slow
def test_noise_free_data():
    fit = quick_fit(np.where(np.isnan(PANEL.y), np.nan, PANEL.signal))
    assert_recovered_up_to_levels(fit)
    assert rmse(fit.predict(), PANEL.signal) < 0.05


def test_chains_that_disagree_go_on_and_then_say_so(monkeypatch):
    monkeypatch.setattr(convergence, "MIN_EFFECTIVE_DRAWS", 10**6)
    monkeypatch.setattr("bdfpjax.fit.features.FIRST_SAMPLES", 40)
    with pytest.warns(bd.ConvergenceWarning, match="Not converged after 100 draws"):
        extended = quick_fit(PANEL.y, num_samples=None, max_samples=100)
    np.testing.assert_array_equal(extended.predict(), quick_fit(PANEL.y).predict())
    assert not extended.convergence and "NOT converged" in repr(extended)


def test_saving_resuming_and_exporting(fit, tmp_path):
    loaded = check_saving(quick_fit(PANEL.y, num_samples=50), fit, tmp_path)
    xr.testing.assert_identical(loaded.features(), fit.features())
    xr.testing.assert_identical(loaded.lifetimes(), fit.lifetimes())
    np.testing.assert_array_equal(loaded.predict([100.0]), fit.predict([100.0]))
    assert list(check_export(loaded, tmp_path)["features"].feature) == list(fit.features().feature)


def test_births_and_deaths_lie_in_their_gaps(fit):
    ends, match = fit.lifetimes(), overlaps(fit).argmax(1)
    assert ends.birth.dims == ("chain", "draw", "feature")
    edges = np.r_[-np.inf, TIMES, np.inf]
    for name, gaps in [("birth", PANEL.alive.argmax(1)), ("death", 12 - PANEL.alive[:, ::-1].argmax(1))]:
        draws = ends[name].values[..., match]
        assert np.mean((edges[gaps] < draws) & (draws < edges[gaps + 1])) > 0.95
    np.testing.assert_allclose(ends.lifetime, ends.death - ends.birth)


def test_loo_leaves_out_missing_entries_and_prefers_the_right_noise(fit):
    idata = check_pointwise(fit, np.isfinite(PANEL.y).sum())
    fresh = PANEL.signal + 0.3 * np.random.default_rng(1).normal(size=PANEL.y.shape)
    assert idata.log_likelihood["y"].mean() == pytest.approx(fit.score(fresh) / fresh.size, abs=0.08)
    assert (idata.posterior_predictive["y"] - idata.observed_data["y"]).std() == pytest.approx(0.3 * 2**0.5, rel=0.1)
    too_noisy = dist.TransformedDistribution(
        log_normal_prior(np.ones(3), 0.01),
        fit._run.job.data.hyperparameters["noise_scale"].transforms[-1],
        validate_args=False,
    )
    assert (
        az.compare({"wrong": quick_fit(PANEL.y, noise_scale=too_noisy).to_arviz(), "right": idata}).index[0] == "right"
    )


def test_names_units_and_dates_carry_through(tmp_path):
    dates, names = np.datetime64("2024-03-01") + np.round(TIMES * 24).astype("timedelta64[h]"), awkward_names(60)
    coords = {"gene": names, "day": dates, "assay": ["<i>a</i>", "=b", "$c^$"]}
    y = xr.DataArray(PANEL.y.swapaxes(0, 1), coords, tuple(coords), attrs={"units": "mM"})
    fit = quick_fit(y, None)
    found, predicted = fit.features(), fit.predict()
    assert (
        predicted.dims == y.dims and predicted.units == found.loading.units == "mM" and (predicted.day == y.day).all()
    )
    assert list(found.object) == names and list(fit.idata.posterior["channel"]) == coords["assay"]
    assert rmse(predicted.values.swapaxes(0, 1), PANEL.signal) < 0.1 and fit.lifetimes().lifetime.units == "days"
    assert fit.predict(["2024-04-01"]).day == np.datetime64("2024-04-01") and fit.lifetimes().birth.dtype.kind == "M"
    assert fit.score(y[::-1].T) == fit.score(y)
    fit.save(tmp_path / "fit.nc")
    xr.testing.assert_identical(bd.load(tmp_path / "fit.nc").predict(), predicted)
    assert {"<b>x</b>", "'=1+1"} <= set(check_export(fit, tmp_path)["membership"].object)
    check_in_browser(tmp_path / "report.html", len(fit.plot_kinds), "noise_scale[<i>a</i>]")


def test_pure_noise_has_no_features(tmp_path):
    fit = quick_fit(PANEL.y - PANEL.signal)
    assert fit.features().sizes["feature"] == 0 and fit.plot().texts
    assert np.abs(fit.predict([TIMES[-1] + 1])).max() < 0.3 and check_export(fit, tmp_path)["features"].empty


@pytest.mark.slow
def test_nothing_observed_gives_the_prior():
    prior = dist.Gamma(np.array(10, np.float32), np.array(50, np.float32), validate_args=False)
    alpha = quick_fit(np.full(PANEL.y.shape, np.nan), alpha=prior, num_samples=1500).idata.posterior["alpha"].values
    assert abs(alpha.mean() - prior.mean) < 4 * az.mcse(alpha) < np.sqrt(prior.variance) / 2


@slow
def test_slots_grow_and_no_draw_from_before_an_overflow_is_kept(monkeypatch):
    monkeypatch.setattr(feature_chain, "GROW_AT", np.inf)
    monkeypatch.setattr(panel_chain.PanelChain, "grow_by", 16)
    fit = quick_fit(PANEL.y, capacity=2, trends=False, num_samples=300)
    counts = fit.idata.posterior["num_features"].values
    assert counts.shape == (2, 300) and np.median(counts) >= 3 and (counts > 2).mean() > 0.9


@slow
def test_the_ibp_on_a_panel_without_a_variable_axis():
    fit = quick_fit(PANEL.y[..., 0], None, prior="ibp", capacity=8, noise_scale=0.3, alpha=dist.Exponential(1.0))
    assert fit.predict().shape == fit.predict_interval()[0].shape == (12, 60) and not fit.has_trends
    assert "birth_rate" not in fit.idata.posterior and np.allclose(fit.idata.posterior["noise_scale"], 0.3)
    assert (fit.features().alive.sum("time") == 1).all() and fit.idata.posterior["num_features"].max() > 8
    assert np.isfinite(fit.score(PANEL.y[:2, :, 0], [0.5, 13]))


@slow
@pytest.mark.parametrize("prior", ["bdfp", "bep"])
def test_the_papers_model_predicts_new_times_as_importance_sampling_does(prior, monkeypatch):
    monkeypatch.setattr(feature_chain, "MAX_SNAPSHOTS", 10**4)
    times, seen = np.array([0.0, 0.6, 1.1, 1.8, 2.5]), np.array([1, 3])
    y = np.full((5, 3), np.nan)
    y[seen] = [[2.1, 1.6, 0.1], [np.nan, -0.3, -1.7]]
    _, allocations = oracle.prior_draws(prior, tuple(times))
    log_weights, means, variances = oracle.gaussian_posterior(allocations, y, np.full(len(allocations), 0.6))
    fresh = np.random.default_rng(0).normal(size=y.size)
    log_densities = stats.norm(means, np.sqrt(variances + 0.6**2)).logpdf(fresh)

    options = {"birth_rate": oracle.BIRTH_RATE, "truncation": oracle.TRUNCATION if prior == "bep" else None}
    options |= {"alpha": dist.Uniform(*oracle.ALPHA_RANGE), "noise_scale": 0.6, "capacity": 32, "num_samples": 5000}
    fit = quick_fit(y[seen], times[seen], prior=prior, preset="paper", **options)
    # Each allowance is four standard errors: the reference's, and the fit's with a fifth of its draws effective.
    mean, error = oracle.weighted_mean(log_weights, means)
    assert (np.abs(fit.predict(times).ravel() - mean) < 4 * np.hypot(error, 0.8 / np.sqrt(2000))).all()
    expected = special.logsumexp(log_weights[:, None] + log_densities, 0) - special.logsumexp(log_weights)
    assert fit.score(fresh.reshape(y.shape), times) == pytest.approx(expected.sum(), abs=4 * np.sqrt(y.size / 2000))


@slow
def test_planted_panels_under_default_settings():
    results = [
        recovery.assess(panel, bd.fit_features(panel.y, progress_bar=False))
        for panel in map(bd.planted_panel, range(8))
    ]
    recovered, surplus, r_hat = np.transpose(results)
    assert recovered.mean() >= 9.5 and surplus.max() <= 1 and r_hat.max() <= 1.05, results


@slow
@pytest.mark.skipif(not panels.FOLDER.is_dir(), reason="BDFPJAX_DATA does not name the data folder")
@pytest.mark.parametrize("name", ["circadian_liver", "yeast_cdc15", "chipseq_five_cells"])
@pytest.mark.end_to_end
def test_real_panels_beat_other_tools(name):
    y, times = panels.PANELS[name]()
    options = {"num_chains": 2, "num_samples": 300, "progress_bar": False}
    others = panels.other_tools(panels.hide(y), times)
    if name == "circadian_liver":  # on the longer panels the IBP takes too long for a test
        others["ibp"] = bd.fit_features(panels.hide(y), times, prior="ibp", **options).predict()
    ours = panels.held_out_rmse(bd.fit_features(panels.hide(y), times, **options).predict(), y)
    assert ours < min(panels.held_out_rmse(predicted, y) for predicted in others.values())


def with_entry(value):
    y = PANEL.y.copy()
    y[3, 7, 1] = value
    return y


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": with_entry(-np.inf)}, r"y\[3, 7, 1\] is -inf"),
        ({"y": np.zeros(12)}, r"y\[time, object, variable\]"),
        ({"y": PANEL.y.astype(str)}, "real numbers"),
        ({"y": [[1, 2], [3]]}, "unequal length"),
        ({"y": np.array([[1, None], [3, "x"]], object)}, r"y\[1, 1\] is x"),
        ({"times": TIMES[:5]}, "12 times"),
        ({"times": np.minimum(np.arange(12), 10)}, r"times\[11\] repeats times\[10\]"),
        ({"times": np.append(TIMES[:-1], np.nan)}, r"times\[11\] is nan"),
        ({"prior": "dp"}, "prior must be"),
        ({"prior": "bep"}, "needs truncation"),
        ({"truncation": 5}, "need prior='bep'"),
        ({"prior": "bep", "truncation": 5, "stationary": False, "times": TIMES - 5}, "negative"),
        ({"prior": "ibp", "birth_rate": 1.0}, "no birth_rate"),
        ({"preset": "paper", "trends": True}, "no trends"),
        ({"alpha": 0}, "alpha must be positive"),
        ({"noise_scale": [1, 2]}, "each of the 3 variables"),
        ({"birth_rate": dist.Normal()}, "positive numbers"),
        ({"num_samples": 0}, "num_samples"),
    ],
)
def test_bad_input_is_named_before_anything_compiles(options, message, monkeypatch):
    monkeypatch.delattr(panel_model.PanelModel, "start")
    with pytest.raises(ValueError, match=message):
        quick_fit(**{"y": PANEL.y} | options)


@slow
def test_extreme_units_use_float64_without_changing_the_setting():
    fit = quick_fit(1e-30 * PANEL.y, trends=False)
    assert rmse(1e30 * fit.predict(), PANEL.signal) < 0.1 and not jax.config.jax_enable_x64
