"""The algorithms meant for a GPU agree with those for a CPU, on whatever hardware there is."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

import bdfpjax as bd
from bdfpjax.fit import feature_chain, storage
from bdfpjax.fit.markov_model import MarkovModel
from bdfpjax.fit.network_model import NetworkModel
from bdfpjax.fit.panel_chain import PanelChain
from bdfpjax.fit.panel_model import PanelModel
from bdfpjax.infer import lanes
from bdfpjax.markov import messages
from bdfpjax.markov.allocate import Allocator, Region
from bdfpjax.markov.counts import Counts
from bdfpjax.numerics import batches, drift
from benchmarks.sequences import planted_hmm

pytestmark = pytest.mark.filterwarnings("ignore::bdfpjax.ConvergenceWarning")
KEY, SHORT = jax.random.key(0), {"num_warmup": 120, "num_samples": 40, "progress_bar": False}


def assert_both_agree(function, *arguments, **tolerances):
    results = []
    for enabled in (False, True):
        with bd.gpu_algorithms(enabled):
            results.append(jax.tree.leaves(jax.jit(function)(*arguments)))
    for sequential, parallel in zip(*results, strict=True):
        np.testing.assert_allclose(parallel, sequential, **tolerances)


@pytest.mark.parametrize("spread", [1, 60])
def test_filters_on_many_sequences_with_forbidden_transitions(spread):
    rng = np.random.default_rng(0)
    allowed = np.eye(6) + np.roll(np.eye(6), 1, 1)
    law = messages.LogLaw(jax.nn.log_softmax(jnp.log(allowed) + rng.normal(size=(6, 6))), jnp.log(jnp.ones(6) / 6))
    table, starts = spread * rng.normal(size=(3001, 6)), np.isin(np.arange(3001), [0, 1, 32, 700, 3000])
    assert_both_agree(messages.smooth, law, table, starts, rtol=2e-4, atol=2e-4)
    assert_both_agree(messages.log_predictions, law, table, starts, rtol=1e-5, atol=1e-3)
    assert_both_agree(messages.viterbi, law, table, starts)


def test_an_impossible_sequence_does_not_spoil_the_next():
    law, table = messages.LogLaw(jnp.log(0.8 * jnp.eye(2) + 0.1), jnp.log(jnp.ones(2) / 2)), np.sin(np.arange(400.0))
    table[10:12] = -np.inf

    def later(table):
        return messages.log_predictions(law, table.reshape(200, 2), np.arange(200) % 100 == 0)[100:]

    assert_both_agree(later, table, atol=1e-5)


def test_the_proposal_of_a_split():
    rng = np.random.default_rng(0)
    path, starts = jnp.asarray(np.repeat(rng.integers(0, 3, 100), 9)), jnp.arange(900) % 400 == 0

    def propose(log_odds):
        region = Region.of(jnp.array([0, 2]), path, starts, 4)
        allocator = Allocator.of(region, Counts.of_path(path, starts, 4), jnp.ones((4, 4), bool), log_odds)
        return jnp.log(allocator.odds), allocator.sample(KEY)

    assert_both_agree(propose, rng.standard_cauchy(900), atol=1e-4)


def test_drifting_series():
    rng = np.random.default_rng(0)
    correlation = np.r_[0, drift.MAX_CORRELATION, rng.random(298)]
    precision, (information, normals) = rng.choice([0, 1, 1e4], (301, 3)), rng.normal(size=(2, 301, 3))
    assert_both_agree(drift.draw_series, normals, correlation, precision, precision * information, atol=1e-4)


@pytest.mark.parametrize(("shared", "expected"), [(batches.largest_in_batch, 5), (batches.first_in_batch, 2)])
def test_a_batch_shares_one_choice_and_keeps_its_branch(shared, expected):
    def branch(value):
        return jax.lax.cond(shared(value) > 3, jnp.sin, jnp.cos, value), shared(value)

    values = jnp.array([2.0, 5.0, 1.0])
    assert branch(values[2])[1] == 1 and (jax.vmap(branch)(values)[1] == expected).all()
    assert "cond" in {each.primitive.name for each in equations(jax.make_jaxpr(jax.vmap(branch))(values).jaxpr)}


def test_a_total_on_the_device_keeps_its_digits_and_is_saved_from_the_host():
    total = 0.0
    for part in (1e9, 1.0, -1e9):
        total = feature_chain._added(total, jnp.full(3, part))
    chain = PanelChain(None, None, None, total=total)
    assert isinstance(total, jax.Array)
    for copy in (pickle.loads(pickle.dumps(chain)), storage.unpack(*storage.pack(chain))):
        assert isinstance(copy.total, np.ndarray) and copy.total.dtype == np.float64
        assert np.asarray(feature_chain._added(copy.total, jnp.full(3, 1e9))).tolist() == [1e9 + 1] * 3


def test_a_batch_gives_each_chain_its_own_result_whoever_takes_part():
    def step(model, data, small, large, key):
        return small + data, large + small, jax.random.fold_in(key, 1)

    lane, data = lanes.Batch(jax.devices()[0], 3), jnp.ones(())
    states = [(np.float32(n), jnp.full(lanes.STAYS_ON_DEVICE, n * 1.0), jax.random.key(n)) for n in range(3)]
    expected = list(states)
    for numbers in ([0, 1, 2], [0, 1, 2], [2, 0], [1], [2, 1, 0], [2, 1, 0]):
        results = lane([lanes.Step(step, None, data, states[number], (), 0) for number in numbers])
        for number, result in zip(numbers, results, strict=True):
            states[number], expected[number] = result, step(None, data, *expected[number])
            assert all(jnp.all(ours == right) for ours, right in zip(result, expected[number], strict=True))


def equations(jaxpr):
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


class Traced(Exception):
    pass


@pytest.mark.parametrize(
    ("last", "fit"),
    [
        (MarkovModel.advance, lambda: bd.fit_hmm(np.arange(200_000.0).reshape(-1, 2), truncation=5, num_chains=1)),
        (PanelModel.move_features, lambda: bd.fit_features(np.ones((300, 301, 2)), trends=False, num_chains=1)),
        pytest.param(
            NetworkModel.sweep,
            lambda: bd.fit_network(np.ones((200, 5, 5)), interactions=True, num_chains=1),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["hmm", "panel", "network"],
)
def test_no_scan_runs_over_the_data_and_no_product_uses_tf32(last, fit, monkeypatch):
    def trace(lane, steps):
        function, model, data, own, numbers, _ = steps[0]
        assert function is last
        with bd.gpu_algorithms():
            raise Traced(jax.make_jaxpr(function, static_argnums=0)(model, data, *own, *numbers).jaxpr)

    monkeypatch.setattr(lanes.Batch, "__call__", trace)
    with bd.gpu_algorithms(), pytest.raises(Traced) as traced:
        fit()
    every = list(equations(traced.value.args[0]))
    assert max(each.params["length"] for each in every if each.primitive.name == "scan") <= 128
    products = [each for each in every if each.primitive.name == "dot_general"]
    # NUTS's own products of vectors do not use the matrix units.
    matrices = [each for each in products if max(var.aval.ndim for var in each.invars) > 1]
    assert {each.params["precision"] for each in matrices} == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.slow
def test_batched_chains_of_a_hidden_markov_model_resume_with_either_kind(tmp_path):
    y, options, path = planted_hmm(3, "poisson", 3, 1500)
    with bd.gpu_algorithms():
        whole = bd.fit_hmm(y, **options, **SHORT, truncation=6)
        bd.fit_hmm(y, **options, **SHORT | {"num_samples": 15}, truncation=6).save(tmp_path / "fit.nc")
        resumed = bd.load(tmp_path / "fit.nc").resume(25, progress_bar=False)
    alpha = whole.idata.posterior["alpha"].values
    assert len(set(alpha[:, -1])) == 4 and (np.diff(whole.states()) != 0).sum() == pytest.approx(
        (np.diff(path) != 0).sum(), rel=0.1
    )
    if jax.default_backend() == "cpu":  # a GPU adds in no fixed order
        np.testing.assert_array_equal(resumed.idata.posterior["alpha"], alpha)
    with bd.gpu_algorithms(False):
        assert (whole.resume(10, progress_bar=False).states() == whole.states()).mean() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["panel", "network"])
def test_batched_chains_find_planted_features(kind, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    with bd.gpu_algorithms():
        if kind == "panel":
            planted = bd.planted_panel(1, (12, 60, 3), 3, 0.3)
            fit = bd.fit_features(planted.y, trends=True, capacity=32, num_chains=2, **SHORT | {"num_warmup": 300})
        else:
            planted = bd.planted_network(1, 6, 40, 2)
            fit = bd.fit_network(planted.y, capacity=32, num_chains=2, **SHORT | {"num_warmup": 300})
    explained = 1 - np.var(fit.predict() - planted.signal) / np.var(planted.signal)
    assert explained > 0.7 and len(set(fit.idata.posterior["alpha"].values[:, -1])) == 2
