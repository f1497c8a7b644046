"""Tables, xarray objects and graphs become the arrays that the fits take."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import bdfpjax as bd
from bdfpjax.fit.feature_options import FeatureOptions
from bdfpjax.fit.hmm_input import SequenceInput
from bdfpjax.fit.network_input import NetworkInput
from bdfpjax.fit.panel_input import PanelInput
from bdfpjax.fit.timeline import Timeline
from bdfpjax.inputs.sequences import take_labels

seeds = st.integers(0, 2**32)
scales = st.floats(-9, 9).map(lambda power: 10**power)


def random_panel(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((4, 5, 2)) < 0.15, np.nan, rng.normal(size=(4, 5, 2)))
    return xr.DataArray(values, {"time": [0, 2, 3, 10], "object": list("abcde"), "variable": ["u", "v"]}, name="value")


def read_panel(y, times=None):
    return PanelInput.read(y, times, True, True, 1)


@given(seeds)
def test_every_form_of_a_panel_is_the_same_panel(seed):
    y = random_panel(seed)
    long = y.to_dataframe().reset_index().sample(frac=1, random_state=seed % 1000)
    forms = [
        y.transpose("object", "time", "variable"),
        y.to_dataset("variable"),
        y.to_series(),
        long,
        long.convert_dtypes(),
    ]
    forms += [long.rename(columns=str.upper), y.to_dataset("variable").to_dataframe(), y[::-1]]
    for form in forms:
        panel = read_panel(form)
        np.testing.assert_array_equal(panel.y, y)
        assert list(panel.timeline.times) == [0, 2, 3, 10] and list(panel.labels.along(1, 5)) == list("abcde")
    np.testing.assert_array_equal(read_panel(y[..., 0].to_pandas()).y, y[..., :1])


@given(seeds, scales, scales, st.floats(-100, 100))
def test_units_do_not_reach_the_panel_sampler(seed, unit, time_unit, shift):
    y, options = random_panel(seed), FeatureOptions("bdfp", None, True, None, None, None)
    plain, scaled = (
        read_panel(a * (y.values + b), c * (y.time.values + b)).working_data(options, {"loading_scale": None})
        for a, b, c in [(1, 0, 1), (unit, shift, time_unit)]
    )
    np.testing.assert_allclose(scaled.y, plain.y, atol=1e-5)
    for name, factor in [("birth_rate", 1 / time_unit), ("loading_scale", unit)]:
        np.testing.assert_allclose(
            scaled.hyperparameters[name].loc - np.log(factor), plain.hyperparameters[name].loc, atol=1e-4
        )


@given(seeds, scales, st.floats(-100, 100))
def test_units_do_not_reach_the_hmm_sampler(seed, unit, shift):
    y = random_panel(seed).values.reshape(20, 2)
    plain, scaled = (
        SequenceInput.read("y", each, "gaussian", None, None).standardised() for each in (y, unit * (y + shift))
    )
    np.testing.assert_allclose(scaled.y, plain.y, atol=1e-9)


def test_dates_in_any_form_count_in_days():
    dates = pd.to_datetime(["2024-03-30", "2024-03-31 12:00", "2024-04-02"], format="ISO8601")
    zoned = dates.tz_localize("UTC").tz_convert("Europe/Paris")
    for form in [
        dates,
        dates.values,
        list(dates.to_pydatetime()),
        dates.astype(str),
        zoned,
        dates - dates[0],
        pd.Series(dates),
    ]:
        timeline = Timeline.read(form, 3, True)
        assert list(timeline.times) == [0, 1.5, 3] and timeline.clock.unit == "days"
    with pytest.raises(ValueError, match=r"times\[1\] is 01/04/2024"):
        Timeline.read(["2024-03-30", "01/04/2024"], 2, True)
    with pytest.raises(ValueError, match="were not dates"):
        Timeline.read([1, 2], 2, True).read_new(dates)


def test_exact_births_and_deaths_follow_the_jump_process():
    times, paths = (
        np.array([3.0, 4.5, 5.0]),
        [bd.simulate_jump_process(seed, 3.0, 2.0, 4, 25.0) for seed in range(1500)],
    )
    ends = np.concatenate([np.c_[path.births, path.deaths] for path in paths])
    ends = ends[(ends[:, 0] > 3) & (ends[:, 0] < 4.5) & (ends[:, 1] > 5)]
    spans = np.ones(50_000, int), np.full(50_000, 3)
    drawn = Timeline.read(times, 3, True).exact_ends(np.random.default_rng(0), {"alpha": 3, "birth_rate": 2}, *spans)
    assert (np.abs(drawn.mean(1) - ends.mean(0)) < 4 * ends.std(0) / np.sqrt(len(ends))).all()


def read_network(y, directed=None):
    return NetworkInput.read(y, None, directed, True, 1)


@given(seeds, st.booleans())
def test_every_form_of_a_network_is_the_same_network(seed, directed):
    y = bd.planted_network(seed, 3, 6, 2, bias=0.0, directed=directed).y
    y[:, 0, 1:], y[:, 1:, 0] = 1, [not directed, 1, 1, 1, 1]
    array = xr.DataArray(y, {"time": range(3), "source": range(6), "target": range(6)}, name="link")
    dyads = array.to_dataframe().reset_index()
    graphs = [nx.from_numpy_array(each, create_using=nx.DiGraph if directed else nx.Graph) for each in y]
    forms = [
        array[:, :, ::-1],
        dyads,
        dyads[dyads.link == 1].drop(columns="link"),
        graphs,
        list(map(sparse.csr_array, y)),
    ]
    for network in map(read_network, forms):
        np.testing.assert_array_equal(network.y, read_network(y).y)
        assert network.directed == directed


def test_absent_nodes_unlisted_pairs_and_direction():
    network = read_network({5: nx.path_graph("abc"), 7: nx.path_graph("cd")})
    assert np.isnan(network.y[0, 3]).all() and network.y[0, 0, 2] == 0 and network.y[1, 2, 3] == 1
    edges = pd.DataFrame({"time": 0, "source": ["a", "b"], "target": ["b", "c"]})
    with pytest.raises(ValueError, match="may be directed or not"):
        read_network(edges)
    assert read_network(edges, True).y[0, 1, 0] == 0 and read_network(edges, False).y[0, 1, 0] == 1
    assert np.isnan(bd.as_network(edges.assign(link=[1, 0]), directed=False)[0, 0, 2])
    assert bd.as_network(edges, directed=False, nodes="dcba").sum("target").values.tolist() == [[0, 1, 2, 1]]
    with pytest.raises(ValueError, match="'link' is 3 in row 1"):
        bd.as_network(edges.assign(link=[1, 3]), directed=False)


def test_spells_count_in_every_window_that_they_reach_into():
    spells = pd.DataFrame({"time": [12, 20, 55], "until": [31, 30, 55], "source": 0, "target": [1, 2, 3]})
    y = bd.as_network(spells, directed=False, window=10, end="until")
    assert list(y.time) == [10, 20, 30, 40, 50] and y[:, 0, 1:].values.T.tolist() == [
        [1, 1, 1, 0, 0],
        [0, 1, 0, 0, 0],
        [0, 0, 0, 0, 1],
    ]
    dated = spells.assign(time=pd.Timestamp("2024-01-01") + pd.to_timedelta(spells.time, "h"))
    assert bd.as_network(dated, directed=False, window="1D").sum(("source", "target")).values.tolist() == [4, 0, 2]


@given(seeds, scales)
def test_rows_are_sorted_and_gaps_become_missing_steps(seed, step):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"sequence": np.repeat(["b", "a"], 9), "time": step * np.tile(np.arange(3, 12), 2), "x": rng.normal(size=18)}
    )
    dropped = table.index.isin([4, 5, 13])
    sequences, names = take_labels("y", table[~dropped].sample(frac=1, random_state=seed % 1000), None)
    np.testing.assert_array_equal(sequences[::-1], table.x.mask(dropped).values.reshape(2, 9))
    assert names.time_step == pytest.approx(step) and [track.name for track in names.tracks] == ["a", "b"]


def test_channels_are_matched_by_name_and_dates_count_in_seconds():
    frame = pd.DataFrame({"u": [1.0, 2, 3], "v": [4.0, 5, 6]}, pd.date_range("2024-01-01", periods=3, freq="20ms"))
    (first, second), names = take_labels("y", [frame, frame[["v", "u"]]], None)
    assert (first == second).all() and (names.time_step, names.clock.unit) == (0.02, "seconds")
    np.testing.assert_array_equal(names.times(1, np.arange(3)), frame.index)


LONG = random_panel(0).to_dataframe().reset_index()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bd.fit_features(LONG.rename(columns={"time": "hour"})), "no column 'time'.*'hour'"),
        (lambda: bd.fit_features(pd.concat([LONG, LONG[7:8]], ignore_index=True)), "row 7 and row 40"),
        (lambda: bd.fit_features(LONG.assign(object=LONG.object.mask(LONG.index == 3))), "'object' is empty in row 3"),
        (lambda: bd.fit_features(LONG.assign(value="x")), r"Column 'value'\[0\] is x"),
        (lambda: bd.fit_features(random_panel(0).assign_coords(object=list("abcda"))), "object 'a' twice"),
        (lambda: bd.fit_hmm(pd.DataFrame({"time": [0, 1, 2.4, 3.4], "x": 0.0})), "even steps"),
        (lambda: bd.fit_hmm(pd.Series(0.0, pd.Index([0, 1, 3], name="frame"))), "skip steps"),
        (lambda: bd.fit_hmm(pd.DataFrame({"time": [0, 1, 0, 1], "x": 0.0})), "tells the sequences apart"),
        (lambda: bd.fit_hmm([pd.Series(0.0, pd.Index([0, step], name="t")) for step in (1, 2)]), "steps from 1 to 2"),
    ],
)
def test_bad_tables_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: bd.fit_features(np.broadcast_to(0.0, (10**4, 10**6, 100))),
        lambda: bd.fit_network(np.broadcast_to(0.0, (10, 10**6, 10**6))),
        lambda: bd.fit_network(pd.DataFrame({"time": 0, "source": range(10**6), "target": 0}), directed=False),
        lambda: bd.fit_hmm(np.broadcast_to(0.0, 10**12)),
        lambda: bd.fit_hmm(np.zeros(10), truncation=10**6),
        lambda: bd.fit_chain([0, 1, 0], truncation=10**6),
    ],
)
def test_a_problem_too_large_for_memory_is_refused_with_the_estimate(call):
    with pytest.raises(MemoryError, match=r"would need about [\d,.]+ GB"):
        call()
