"""`fit_hmm`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax

from bdfpjax.features.priors import CapacityWarning
from bdfpjax.fit.arguments import Hyperparameter, as_array, as_count, gamma_prior
from bdfpjax.fit.hmm_fit import HMMFit
from bdfpjax.fit.hmm_input import SequenceInput
from bdfpjax.fit.markov_model import MarkovData
from bdfpjax.fit.markov_options import MarkovOptions
from bdfpjax.fit.markov_run import MONITORED, MarkovRun, Outgrown
from bdfpjax.fit.sampling import Schedule, sample_chains

STARTING_TRUNCATION, GROW_BY = 20, 2
# The posterior holds spurious states of a few steps each, in proportion to `alpha0`, so its prior keeps it small.
SPARING_ALPHA0 = 2, 100
ROUNDS = (500, 1000)


def fit_hmm(
    y: Any,
    emission: Literal[
        "gaussian", "poisson", "negative_binomial", "categorical", "multinomial", "bernoulli"
    ] = "gaussian",
    *,
    covariance: Literal["diagonal", "full"] | None = None,
    size_factors: Any = None,
    symbols: Sequence[Any] | None = None,
    time_step: float = 1.0,
    prior: Literal["shgp", "hgp", "hdp"] = "shgp",
    preset: Literal["paper"] | None = None,
    truncation: int | None = None,
    initial: Literal["weights", "stationary"] = "weights",
    alpha0: Hyperparameter = None,
    alpha: Hyperparameter = None,
    stickiness: Hyperparameter = None,
    num_warmup: int = 400,
    num_samples: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    progress_bar: bool = True,
) -> HMMFit:
    """Fit a hidden Markov model, reversible by default, and learn its number of states.

    Parameters
    ----------
    y
        `y[step]` or `y[step, channel]`, or a list of those, in any units. NaN is missing, entry by entry.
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
    num_warmup, num_samples, num_chains, seed, progress_bar
        The length and number of the chains, their random seed, and whether to show their progress.
        Without `num_samples`, each chain takes 500 draws, and 1,000 if that may bring them to agree.
    """
    schedule = Schedule(num_warmup, num_samples, num_chains, seed, progress_bar).checked()
    options = MarkovOptions(prior, preset, initial, alpha0, alpha, stickiness, time_step).checked()
    num_states = STARTING_TRUNCATION if truncation is None else as_count("truncation", truncation, 1)
    given = SequenceInput.read("y", y, emission, size_factors, symbols)
    given = given if options.paper else given.standardised()
    family, sizes = given.family(covariance, options.paper)

    with jax.enable_x64():
        hyperpriors, constants = ({}, {}) if options.paper else given.default_priors()
        hyperparameters = options.hyperparameters(gamma_prior(*SPARING_ALPHA0), gamma_prior(1, 1)) | hyperpriors
        data = MarkovData(as_array(given.y), hyperparameters, constants, given.covariate())
        while True:
            model = options.model(num_states, schedule.num_warmup)
            model = replace(model, family=family, family_sizes=sizes, lengths=given.lengths)
            try:
                new_chain = partial(MarkovRun, model=model, data=data, may_grow=truncation is None)
                fit = HMMFit(
                    options, model, sample_chains(new_chain, schedule, ROUNDS, MONITORED), given, schedule.seed
                )
                break
            except Outgrown:
                # The truncation is part of the prior, so all the chains start again with the new one.
                num_states *= GROW_BY
    if len(fit.labels) == num_states:
        message = f"All {num_states} states were in use. If that is not their known number, leave truncation unset."
        warnings.warn(message, CapacityWarning, stacklevel=2)
    return fit
