"""How a fit decides that its chains have run for long enough, and what Ctrl-C leaves."""

import _thread
import signal
import time
from dataclasses import dataclass
from types import SimpleNamespace

import arviz as az
import jax
import numpy as np
import pytest

import bdfpjax as bd
from bdfpjax.fit.allocation_fit import judge_features
from bdfpjax.fit.convergence import Convergence
from bdfpjax.fit.feature_chain import ChainDraws
from bdfpjax.fit.job import Job, Schedule
from bdfpjax.fit.markov_run import MarkovDraws, judge_markov
from bdfpjax.fit.sampling import Run


@dataclass
class ToyChain:
    draws: np.ndarray
    interrupt_at: int
    num_draws: int = 0

    def sweeps_until(self, count):
        return count - self.num_draws

    def advance(self, count):
        if self.num_draws == self.interrupt_at:
            _thread.interrupt_main()
        time.sleep(0.01 * (self.interrupt_at >= 0))
        self.num_draws += 1
        yield 0
        return 1

    def result(self, count):
        return SimpleNamespace(values=dict(zip(["x", "log_density"], self.draws[:count].T, strict=True)))


class ToyJob(Job):
    """Chains of independent draws, made in turn with each (mean, mean log density) of `modes`."""

    x64, data = False, SimpleNamespace(hyperparameters={}, y=None)

    def __init__(self, modes, interrupt_at):
        self.modes, self.interrupt_at = iter(modes), iter([interrupt_at] + [10**6 * np.sign(interrupt_at)] * 9)

    def budget(self):
        return 500, 1000

    def new_chain(self, key, schedule):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return ToyChain(rng.normal(next(self.modes), size=(1000, 2)), next(self.interrupt_at))

    def judge(self, draws):
        return Convergence.of([each.values for each in draws], ["x"], [], None)

    def fit(self, run):
        x = np.array([each.values["x"] for each in run.draws()])
        return SimpleNamespace(x=x, convergence=self.judge(run.draws()), run=run)


def sample(modes, num_samples=None, interrupt_at=-1):
    return Run(ToyJob(modes, interrupt_at), Schedule(0, num_samples, len(modes[:4]), 0, False)).go(None)


def test_chains_that_agree_stop_early():
    fit = sample([(0, 0)] * 4)
    assert fit.x.shape == (4, 500) and str(fit.convergence).startswith("Converged after 500 draws")
    assert sample([(0, 0)] * 4, num_samples=70).x.shape == (4, 70)
    assert "single chain" in str(sample([(0, 0)]).convergence)


def test_a_chain_in_a_negligible_mode_is_replaced():
    draws = sample([(0, 0), (5, -100), (0, 0), (0, 0), (0, 0)]).x
    assert draws.shape == (4, 500) and np.abs(draws.mean(1)).max() < 0.2


@pytest.mark.parametrize("log_density", [-3, 100])
def test_a_chain_in_any_other_mode_uses_up_the_budget_and_is_reported(log_density):
    with pytest.warns(bd.ConvergenceWarning, match="Not converged after 1000 draws a chain: R-hat for x"):
        assert sample([(0, 0), (5, log_density), (0, 0), (0, 0)]).x[1].mean() > 4


@pytest.mark.filterwarnings("ignore::bdfpjax.ConvergenceWarning")
def test_ctrl_c_keeps_the_draws_so_far(request):
    # A process that was started in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with pytest.warns(UserWarning, match="Interrupted after"):
        fit = sample([(0, 0)] * 2, 400, interrupt_at=70)
    assert 30 <= fit.x.shape[1] < 400 and not fit.run.finished
    np.testing.assert_array_equal(fit.x, sample([(0, 0)] * 2, fit.x.shape[1]).x)


def chain_holding(members, rng, churn):
    """Perfect hyperparameters, and one large feature beside a small one that changes or does not."""
    small = [np.arange(40) == (rng.integers(40) if churn else 0) for _ in range(40)]
    packed = [np.asarray(bd.Features.from_spans([0, 0], [3, 1], [members, each], 3).packed) for each in small]
    values = {"alpha": rng.normal(size=500), "num_features": np.full(500, 2)}
    return ChainDraws(values, None, [SimpleNamespace(packed=each) for each in packed])


def test_a_stuck_allocation_is_detected_where_arviz_sees_nothing():
    rng, left = np.random.default_rng(0), np.arange(40) < 20
    assert judge_features([chain_holding(left, rng, True) for _ in "ab"], (3, 40))
    apart = [chain_holding(members, rng, True) for members in (left, ~left)]
    assert az.ess(np.array([each.values["num_features"] for each in apart], float)) > 900
    assert "another never has 2 of the features" in str(judge_features(apart, (3, 40)))
    assert "never changes" in str(judge_features([chain_holding(left, rng, False)], (3, 40)))


def test_a_stuck_path_is_detected_but_other_labels_are_not_a_disagreement():
    rng, path = np.random.default_rng(0), np.repeat([0, 1, 2], 100)

    def verdict(other):
        chains = [{"alpha": rng.normal(size=200), "probed": np.tile(each, (200, 1))} for each in (path, other)]
        return judge_markov([MarkovDraws(values, None) for values in chains])

    assert verdict(2 - path) and "hidden path is stuck" in str(verdict(np.repeat([0, 1, 2], [200, 50, 50])))
