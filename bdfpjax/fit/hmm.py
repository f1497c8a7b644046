"""`fit_hmm`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from bdfpjax.features.priors import CapacityWarning
from bdfpjax.fit.arguments import Hyperparameter, as_array, as_count, gamma_prior
from bdfpjax.fit.chain import fit_at_lags
from bdfpjax.fit.convergence import Convergence
from bdfpjax.fit.hmm_fit import HMMFit
from bdfpjax.fit.hmm_input import SequenceInput
from bdfpjax.fit.hmm_svi import approximate_hmm
from bdfpjax.fit.job import Job, Schedule
from bdfpjax.fit.markov_model import MarkovData, MarkovModel
from bdfpjax.fit.markov_options import MarkovOptions
from bdfpjax.fit.markov_run import MarkovDraws, MarkovRun, judge_markov
from bdfpjax.fit.processes import together
from bdfpjax.fit.sampling import Path, Run
from bdfpjax.inputs.numbers import check_memory, shape_of
from bdfpjax.inputs.sequences import SequenceLabels, take_labels

STARTING_TRUNCATION, GROW_BY = 20, 2
# The posterior holds spurious states of a few steps each, in proportion to `alpha0`, so its prior keeps it small.
SPARING_ALPHA0 = 2, 100
FIRST_SAMPLES, MAX_SAMPLES = 500, 1000
STEP_STATE_BYTES, CHAIN_ENTRY_BYTES = 32, 60


@dataclass(frozen=True)
class HMMJob(Job):
    options: MarkovOptions
    given: SequenceInput
    labels: SequenceLabels
    model: MarkovModel
    data: MarkovData
    may_grow: bool
    x64: bool = True
    start: dict[str, np.ndarray] | None = None
    """From a variational fit; see `MarkovModel.start`."""

    fit_at_lags = staticmethod(fit_at_lags)

    def budget(self) -> tuple[int, int]:
        return FIRST_SAMPLES, MAX_SAMPLES

    def shard_length(self) -> int:
        return len(self.given.y)

    def prepared(self, schedule: Schedule) -> "HMMJob":
        together(lambda: _check_size(self.given.y.shape, self.model.edges.num_states, schedule.num_chains))
        return self

    def new_chain(self, key: PRNGKeyArray, schedule: Schedule) -> MarkovRun:
        return MarkovRun(self.model, self.data, self.model.start(key, self.data, self.start), may_grow=self.may_grow)

    def approximated(self, schedule: Schedule, num_draws: int) -> tuple["HMMJob", list[MarkovDraws]]:
        return approximate_hmm(self, schedule, num_draws)

    def revised(self) -> "HMMJob":
        """The truncation is part of the prior, so all the chains start again with the new one."""
        edges = replace(self.model.edges, num_states=GROW_BY * self.model.edges.num_states)
        return replace(self, model=replace(self.model, edges=edges))

    def judge(self, draws: Sequence[MarkovDraws]) -> Convergence:
        return judge_markov(draws)

    def fit(self, run: Run) -> HMMFit:
        return HMMFit(run, self.model, self.given, self.labels)


def _check_size(shape: tuple[int, ...], num_states: int, num_chains: int) -> None:
    num_bytes = STEP_STATE_BYTES * shape[0] * num_states + CHAIN_ENTRY_BYTES * num_chains * np.prod(shape, dtype=float)
    num_bytes += 24.0 * num_chains * FIRST_SAMPLES * num_states**2
    what = f"{num_chains} chains on {shape[0]:,} steps with up to {num_states} states"
    check_memory(what, num_bytes, "Use fewer steps or chains, or a lower truncation.")


def fit_hmm(
    y: Any,
    emission: Literal[
        "gaussian", "poisson", "negative_binomial", "categorical", "multinomial", "bernoulli"
    ] = "gaussian",
    *,
    covariance: Literal["diagonal", "full"] | None = None,
    size_factors: Any = None,
    symbols: Sequence[Any] | None = None,
    time_step: float | None = None,
    prior: Literal["shgp", "hgp", "hdp"] = "shgp",
    preset: Literal["paper"] | None = None,
    truncation: int | None = None,
    initial: Literal["weights", "stationary"] = "weights",
    alpha0: Hyperparameter = None,
    alpha: Hyperparameter = None,
    stickiness: Hyperparameter = None,
    method: Literal["mcmc", "svi"] = "mcmc",
    num_warmup: int = 400,
    num_samples: int | None = None,
    max_samples: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    progress_bar: bool = True,
    checkpoint: Path | None = None,
    shard: bool = False,
) -> HMMFit:
    """Fit a hidden Markov model, reversible by default, and learn its number of states.

    Parameters
    ----------
    y
        `y[step]` or `y[step, channel]`, or a list of those, in any units. NaN is missing, entry by entry.
        A sequence can be an array or a pandas or xarray object; see also `as_sequences`.
    emission
        What a state emits. A multinomial's channels are its categories; those of the others are separate measurements.
    covariance
        Of Gaussian channels within a state. The default is `"full"` for up to 16 channels, and `"diagonal"` for more.
    size_factors
        They multiply the rates of counts: one for each step, channel or entry, and a list of those if `y` is a list.
    symbols
        The labels of a categorical `y`, in order. The default is those that occur, sorted.
    preset
        `"paper"` has the paper's shapes and emission priors, and `Gamma(1, 1)` priors on `alpha0` and `alpha`.
        It takes the data as given, so standardise Gaussian data first.
    truncation
        The most states that the prior allows. By default it starts at 20, and doubles until the states fit.
    time_step, prior, initial, alpha0, alpha, stickiness
        As for `fit_chain`.
    method
        `"svi"` is a far faster approximation for large data, from minibatches of subsequences.
        Its `resume()` starts MCMC from there.
    num_warmup, num_samples, num_chains, seed, progress_bar
        The length and number of the chains, their random seed, and whether to show their progress.
    max_samples
        Without `num_samples`, each chain takes 500 draws, and goes on to this many (1,000) until the fit converges.
    checkpoint
        A file that is kept up to date as the run goes on. `bdfpjax.load(checkpoint).resume()` finishes a killed run.
    shard
        Share the steps among all devices and processes, instead of the chains. It is for data that outgrow one.
    """
    schedule = Schedule(
        num_warmup, num_samples, num_chains, seed, progress_bar, max_samples, bool(shard), method
    ).checked()
    options = MarkovOptions(prior, preset, initial, alpha0, alpha, stickiness, time_step).checked()
    num_states = STARTING_TRUNCATION if truncation is None else as_count("truncation", truncation, 1)
    y, labels = take_labels("y", y, time_step)
    shapes = [shape_of(each) or (1,) for each in (y if isinstance(y, list | tuple) and y and shape_of(y[0]) else [y])]
    _check_size(
        (sum(shape[0] for shape in shapes), *shapes[0][1:]), num_states, schedule.num_chains if method == "mcmc" else 1
    )
    given = SequenceInput.read("y", y, emission, size_factors, symbols)
    given = given if options.paper else given.standardised()
    family, sizes = given.family(covariance, options.paper)

    with jax.enable_x64():
        hyperpriors, constants = ({}, {}) if options.paper else given.default_priors()
        hyperparameters = options.hyperparameters(gamma_prior(*SPARING_ALPHA0), gamma_prior(1, 1)) | hyperpriors
        data = MarkovData(as_array(given.y), hyperparameters, constants, given.covariate())
    model = options.model(num_states, schedule.num_warmup)
    model = replace(model, family=family, family_sizes=sizes, lengths=given.lengths)
    fit = Run(HMMJob(options, given, labels, model, data, truncation is None), schedule).go(checkpoint)
    if len(fit.labels) == truncation:
        message = f"All {num_states} states were in use. If that is not their known number, leave truncation unset."
        warnings.warn(message, CapacityWarning, stacklevel=2)
    return fit
