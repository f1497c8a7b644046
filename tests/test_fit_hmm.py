"""`fit_hmm` as a user meets it."""

import re
from dataclasses import replace

import arviz as az
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import bdfpjax as bd
from bdfpjax.fit.markov_model import MarkovData
from bdfpjax.fit.markov_options import MarkovOptions
from benchmarks import sequences
from tests.geweke import Z_LIMIT
from tests.markov_oracle import draw_chains, forward
from tests.results import check_pointwise, check_saving

RNG = np.random.default_rng(0)
WEIGHTS, LEVELS = np.array([[40, 2, 0], [2, 30, 1], [0, 1, 20.0]]), np.array([-1.0, 0.5, 2.0])
PATH = sequences.simulate(RNG, WEIGHTS, 2000)
Y = np.where(RNG.random(2000) < 0.1, np.nan, LEVELS[PATH] + 0.2 * RNG.normal(size=2000))
slow = pytest.mark.slow


def quick_fit(y, **options):
    return bd.fit_hmm(y, **{"num_samples": 200, "progress_bar": False} | options)


@pytest.fixture(scope="module")
def fit():
    return quick_fit(Y, time_step=0.1)


def test_four_chains_are_aligned_on_three_levels(fit, tmp_path):
    assert (fit.states() == PATH).mean() > 0.98 and (fit.idata.posterior.num_states.median("draw") == 3).all()
    emissions, matrix = fit.emissions().isel(state=range(3), channel=0), fit.transition_matrix()
    np.testing.assert_allclose(emissions["mean"].mean("draw"), np.tile(LEVELS, (4, 1)), atol=0.04)
    np.testing.assert_allclose(emissions["scale"].mean("draw"), 0.2, atol=0.03)
    truth = WEIGHTS / WEIGHTS.sum(1, keepdims=True)
    np.testing.assert_allclose(matrix[..., :3, :3].mean("draw"), np.tile(truth, (4, 1, 1)), atol=0.03)
    flux = (fit.stationary_distribution() * matrix).values
    np.testing.assert_allclose(flux, flux.mT, atol=1e-14)
    lower, upper = np.quantile(fit.timescales(1), [0.001, 0.999])
    assert lower < 0.1 * sequences.slowest_timescale(WEIGHTS) < upper
    assert "num_states" in fit.summary().index and "median 3 states" in repr(fit)
    fit.plot().savefig(tmp_path / "hmm.png")


def test_prediction_forecasts_and_intervals(fit):
    assert np.abs(fit.predict() - LEVELS[PATH]).mean() < 0.05
    np.testing.assert_allclose(
        fit.predict([5000]),
        fit.stationary_distribution()[..., :3].mean(("chain", "draw"))
        @ fit.emissions()["mean"][..., :3, 0].mean(("chain", "draw")),
        atol=0.05,
    )
    lower, upper = fit.predict_interval(prob=0.9)
    assert ((lower < Y) & (upper > Y)).sum() / np.isfinite(Y).sum() == pytest.approx(0.9, abs=0.03)


def test_saving_resuming_exporting_and_loo(fit, tmp_path):
    loaded = check_saving(quick_fit(Y, time_step=0.1, num_samples=100), fit, tmp_path)
    assert loaded.emissions().identical(fit.emissions()) and (loaded.states() == fit.states()).all()
    idata = check_pointwise(fit, np.isfinite(Y).sum())
    assert (idata.posterior_predictive["y"] - idata.observed_data["y"]).std() == pytest.approx(0.2 * 2**0.5, rel=0.1)
    assert -0.2 < idata.log_likelihood["y"].mean() < stats.norm(0, 0.2).logpdf(Y - LEVELS[PATH])[np.isfinite(Y)].mean()
    assert (loaded.tables()["steps"].state == fit.states()).all()


def test_a_series_keeps_its_name_and_dates(fit):
    series = pd.Series(Y, pd.date_range("2024-01-01", periods=len(Y), freq="100ms"), name="<b>force</b>")
    named = quick_fit(series)
    assert named.timescales(1).units == "seconds" and list(named.emissions().channel) == [series.name]
    np.testing.assert_array_equal(named.timescales(1), fit.timescales(1))
    assert (named.states().to_series().index == series.index).all() and named.predict().name == series.name
    assert named.score(series[:300]) == fit.score(Y[:300])


@slow
def test_a_long_series_does_not_start_in_every_state():
    y = np.arange(600_000) // 500 % 2 + 0.2 * np.random.default_rng(0).normal(size=600_000)
    fit = quick_fit(y, num_warmup=40, num_samples=10, num_chains=1)
    assert fit.truncation == 20 and fit.idata.posterior.num_states.median() <= 4


@slow
def test_cost_and_storage_follow_the_total_length():
    """Traced and not run: one sequence of a million steps among 500 of a hundred, against one as long as them all."""

    def traced(lengths):
        model = MarkovOptions("shgp", None, "weights", None, None, None, None).model(30, 10)
        model = replace(model, family=bd.PoissonEmissions, family_sizes=(1,), lengths=lengths)
        data = MarkovData(jax.ShapeDtypeStruct((sum(lengths), 1), "float32"), {"alpha0": 1.0, "alpha": 1.0}, {})
        lowered = jax.jit(model.advance).lower(data, jax.eval_shape(model.start, jax.random.key(0), data), 1)
        text, kept = lowered.as_text(), sum(each.size for each in lowered.out_info[1].values())
        largest = max(np.prod(list(map(int, each.split("x")[:-1]))) for each in set(re.findall(r"<((?:\d+x)+)", text)))
        return text.count("\n"), largest, kept

    mixed, single, short = map(traced, [(10**6, *[100] * 500), (1_050_000,), (20_000,)])
    assert mixed[1] == single[1] and mixed[0] < 1.05 * short[0] and mixed[2] < 1.05 * short[2]


def test_units_do_not_matter(fit):
    other = quick_fit(1e6 + 1e-3 * Y)
    assert (other.states() == fit.states()).mean() > 0.99
    new = Y[:300]
    assert other.score(1e6 + 1e-3 * new) - np.isfinite(new).sum() * np.log(1e3) == pytest.approx(
        fit.score(new), abs=0.5
    )


def test_rounded_values_do_not_become_states():
    assert (quick_fit(np.round(Y / 0.2) * 0.2).idata.posterior.num_states.median("draw") == 3).all()


@pytest.mark.parametrize("value", [7.0, np.nan])
def test_data_with_nothing_to_find(value, tmp_path):
    fit = quick_fit(np.full(2000, value))
    assert np.median(fit.idata.posterior.num_states) == 1 and len(fit.summary()) >= 3
    assert np.median(fit.predict()) == pytest.approx(7.0, abs=1e-4) if value == 7 else np.isfinite(fit.predict()).all()
    fit.plot().savefig(tmp_path / "empty.png")


@slow
def test_the_truncation_grows_unless_it_is_given(monkeypatch):
    monkeypatch.setattr("bdfpjax.fit.hmm.STARTING_TRUNCATION", 2)
    grown = quick_fit([Y[:1], Y[1:900], Y[900:]])
    assert grown.truncation >= 4 and (np.concatenate(grown.states()) == PATH).mean() > 0.98
    with pytest.warns(bd.CapacityWarning, match="All 2 states"):
        assert quick_fit([Y[:1], Y[1:900], Y[900:]], truncation=2).truncation == 2


@slow
def test_posterior_matches_importance_sampling():
    y, rng, count = np.array([-1.2, -0.9, 1.5, np.nan, 1.1, -1.0]), np.random.default_rng(0), 1_000_000
    alpha0, alpha = rng.gamma(1, 1, (2, count))
    initial, matrix = draw_chains(rng, "shgp", alpha0, alpha, 3)
    scale = 1 / np.sqrt(rng.gamma(1, 1, (count, 1, 3)))
    loc = scale * rng.normal(size=scale.shape)
    table = np.nan_to_num(stats.norm.pdf(y[:, None], loc, scale), nan=1)
    weight = forward(initial, matrix, table)
    filled = forward(initial, matrix, np.where(np.isnan(y)[:, None], loc, table)).sum() / weight.sum()
    later = weight @ forward(initial, matrix, table[:, 1:3]) / weight.sum()

    fit = bd.fit_hmm(y, preset="paper", truncation=3, num_samples=8000, progress_bar=False)

    for name, theirs in {"alpha0": alpha0, "alpha": alpha}.items():
        ours, mean = fit.idata.posterior[name].values, weight @ theirs / weight.sum()
        error = np.hypot(
            ours.std() / np.sqrt(float(az.ess(ours))), np.linalg.norm(weight * (theirs - mean)) / weight.sum()
        )
        assert abs(ours.mean() - mean) < Z_LIMIT * error
    # These average 100 and 1,000 draws, whose standard deviations are about 0.6 and 0.8.
    assert fit.predict()[3] == pytest.approx(filled, abs=Z_LIMIT * 0.06)
    assert fit.score(y[1:3]) == pytest.approx(np.log(later), abs=Z_LIMIT * 0.026)


@slow
@pytest.mark.parametrize(("emission", "num_states"), [*zip(sequences.EMISSIONS, [10, 4, 8, 5, 6, 3, 7], strict=True)])
def test_planted_states_are_found_by_every_chain(emission, num_states):
    y, options, path = sequences.planted_hmm(100, emission, num_states)
    fit = bd.fit_hmm(y, **options, progress_bar=False)
    assert adjusted_rand_score(path, fit.states()) > 0.95
    assert (abs(fit.idata.posterior.num_states.median("draw") - num_states) <= 1).all()
    assert fit.predict([0, 10_003]).shape == (2, *y.shape[1:]) and "state" in fit.emissions().dims
    jax.clear_caches()


@slow
@pytest.mark.skipif(not sequences.FOLDER.exists(), reason="needs BDFPJAX_DATA")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "by_bic"), [("ion_channel", 0.364), ("rnase_h_force", -0.426), ("chipseq_chr21", -5.333)]
)
@pytest.mark.end_to_end
def test_real_sequences_score_as_well_as_hmmlearn(name, by_bic):
    y, emission = sequences.REAL[name]()
    train, test = sequences.split(y)
    assert quick_fit(train, emission=emission, num_chains=2).score(test) / len(test) >= by_bic


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [Y, np.array([0, np.inf])]}, r"y\[1\]\[1\] is inf"),
        ({"y": [np.ones((5, 2)), np.ones((5, 3))]}, r"y\[1\] has steps of shape \(3,\)"),
        ({"y": np.ones((0, 2))}, "non-empty"),
        ({"y": ["a", "b"]}, "real numbers"),
        ({"y": [1, 2.5], "emission": "poisson"}, r"y\[1\] is 2.5"),
        ({"y": np.array([[1, 0], [0, 2]]), "emission": "bernoulli"}, r"y\[1, 1\] is 2"),
        ({"y": [0, 1, 9], "emission": "categorical", "symbols": [0, 1]}, r"y\[2\] is 9"),
        ({"y": [0, 1], "emission": "multinomial"}, "use 'categorical'"),
        ({"y": [0, 1], "emission": "poisson", "size_factors": [1, 0]}, r"size_factors\[1\] is 0"),
        ({"y": [0, 1], "emission": "poisson", "size_factors": [1, 1, 1]}, "size_factors has shape"),
        ({"y": [Y, Y[:1]], "initial": "stationary"}, "each sequence needs two steps"),
        ({"size_factors": 2}, "needs emission='poisson'"),
        ({"emission": "student"}, "emission must be"),
        ({"covariance": "tied"}, "covariance must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        quick_fit(**{"y": Y} | options)
