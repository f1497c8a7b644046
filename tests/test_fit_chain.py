"""`fit_chain` as a user meets it. Most fits have four states, so that they share one compilation."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

import bdfpjax as bd
from bdfpjax.fit.chain import _listed
from benchmarks import coverage, real_sequences, sequences
from tests.geweke import Z_LIMIT
from tests.markov_oracle import draw_chains
from tests.results import check_export, check_in_browser, check_pointwise, check_saving

WEIGHTS = np.array([[50, 8, 0, 0], [8, 30, 1, 0], [0, 1, 60, 5], [0, 0, 5, 20.0]])
PATH = sequences.simulate(np.random.default_rng(0), WEIGHTS, 30_000)
NAMES = np.array(["unfolded", "<b>x</b>", "folded", "$dry$"])
slow = pytest.mark.slow


def quick_fit(*arguments, **options):
    return bd.fit_chain(*arguments, **{"num_chains": 2, "num_samples": 300, "progress_bar": False} | options)


def holds(draws, truth):
    return np.quantile(draws, 0.001) < truth < np.quantile(draws, 0.999)


@pytest.fixture(scope="module")
def fit():
    return quick_fit(NAMES[PATH], states=NAMES, time_step=0.5)


def test_labels_units_and_detailed_balance(fit):
    matrix, stationary = fit.transition_matrix(), fit.stationary_distribution()
    assert matrix.shape == (2, 300, 4, 4) and list(matrix.to_state) == list(NAMES)
    flux = (stationary * matrix).values
    np.testing.assert_allclose(flux, flux.mT, rtol=1e-9, atol=1e-18)
    np.testing.assert_allclose(matrix.sum("to_state"), 1)
    assert holds(fit.timescales(1), 0.5 * sequences.slowest_timescale(WEIGHTS))
    assert holds(fit.dwell_times().sel(state="folded"), 0.5 * 66 / 6)
    assert fit.summary().loc["slowest_timescale", "r_hat"] < 1.03 and not fit.idata.sample_stats.diverging.any()


def test_saving_resuming_and_loo(fit, tmp_path):
    loaded = check_saving(quick_fit(NAMES[PATH], states=NAMES, time_step=0.5, num_samples=150), fit, tmp_path)
    assert loaded.transition_matrix().identical(fit.transition_matrix()) and fit.convergence
    terms = check_pointwise(fit, len(PATH) - 1).log_likelihood["y"]
    assert terms.mean() == pytest.approx(
        np.log(WEIGHTS[PATH[:-1], PATH[1:]] / WEIGHTS.sum(1)[PATH[:-1]]).mean(), abs=1e-3
    )


@pytest.mark.filterwarnings("ignore::bdfpjax.ConvergenceWarning")
@settings(max_examples=3)
@given(st.permutations(range(4)), st.integers(1, 9))
def test_relabelling_and_padding_change_nothing(fit, order, padding):
    labels = np.array(order) * 10
    other = quick_fit(np.append(labels[PATH], [np.nan] * padding), states=labels, time_step=0.5)
    np.testing.assert_array_equal(other.transition_matrix(), fit.transition_matrix())


def test_an_export_with_an_empty_state_and_one_that_fails(tmp_path):
    fit = quick_fit(NAMES[np.minimum(PATH, 2)], states=NAMES)
    assert check_export(fit, tmp_path)["states"].used.tolist() == [1, 1, 1, 0]
    check_in_browser(tmp_path / "report.html", len(fit.plot_kinds), "<b>x</b>")
    with pytest.raises(OSError):
        fit.export(tmp_path / "report.html")
    assert fit.summary().size and (tmp_path / "report.html").read_text(encoding="utf-8").endswith("</html>\n")


def test_checks_and_the_figure(fit, tmp_path):
    check = fit.chapman_kolmogorov(sets={"open": NAMES[:2], "shut": NAMES[2:]})
    assert (abs(check.observed - check.predicted) < 4 * check.standard_error).all()
    by_lag = fit.timescales_by_lag([1, 5], 1, num_chains=2)
    assert list(by_lag.lag) == [0.5, 2.5] and holds(by_lag.sel(lag=2.5), float(fit.timescales(1).mean()))
    fit.plot().savefig(tmp_path / "chain.png")

    # Lumping two states that are far apart leaves a process that is not Markov.
    lumped = quick_fit(np.where(PATH == 3, 0, PATH), states=range(4)).chapman_kolmogorov([16], {"middle": [1]})
    assert (abs(lumped.observed - lumped.predicted) > 4 * lumped.standard_error).all()


def test_gaps_and_forecasts():
    path = 3.0 * PATH + 1
    path[100] = np.nan
    fit = quick_fit([path, path[:1]])
    matrix = fit.transition_matrix().mean(("chain", "draw")).values
    gap, forecast = fit.state_probabilities([100, 30_001])[0].values
    between = matrix[PATH[99]] * matrix[:, PATH[101]]
    np.testing.assert_allclose(gap, between / between.sum(), atol=0.003)
    np.testing.assert_allclose(forecast, (matrix @ matrix)[PATH[-1]], atol=0.003)
    np.testing.assert_array_equal(fit.predict()[0], 3 * np.where(np.isnan(path), gap.argmax(), PATH) + 1)
    with pytest.raises(ValueError, match=r"trajectories\[2\] is 5, which is not among the labels"):
        fit.score([1, 4, 5])


def test_overlapping_pairs_do_not_count_as_independent():
    lagged, strided = quick_fit(PATH, 10), quick_fit(PATH[::10])
    np.testing.assert_allclose(lagged.timescales(2), 10 * strided.timescales(2))
    one_lag_on = lagged.transition_matrix().mean(("chain", "draw"))[PATH[-1]]
    np.testing.assert_allclose(lagged.state_probabilities([len(PATH) + 9])[0], one_lag_on, atol=0.01)


def test_a_gap_between_groups_is_undetermined():
    rng = np.random.default_rng(0)
    fit = quick_fit([rng.integers(0, 2, 500), rng.integers(2, 4, 500)])
    assert list(fit.labels) == [0, 1, 2, 3]
    for undetermined in (
        fit.timescales(1),
        fit.stationary_distribution(),
        fit.mean_first_passage_time(0, 3),
        fit.committor(0, 3),
    ):
        assert undetermined.isnull().all() and undetermined.attrs["defined"] == 0
    assert holds(fit.mean_first_passage_time(0, 1), 2) and holds(fit.stationary_distribution(True)[..., 3], 0.5)


def test_traffic_against_equilibrium_is_flagged():
    with pytest.warns(bd.EquilibriumWarning, match="from state 0 to state 1, but never back"):
        fit = quick_fit(np.repeat([0, 1, 2], 100), states=range(4))
    assert np.isfinite(fit.timescales(2)).all() and np.isfinite(fit.stationary_distribution()).all()
    assert np.abs(np.linalg.eigvals(fit.transition_matrix()).imag).max() < 1e-6
    with pytest.warns(bd.EquilibriumWarning, match="cycles"):
        quick_fit(np.cumsum(np.random.default_rng(0).choice([-1, 0, 1], 3000, p=[0.1, 0.7, 0.2])) % 4)


@pytest.mark.parametrize("chance", [1e-6, 1e-9])
def test_very_rare_switches(chance):
    counts = np.pad(400 / chance * np.array([[1 - chance, chance], [chance, 1 - chance]]), (0, 2))
    assert float(quick_fit(counts=counts).timescales(1).median()) == pytest.approx(0.5 / chance, rel=0.02)


@slow
@pytest.mark.parametrize("prior", ["shgp", "hgp", "hdp"])
def test_posterior_matches_importance_sampling(prior):
    path, new, rng = np.array([0, 0, 1, 0, 2, 2, 1, 1, 1, 0]), np.array([1, 0, 0, 2]), np.random.default_rng(0)
    alpha0, alpha = rng.gamma(1, 1, (2, 3_000_000))
    initial, matrix = draw_chains(rng, prior, alpha0, alpha, 3)
    weight, later = (initial[:, each[0]] * matrix[:, each[:-1], each[1:]].prod(1) for each in (path, new))
    weight /= weight.sum()

    fit = bd.fit_chain(path, prior=prior, preset="paper", num_samples=4000, progress_bar=False)
    pairs = [(fit.idata.posterior.alpha0.values, alpha0), (fit.idata.posterior.alpha.values, alpha)]
    for ours, theirs in pairs + [
        (fit.transition_matrix().values[..., i, j], matrix[:, i, j]) for i, j in np.ndindex(3, 2)
    ]:
        mean = weight @ theirs
        error = np.hypot(ours.std() / np.sqrt(float(az.ess(ours))), np.linalg.norm(weight * (theirs - mean)))
        assert abs(ours.mean() - mean) < Z_LIMIT * error
    assert fit.score(new) == pytest.approx(logsumexp(np.log(later + 1e-300), b=weight), abs=0.1)


def test_a_transition_never_seen_is_unlikely_but_possible(fit):
    seen, unseen = fit.score(NAMES[[0, 1]]), fit.score(NAMES[[0, 3]])
    expected = np.log(1 / 16 / (2 * np.sum(PATH == 0)))  # an edge's prior count over the trials from both its ends
    assert unseen - seen + np.log(8 / 58) == pytest.approx(expected, abs=0.7)


@slow
def test_forbidden_edges_spare_states_and_a_stationary_start():
    fit = quick_fit([PATH[:5000], PATH[:1]], allowed=WEIGHTS > 0, truncation=6, initial="stationary", stickiness=2.0)
    assert (fit.transition_matrix().values[..., WEIGHTS == 0] == 0).all() and fit.score([0, 3]) == -np.inf
    assert holds(fit.timescales(1), sequences.slowest_timescale(WEIGHTS))


@slow
@pytest.mark.filterwarnings("ignore")
def test_intervals_hold_the_slowest_timescale(monkeypatch):
    # Padded alike, the chains of each size share one compilation.
    monkeypatch.setattr("bdfpjax.fit.chain._listed", lambda matrix, _: _listed(matrix, matrix.size))
    held, _, ratios = coverage.assess(0, num_chains=2, num_samples=300)
    assert held >= 85 and np.median(ratios) <= 1.25


@slow
@pytest.mark.skipif(not sequences.FOLDER.exists(), reason="needs BDFPJAX_DATA")
@pytest.mark.parametrize("column", ["macrostate", "microstate"])
def test_hp35_agrees_with_maximum_likelihood(column):
    states = sequences.hp35(column)
    lower, upper = np.quantile(quick_fit(states, 50, num_samples=100).timescales(1), [0.025, 0.9])
    # With many rarely seen states the posterior is skewed upwards, so the maximum lies low in a narrow interval.
    assert lower < real_sequences.maximum_likelihood_timescale(states, 50) < upper < 1.6 * lower


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trajectories": None}, "either trajectories or counts"),
        ({"trajectories": [[0, 1], [1, np.inf]]}, r"trajectories\[1\]\[1\] is inf"),
        ({"trajectories": [0, -1, 1]}, r"trajectories\[1\] is -1.*Use NaN"),
        ({"trajectories": [0, 0.5]}, r"trajectories\[1\] is 0.5"),
        ({"trajectories": ["a", "b"], "states": ["a"]}, r"trajectories\[1\] is b"),
        ({"trajectories": []}, "non-empty"),
        ({"trajectories": np.arange(5000)}, "5000 labels"),
        ({"lag": 40_000}, "lag=40000 apart"),
        ({"lag": 0}, "lag must be"),
        ({"trajectories": None, "counts": [[1, -1], [1, 1]]}, r"counts\[0, 1\] is -1"),
        ({"trajectories": None, "counts": [[1, 1]]}, "square"),
        ({"allowed": np.eye(4)}, "from state 0 to state 1"),
        ({"truncation": 3}, "truncation must be an integer of at least 4"),
        ({"prior": "dp"}, "prior must be"),
        ({"alpha": -1}, "alpha must be positive"),
        ({"time_step": 0}, "time_step"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        quick_fit(**{"trajectories": PATH} | options)
