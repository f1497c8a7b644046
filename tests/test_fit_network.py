"""`fit_network`. The quick tests share one shape, and so one compilation."""

import networkx as nx
import numpy as np
import pytest
from numpyro import distributions as dist
from scipy import special

import bdfpjax as bd
from bdfpjax.fit import feature_chain, network_model
from benchmarks import networks
from benchmarks.compiling import compilations
from tests import oracle
from tests.results import awkward_names, check_export, check_pointwise, check_saving

PLANTED = bd.planted_network(1, num_times=6, num_nodes=50, num_groups=3)
HIDDEN = networks.hidden_pairs(PLANTED.y)
Y = np.where(HIDDEN, np.nan, PLANTED.y)
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::bdfpjax.ConvergenceWarning")  # most of these fits are short


def quick_fit(y=Y, times=None, **options):
    return bd.fit_network(
        y, times, **{"num_warmup": 200, "num_samples": 100, "num_chains": 2, "progress_bar": False} | options
    )


def overlaps(planted, fit):
    found = fit.features()
    return planted.jaccard(found.membership.values > 0.5, found.alive.values > 0.5)


@pytest.fixture(scope="module")
def fit():
    return quick_fit()


def test_groups_weights_and_missing_pairs(fit):
    overlap, predicted = overlaps(PLANTED, fit), fit.predict()
    assert (overlap.max(1) > 0.85).all() and not fit.directed and "undirected" in repr(fit)
    np.testing.assert_allclose(fit.features().weight[overlap.argmax(1)], PLANTED.loadings[:, 0], atol=1)
    assert (predicted == predicted.swapaxes(1, 2)).all() and np.abs(predicted - PLANTED.signal)[HIDDEN].mean() < 0.02
    loss = networks.assess(predicted, PLANTED.y, HIDDEN)[0]
    assert fit.score(np.where(HIDDEN, PLANTED.y, np.nan)) == pytest.approx(-loss * HIDDEN.sum() / 2)
    assert {"alpha", "birth_rate", "bias", "num_features"} <= set(fit.summary().index) and fit.plot().axes


def test_new_times_lie_between_their_neighbours_and_forget_the_groups(fit):
    near, far = fit.predict([2 + 1e-6, 1e4])
    assert np.abs(near - fit.predict()[2]).mean() < 0.003
    assert far[np.triu_indices(50, 1)].std() < 0.2 * near[np.triu_indices(50, 1)].std()
    np.testing.assert_array_equal(fit.predict([4, 1]), fit.predict()[[4, 1]])


def test_junk_on_the_diagonal_one_triangle_and_the_order_of_times_change_nothing(fit):
    y, order = np.where(np.tri(50), Y, np.nan), np.array([3, 0, 5, 1, 2, 4])
    y[:, np.eye(50, dtype=bool)] = 9
    with compilations() as compiled:
        again = quick_fit(y[order], order)
    np.testing.assert_array_equal(again.predict(), fit.predict()[order])
    assert compiled.programs == []


def test_saving_resuming_exporting_and_loo(fit, tmp_path):
    loaded = check_saving(quick_fit(num_samples=50), fit, tmp_path)
    np.testing.assert_array_equal(loaded.predict([9]), fit.predict([9]))
    assert len(check_export(loaded, tmp_path)["predictions"]) == 6 * 50 * 49 / 2
    idata = check_pointwise(fit, np.isfinite(Y)[:, ~np.tri(50, dtype=bool)].sum())
    np.testing.assert_allclose(
        np.log(np.exp(idata.log_likelihood["y"]).mean(("chain", "draw"))).sum(), fit.score(Y), rtol=0.005
    )


def test_graphs_keep_their_names_and_times(fit):
    names = awkward_names(50)
    graphs = {2001 + time: nx.from_numpy_array(links, nodelist=names) for time, links in enumerate(PLANTED.y)}
    named = quick_fit(graphs)
    assert list(named.features().object) == list(named.predict().source) == names and named.times[0] == 2001
    assert (overlaps(PLANTED, named).max(1) > 0.85).all() and named.score({2003: graphs[2003]}) < 0


def test_an_absent_node_is_not_one_without_links():
    node, y = np.argmax(PLANTED.signal[2:4].sum((0, 1))), Y.copy()
    y[2:4, node] = y[2:4, :, node] = np.nan
    assert quick_fit(y).predict()[2:4, node].sum() == pytest.approx(PLANTED.signal[2:4, node].sum(), rel=0.25)


def test_a_network_without_links_has_no_groups():
    fit = quick_fit(np.zeros_like(Y))
    assert fit.predict().max() < 0.01 and fit.features().sizes["feature"] == 0 and fit.plot().texts


@slow
def test_an_asymmetric_network_is_directed_and_slots_grow():
    planted = bd.planted_network(1, 6, 50, 3, directed=True)
    y = planted.y.copy()
    y[:, 0] = 1
    fit = quick_fit(y, capacity=4, interactions=True, num_chains=1)
    sent, received = fit.predict()[:, 0, 1:], fit.predict()[:, 1:, 0]
    assert fit.directed and sent.mean() > 0.8 and received.mean() < 0.3 and (overlaps(planted, fit).max(1) > 0.8).all()


@slow
def test_the_ibp_fits_each_time_alone():
    planted = bd.planted_network(1, 3, 30, 1)
    fit = quick_fit(planted.y, prior="ibp", num_chains=1)
    assert (fit.features().alive.sum("time") == 1).all() and "birth_rate" not in fit.idata.posterior
    assert np.abs(fit.predict() - planted.signal).mean() < 0.04 and np.isfinite(fit.predict([0.5])).all()


TINY_TIMES, SEEN = np.array([0.0, 0.6, 1.1, 1.8, 2.5]), np.array([1, 3])
TINY = np.full((5, 3, 3), np.nan)
TINY[SEEN] = [[[0, 1, 1], [1, 0, 0], [1, 0, 0]], [[0, 1, np.nan], [1, 0, 0], [np.nan, 0, 0]]]


def paper_logits(rng, held):
    weights = np.triu(rng.normal(0.5, 1.5, (*held.shape[:2], oracle.WIDTH, oracle.WIDTH)).astype(np.float32))
    return held @ (weights + np.triu(weights, 1).swapaxes(2, 3)) @ held.swapaxes(2, 3) + rng.normal(
        -1, 1, (len(held), 1, 1, 1)
    )


def default_logits(rng, held):
    """A directed network's, as the manual describes them."""
    size, gap = len(held), np.diff(TINY_TIMES[SEEN])

    def drifting(scale, timescale, shape):
        series = rng.normal(size=(size, len(TINY_TIMES), *shape))
        for time, step in enumerate(np.diff(TINY_TIMES), 1):
            link = np.exp(-step / timescale)[:, None, None]
            series[:, time] = link * series[:, time - 1] + np.sqrt(1 - link**2) * series[:, time]
        return scale[:, None, None, None] * series

    logits = held * rng.normal(0.5, 1.5, (size, 1, 1, oracle.WIDTH)) @ held.swapaxes(2, 3) + rng.normal(
        -1, 1, (size, 1, 1, 1)
    )
    logits += drifting(rng.lognormal(0, 0.7, size), 5 * gap * rng.lognormal(0, 1, size), (1, 1))
    node_timescale = 5 * gap * rng.lognormal(0, 1, size)
    for sign in (1, -1):
        nodes = drifting(abs(rng.normal(0, 1.5, size)), node_timescale, (3, 1))
        pairs = np.triu(drifting(abs(rng.normal(0, 1.5, size)), gap * rng.lognormal(3, 0.75, size), (3, 3)), 1)
        one_way = pairs + nodes - nodes.mean(2, keepdims=True)
        logits += one_way + sign * one_way.swapaxes(2, 3)
    return logits


@slow
@pytest.mark.parametrize(("prior", "preset"), [("bdfp", "paper"), ("bep", None)])
def test_link_probabilities_match_importance_sampling(prior, preset, monkeypatch):
    monkeypatch.setattr(feature_chain, "MAX_SNAPSHOTS", 10**4)
    alphas, held = oracle.prior_draws(prior, tuple(TINY_TIMES))
    directed, y = preset is None, TINY.copy()
    if directed:  # with all twelve pairs seen, the reference would have too few effective draws
        y[1, 2], y[3, 2, 1], y[3, 1, 0] = np.nan, 1, np.nan
    logits = (default_logits if directed else paper_logits)(np.random.default_rng(1), held.astype(np.float32))
    counted = ~np.eye(3, dtype=bool) if directed else ~np.tri(3, dtype=bool)
    log_weights = np.nansum(special.log_expit((2 * y - 1) * logits)[..., counted], (1, 2))

    options = {
        "alpha": dist.Uniform(*oracle.ALPHA_RANGE),
        "birth_rate": oracle.BIRTH_RATE,
        "bias": dist.Normal(-1.0, 1.0),
    }
    options |= {"weight_loc": 0.5, "weight_scale": 1.5, "truncation": oracle.TRUNCATION if prior == "bep" else None}
    fit = quick_fit(y[SEEN], TINY_TIMES[SEEN], prior=prior, preset=preset, capacity=20, num_samples=6000, **options)
    # The allowance is four standard errors: the reference's, and the fit's with a fifth of its draws effective.
    mean, error = oracle.weighted_mean(log_weights, special.expit(logits[..., counted]))
    assert (np.abs(fit.predict(TINY_TIMES)[:, counted].ravel() - mean) < 4 * np.hypot(error, 0.3 / np.sqrt(2400))).all()
    oracle.assert_matches(log_weights, {"alpha": alphas}, {"alpha": fit.idata.posterior["alpha"].values[0]})


@slow
@pytest.mark.parametrize("seed", [11, pytest.param(12, marks=pytest.mark.end_to_end)])
def test_every_chain_recovers_planted_groups_under_default_settings(seed):
    planted = bd.planted_network(seed)
    found = bd.fit_network(planted.y, progress_bar=False).features()
    overlap = planted.jaccard(found.membership.values > 0.5, found.alive.values > 0.5)
    assert (overlap.max(1) >= 0.9).all() and (found.probability[overlap.argmax(1)] > 0.95).all()
    np.testing.assert_array_equal(found.alive.values[overlap.argmax(1)] > 0.5, planted.alive)
    assert (found.membership.sum("object") > 5).sum() == 6


@slow
@pytest.mark.skipif(not networks.FOLDER.is_dir(), reason="BDFPJAX_DATA does not name the data folder")
@pytest.mark.parametrize(
    ("name", "regression", "options"),
    [("vandebunt", 0.239, {}), ("enron", 0.0280, {"num_chains": 2, "num_samples": 300})],
)
@pytest.mark.end_to_end
def test_real_networks_beat_logistic_regression(name, regression, options):
    y, times = networks.NETWORKS[name]()
    hidden = networks.hidden_pairs(y)
    fit = bd.fit_network(np.where(hidden, np.nan, y), times, progress_bar=False, **options)
    assert networks.assess(fit.predict(), y, hidden)[0] < regression


def with_entries(value, reverse):
    y = PLANTED.y.copy()
    y[3, 7, 1], y[3, 1, 7] = value, reverse
    return y


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": with_entries(2, 0)}, r"y\[3, 7, 1\] is 2"),
        ({"y": with_entries(np.inf, 0)}, r"y\[3, 7, 1\] is inf"),
        ({"y": with_entries(1, 0), "directed": False}, r"y\[3, 7, 1\] is 1 but y\[3, 1, 7\] is 0"),
        ({"y": Y[0]}, r"y\[None\]"),
        ({"y": Y[:, :5]}, r"y\[time, node, node\]"),
        ({"times": [0, 1]}, "6 times"),
        ({"weight_scale": -1}, "weight_scale must be positive"),
        ({"bias": [1, 2]}, "bias must be one value"),
    ],
)
def test_bad_input_is_named_before_anything_compiles(options, message, monkeypatch):
    monkeypatch.delattr(network_model.NetworkModel, "start")
    with pytest.raises(ValueError, match=message):
        quick_fit(**options)
