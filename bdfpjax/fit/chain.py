"""`fit_chain`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Bool, Float, PRNGKeyArray
from numpyro.distributions import Uniform

from bdfpjax.fit.arguments import Hyperparameter, as_array, as_count, gamma_prior
from bdfpjax.fit.chain_fit import ChainFit, Observed
from bdfpjax.fit.convergence import Convergence
from bdfpjax.fit.job import Job, Schedule
from bdfpjax.fit.markov_model import MarkovData, MarkovModel
from bdfpjax.fit.markov_options import MarkovOptions
from bdfpjax.fit.markov_run import MarkovDraws, MarkovRun, judge_markov
from bdfpjax.fit.sampling import Path, Run
from bdfpjax.fit.sequence_input import encode, split_sequences
from bdfpjax.infer.distributed import alone
from bdfpjax.inputs.numbers import as_numbers, check_memory, refuse_entries, shape_of
from bdfpjax.inputs.sequences import SequenceLabels, take_labels
from bdfpjax.markov.checks import count_pairs
from bdfpjax.markov.occupied import UNUSED, find_groups

# The most that the default prior is worth, in transitions. Any more would shorten slow timescales.
MAX_PRIOR_COUNT = 1.0
BUDGET, MANY_STATES, BUDGET_FOR_MANY_STATES = (500, 2000), 200, (200, 400)
# Past this, one sweep would take seconds and a draw's matrix over 100 MB.
MAX_STATES = 4000


@dataclass(frozen=True)
class ChainJob(Job):
    options: MarkovOptions
    seen: Observed
    labels: SequenceLabels
    lag: int
    model: MarkovModel
    data: MarkovData
    groups: np.ndarray
    x64: bool = True

    def budget(self) -> tuple[int, int]:
        return BUDGET if len(self.seen.labels) <= MANY_STATES else BUDGET_FOR_MANY_STATES

    def new_chain(self, key: PRNGKeyArray, schedule: Schedule) -> MarkovRun:
        return MarkovRun(self.model, self.data, self.model.start(key, self.data), self.groups)

    def judge(self, draws: Sequence[MarkovDraws]) -> Convergence:
        return judge_markov(draws)

    def fit(self, run: Run) -> ChainFit:
        return ChainFit(run, self.model, self.seen, self.labels, self.lag)

    def at_lag(self, lag: int) -> "ChainJob":
        """With arrays of the same shapes, so that lag must not have more pairs of states."""
        seen = Observed.of(self.seen.labels, self.seen.codes, lag, self.seen.several)
        return _job(self.options, seen, self.labels, lag, self.model, len(self.data.y))

    def fit_at_lags(self, trajectories: list[np.ndarray], lags: Sequence[int], **options: Any) -> list[ChainFit]:
        return fit_at_lags(trajectories, lags, **options)


def _read_counts(counts: Any, states: Sequence[Any] | None) -> Observed:
    if isinstance(counts, pd.DataFrame):
        states = list(counts.index.union(counts.columns, sort=False)) if states is None else states
        counts = counts.reindex(index=states, columns=states, fill_value=0)
    if max(shape_of(counts), default=0) > MAX_STATES:
        raise ValueError(
            f"counts has shape {shape_of(counts)}, and at most {MAX_STATES} states can be fitted. Cluster them."
        )
    matrix = as_numbers("counts", counts.toarray() if hasattr(counts, "toarray") else counts, allow_missing=False)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
        raise ValueError(f"counts must be a square matrix, not of shape {matrix.shape}.")
    refuse_entries("counts", matrix, matrix < 0, "but counts cannot be negative.")
    labels = encode({}, range(len(matrix)) if states is None else states, "states")[1]
    if len(labels) != len(matrix):
        raise ValueError(f"states has {len(labels)} labels, but counts has {len(matrix)} rows.")
    return Observed(labels, matrix, np.zeros(len(matrix)), [], False)


def _with_prior_exits(counts: Float[np.ndarray, "state state"]) -> Float[np.ndarray, "state state"]:
    """Jeffreys' half count for leaving each state that is seen both to stay and to be left, shared among its exits.

    Without it, a state that is left once could well be a trap, and among hundreds one would set the slowest timescale.
    """
    exits = counts - np.diag(np.diag(counts))
    return counts + 0.5 * (np.diag(counts) > 0)[:, None] * exits / np.maximum(exits.sum(1, keepdims=True), 1)


def _listed(matrix: Float[np.ndarray, "state state"], size: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The seen pairs and their counts, padded to a size. By default that is one which similar data share."""
    pairs, count = np.array(np.nonzero(matrix), np.int32), int(np.count_nonzero(matrix))
    grain = max(1 << count.bit_length(), 512) // 8
    padding = (size or grain * (count // grain + 1)) - count
    return np.pad(pairs, ((0, 0), (0, padding))), np.pad(matrix[*pairs], (0, padding))


def _job(
    options: MarkovOptions, seen: Observed, names: SequenceLabels, lag: int, model: MarkovModel, num_pairs: int | None
) -> ChainJob:
    size, num_states = len(seen.labels), model.edges.num_states
    if seen.codes and not seen.counts.any():
        raise ValueError(f"No trajectory has two observed steps that are lag={lag} apart.")
    for source, target in seen.labels[np.argwhere((seen.counts > 0) & ~model.edges.allowed[:size, :size])]:
        raise ValueError(f"The data go from state {source} to state {target}, which allowed forbids.")
    as_given = options.paper or options.alpha is not None
    pairs, values = _listed(seen.counts if as_given else _with_prior_exits(seen.counts), num_pairs)
    matrix = np.pad(seen.counts, (0, num_states - size))
    groups = np.where(matrix.any(0) | matrix.any(1), find_groups(matrix[None])[0], UNUSED)
    with jax.enable_x64():
        # An HDP's rows each get the whole of `alpha`.
        most = MAX_PRIOR_COUNT / (size if options.prior == "hdp" else 1)
        sparing = Uniform(as_array(0), as_array(most), validate_args=False)
        hyperparameters = options.hyperparameters(gamma_prior(2, 2 / num_states), sparing)
        constants = {"pairs": jax.device_put(pairs), "first": as_array(np.pad(seen.first, (0, num_states - size)))}
        data = MarkovData(as_array(values), hyperparameters, constants)
    return ChainJob(options, seen, names, lag, model, data, groups)


def fit_at_lags(trajectories: list[np.ndarray], lags: Sequence[int], **options: Any) -> list[ChainFit]:
    """Of states that are numbered from 0, or negative where missing.

    The lag with the most pairs goes first, and the others are padded to share its compilation.
    """
    lags, size = [as_count("lag", lag, 1) for lag in lags], len(options["states"])
    widest = max(lags, key=lambda lag: np.count_nonzero(count_pairs(trajectories, size, lag, lag)))
    with alone():
        first = fit_chain([np.where(each < 0, np.nan, each) for each in trajectories], widest, **options)
        run: Any = first._run
        return [first if lag == widest else Run(run.job.at_lag(lag), run.schedule).go(None) for lag in lags]


def fit_chain(
    trajectories: Any = None,
    lag: int = 1,
    *,
    counts: Float[ArrayLike, "state state"] | None = None,
    states: Sequence[Any] | None = None,
    time_step: float | None = None,
    prior: Literal["shgp", "hgp", "hdp"] = "shgp",
    preset: Literal["paper"] | None = None,
    truncation: int | None = None,
    allowed: Bool[ArrayLike, "state state"] | None = None,
    initial: Literal["weights", "stationary"] = "weights",
    alpha0: Hyperparameter = None,
    alpha: Hyperparameter = None,
    stickiness: Hyperparameter = None,
    num_warmup: int = 150,
    num_samples: int | None = None,
    max_samples: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    progress_bar: bool = True,
    checkpoint: Path | None = None,
) -> ChainFit:
    """Fit a Markov chain, reversible by default, to trajectories whose states are seen.

    Parameters
    ----------
    trajectories
        `states[step]`, or a list of them. Labels are strings or integers from 0 up. NaN or None is missing.
    lag
        The number of steps that one transition spans. Every `lag`-th step is used, so that no two pairs overlap.
    counts
        Instead of trajectories, a matrix of independent transitions from each row's state to each column's.
    states
        The labels, in order. The default is those that occur, sorted.
    time_step
        The time from one step to the next, in the unit that results should have. The default is that of the
        trajectories' own times, in seconds for dates, or else 1.
    prior
        `"shgp"`, its non-reversible form `"hgp"`, or the weak-limit `"hdp"`.
    preset
        `"paper"` has the paper's shapes and `Gamma(1, 1)` priors on `alpha0` and `alpha`. It puts weight on
        transitions that never occur, which shortens slow timescales.
    truncation
        The prior's number of states. The default is the number of labels.
    allowed
        A boolean matrix over the labels. Transitions where it is false are impossible.
    initial
        The law of each trajectory's first state; see `SHGP`.
    alpha0, alpha, stickiness
        A number fixes one, and a NumPyro distribution is its prior. By default there is no stickiness.
    num_warmup, num_samples, num_chains, seed, progress_bar
        The length and number of the chains, their random seed, and whether to show their progress.
    max_samples
        Without `num_samples`, each chain takes 500 draws, and goes on to this many (2,000) until the fit converges.
        Above 200 states those are 200 and 400.
    checkpoint
        A file that is kept up to date as the run goes on. `bdfpjax.load(checkpoint).resume()` finishes a killed run.
    """
    schedule = Schedule(num_warmup, num_samples, num_chains, seed, progress_bar, max_samples).checked()
    options, lag = (
        MarkovOptions(prior, preset, initial, alpha0, alpha, stickiness, time_step).checked(),
        as_count("lag", lag, 1),
    )
    if (trajectories is None) == (counts is None):
        raise ValueError("Give either trajectories or counts=, and not both.")
    trajectories, names = take_labels("trajectories", trajectories, time_step)
    if counts is None:
        sequences, several = split_sequences("trajectories", trajectories, 1)
        codes, labels = encode(sequences, states, "states")
        if len(labels) > MAX_STATES:
            raise ValueError(f"There are {len(labels)} labels, and at most {MAX_STATES} can be fitted. Cluster them.")
        seen = Observed.of(labels, codes, lag, several)
    else:
        seen = _read_counts(counts, states)
    size = len(seen.labels)
    spare = 0 if truncation is None else as_count("truncation", truncation, size) - size
    check_memory(f"A chain on {size + spare} states", 200.0 * schedule.num_chains * (size + spare) ** 2, "Use fewer.")
    if allowed is not None:
        if np.shape(allowed) != (size, size):
            raise ValueError(f"allowed must have shape {(size, size)}, not {np.shape(allowed)}.")
        allowed = np.pad(np.asarray(allowed, bool), (0, spare), constant_values=True)
    model = options.model(size + spare, schedule.num_warmup, allowed)
    return Run(_job(options, seen, names, lag, model, None), schedule).go(checkpoint)
