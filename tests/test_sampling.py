"""How a fit decides that its chains have run for long enough."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import bdfpjax as bd
from bdfpjax.fit.sampling import Schedule, sample_chains


def sample(modes, num_samples=None):
    """Chains of independent draws, made in turn with each (mean, mean log density) of `modes`."""
    modes = iter(modes)

    def new_chain(key):
        mode, rng = np.array(next(modes)), np.random.default_rng(np.asarray(jax.random.key_data(key)))

        def run(count, tick):
            draws = rng.normal(mode, size=(count, 2)).T
            return SimpleNamespace(values=dict(zip(["x", "log_density"], draws, strict=True)))

        return SimpleNamespace(run=run, sweeps_until=lambda count: count)

    chains = sample_chains(new_chain, Schedule(0, num_samples, 4, 0, False), (500, 1000), ["x"])
    return np.array([chain.values["x"] for chain in chains])


def test_chains_that_agree_stop_early():
    assert sample([(0, 0)] * 4).shape == (4, 500)
    assert sample([(0, 0)] * 4, num_samples=70).shape == (4, 70)


def test_a_chain_in_a_negligible_mode_is_replaced():
    draws = sample([(0, 0), (5, -100), (0, 0), (0, 0), (0, 0)])
    assert draws.shape == (4, 500) and np.abs(draws.mean(1)).max() < 0.2


@pytest.mark.parametrize("log_density", [-3, 100])
def test_a_chain_in_any_other_mode_is_kept_and_reported(log_density):
    with pytest.warns(bd.ConvergenceWarning, match="R-hat for x"):
        assert sample([(0, 0), (5, log_density), (0, 0), (0, 0)])[1].mean() > 4
