"""Kinetic quantities against deeptime and closed forms."""

import jax
import numpy as np
import pytest
from deeptime.markov.msm import MarkovStateModel
from deeptime.markov.tools.analysis import committor

import bdfpjax as bd
from bdfpjax.markov.alignment import align


def kinetics(reversible=True, used=True):
    with jax.enable_x64():
        prior = bd.SHGP(40.0, 40.0, 5, reversible=reversible, stickiness=100.0)
        return bd.Kinetics.of(prior.unpack(prior.sample(jax.random.key(0), (2, 3))), used, time_step=0.2)


@pytest.mark.parametrize("reversible", [True, False])
def test_against_deeptime(reversible):
    ours = kinetics(reversible)
    matrix = ours.transition_matrix()[1, 2].values
    theirs = MarkovStateModel(matrix)
    for result, expected in [
        (ours.stationary_distribution(), theirs.stationary_distribution),
        (ours.timescales(3), 0.2 * theirs.timescales(3)),
        (ours.mean_first_passage_time([0, 1], 4), 0.2 * theirs.mfpt([0, 1], [4])),
        (ours.committor(0, [3, 4]), committor(matrix, [0], [3, 4])),
        (ours.dwell_times(), 0.2 / (1 - np.diag(matrix))),
    ]:
        assert result.dims[:2] == ("chain", "draw") and result.attrs["defined"] == 1
        np.testing.assert_allclose(result[1, 2], expected, rtol=1e-8, atol=1e-12)


def test_a_state_that_only_some_draws_use():
    used = np.ones((2, 3, 5), bool)
    used[0, :2, 4] = False
    ours = kinetics(used=used)
    passage, matrix, stationary = (
        ours.mean_first_passage_time(0, 4),
        ours.transition_matrix(),
        ours.stationary_distribution(),
    )
    np.testing.assert_array_equal(passage.notnull(), used[..., 4])
    assert passage.attrs["defined"] == pytest.approx(2 / 3) and ours.timescales()[0, 0].count() == 3
    np.testing.assert_array_equal(ours.used(), used)
    np.testing.assert_allclose(matrix.sum("to_state"), 1)
    flux = (stationary * matrix).values
    np.testing.assert_allclose(flux, flux.mT, atol=1e-14)


def test_export_to_deeptime():
    ours = kinetics()
    exported = ours.to_deeptime()
    np.testing.assert_allclose(exported.samples[-1].transition_matrix, ours.transition_matrix()[-1, -1], atol=1e-12)
    assert exported.prior.pcca(2).memberships.shape == (5, 2) and exported.prior.reactive_flux([0], [4]).rate > 0


def test_bad_queries():
    with pytest.raises(ValueError, match="target must be one or more of the labels"):
        kinetics().committor(0, 7)
    with pytest.raises(ValueError, match="must not overlap"):
        kinetics().mean_first_passage_time([0, 1], [1, 2])


def test_alignment_undoes_relabelling_even_for_a_state_that_no_probe_is_in():
    rng = np.random.default_rng(0)
    places = np.array([rng.permutation(7)[:5] for _ in range(50)])
    used, signatures = np.zeros((50, 7), bool), rng.normal(size=(50, 7, 1))
    used[np.arange(50)[:, None], places] = True
    signatures[np.arange(50)[:, None], places, 0] = np.arange(5) + 0.1 * rng.normal(size=(50, 5))
    labels = align(places[:, rng.integers(0, 3, 100)], signatures, used)
    assert (np.take_along_axis(labels, places, 1) == np.arange(5)).all() and (labels[~used] == -1).all()
