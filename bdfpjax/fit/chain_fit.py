"""The result of `fit_chain`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Float, Int
from scipy.special import gammaln, logsumexp

from bdfpjax.fit.markov_fit import MarkovFit
from bdfpjax.fit.markov_model import MarkovModel
from bdfpjax.fit.markov_run import merge
from bdfpjax.fit.pointwise import OneDraw
from bdfpjax.fit.sampling import Run
from bdfpjax.fit.sequence_input import MISSING, encode, split_sequences
from bdfpjax.inputs.numbers import check_memory
from bdfpjax.inputs.sequences import SequenceLabels, take_labels
from bdfpjax.markov import messages
from bdfpjax.markov.checks import count_pairs
from bdfpjax.markov.priors import LogShapes
from bdfpjax.numerics.summaries import evenly

PREDICTION_DRAWS = 50


class Observed(NamedTuple):
    labels: np.ndarray
    counts: Float[np.ndarray, "state state"]
    first: Float[np.ndarray, " state"]
    codes: list[Int[np.ndarray, " step"]]
    several: bool

    @classmethod
    def of(cls, labels: np.ndarray, codes: list[np.ndarray], lag: int, several: bool) -> "Observed":
        """A first state counts only if a transition from it does."""
        first = [each[0] for each in codes if len(each) > lag and min(each[0], each[lag]) != MISSING]
        counts = count_pairs(codes, len(labels), lag, lag)
        return cls(labels, counts, np.bincount(first, minlength=len(labels)), codes, several)


class ChainFit(MarkovFit):
    """The posterior of an observed Markov chain."""

    plot_kinds = ("kinetics", "dwell_times", "lags", "chains")

    def __init__(self, run: Run, model: MarkovModel, seen: Observed, names: SequenceLabels, lag: int) -> None:
        (values, occupied), size = merge(run.draws()), len(seen.labels)
        if model.edges.num_states > size:
            occupied = occupied.relabel(np.broadcast_to(np.arange(model.edges.num_states), occupied.groups.shape), size)
        super().__init__(run, values, occupied, seen.labels, names, lag, list(map(len, seen.codes)), seen.several)
        self._model, self._seen = model, seen
        self._check_equilibrium(seen.counts)

    def _trajectories(self) -> list[Int[np.ndarray, " step"]]:
        if not self._seen.codes:
            raise ValueError("This needs trajectories, and the fit was given only counts.")
        return self._seen.codes

    def _infer_missing(self, codes: Int[np.ndarray, " step"], steps: Int[np.ndarray, " time"]) -> np.ndarray:
        """Probabilities at missing steps. Steps whole lags apart form a chain, of which only the gaps matter."""
        order = np.argsort(np.arange(len(codes)) % self.lag, kind="stable")
        missing, is_next = codes[order] == MISSING, np.diff(order, prepend=-self.lag - 1) == self.lag
        near = missing | (np.roll(missing, 1) & is_next) | np.roll(missing & is_next, -1)
        kept, starts = order[near], np.diff(order[near], prepend=-self.lag - 1) != self.lag
        possible = (codes[kept, None] == np.arange(len(self.labels))) | (codes[kept, None] == MISSING)
        total, draws = np.zeros(possible.shape), evenly(len(self._occupied.groups), PREDICTION_DRAWS)
        with jax.enable_x64(), np.errstate(divide="ignore"):
            for draw in (self._occupied.take(number[None]) for number in draws):
                law = messages.LogLaw(np.log(draw.matrices()[0]), np.log(draw.stationary[0] + 1e-100))
                total += np.nan_to_num(jax.jit(messages.smooth)(law, np.log(possible * 1.0), starts).posterior)
        rows = total[np.argsort(kept)[np.searchsorted(np.sort(kept), steps)]]
        return rows / np.where(rows.any(1), rows.sum(1), np.nan)[:, None]

    def _padded(self, steps: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        each = zip(self._trajectories(), steps, strict=True)
        return [
            (np.pad(codes, (0, max(own.max() + 1 - len(codes), 0)), constant_values=MISSING), own)
            for codes, own in each
        ]

    def _probabilities(self, steps: list[np.ndarray]) -> list[np.ndarray]:
        results = []
        for codes, own in self._padded(steps):
            results.append((codes[own, None] == np.arange(len(self.labels))).astype(float))
            if (missing := codes[own] == MISSING).any():
                results[-1][missing] = self._infer_missing(codes, own[missing])
        return results

    def states(self, times: ArrayLike | None = None) -> Any:
        """The label at each step: the one seen, or else the most probable."""
        results, steps = [], self._steps(times)
        for codes, own in self._padded(steps):
            best = codes[own]
            if (missing := best == MISSING).any():
                best[missing] = self._infer_missing(codes, own[missing]).argmax(1)
            results.append(self.labels[best])
        return self._by_step(results, steps, "state")

    def predict(self, times: ArrayLike | None = None) -> Any:
        """The same as `states`, since labels have no mean. `state_probabilities` gives the uncertainty."""
        return self.states(times)

    def score(self, trajectories: Any) -> float:
        """The log posterior predictive probability of new trajectories, at every `lag`-th step as in the fit."""
        trajectories = take_labels("trajectories", trajectories, None)[0]
        codes = encode(split_sequences("trajectories", trajectories, 1)[0], self.labels, "states")[0]
        counts, first = count_pairs(codes, len(self.labels), self.lag, self.lag), [each[0] for each in codes]
        if (counts * ~self._model.edges.allowed[: len(counts), : len(counts)]).any():
            return -np.inf
        known = (self._seen.counts + self.reversible * self._seen.counts.T) > 0
        with np.errstate(divide="ignore"):
            chances = np.log(self._occupied.flat[:, np.flatnonzero(counts * known)].toarray())
        each = (chances + self._occupied.log_kept[:, np.nonzero(counts * known)[0]]) @ counts[counts * known > 0]
        each += self._values["log_initial"][:, [state for state in first if state != MISSING]].sum(1)
        return float(logsumexp(each + self._log_novelty(counts * ~known, counts.sum(1))) - np.log(len(each)))

    def _log_novelty(
        self, counts: Float[np.ndarray, "state state"], new_exits: np.ndarray
    ) -> Float[np.ndarray, " draw"]:
        """The log probability of transitions along edges that the fit never saw, by a Pólya urn.

        Almost every draw gives such an edge next to no weight, so an average over draws would miss it.
        """
        source, target = np.nonzero(counts)
        shapes = LogShapes(*np.moveaxis(self._values["log_shapes"], 1, 0))
        exits, both_ways = self._seen.counts.sum(1) + (new_exits - 1) / 2, self.reversible & (source != target)
        with jax.enable_x64():
            log_shapes = np.asarray(shapes.at(source, target))
        by_row = shapes.row + logsumexp(shapes.column, 1, keepdims=True)
        # A reversible edge also went unseen from its other end, which counts as much again.
        trials = np.exp(by_row[:, source]) + exits[source] * (1 + both_ways * (self._seen.counts.sum(1)[target] > 0))
        backward = both_ways * counts[target, source]
        rising = gammaln(np.exp(log_shapes) + counts[source, target] + backward) - gammaln(np.exp(log_shapes) + 1)
        return ((rising + log_shapes) / (1 + (backward > 0)) - counts[source, target] * np.log(trials)).sum(1)

    def _observations(self) -> xr.DataArray:
        """Each transition that the fit counted, sorted by its source. The values are the targets' numbers."""
        counts = self._seen.counts
        if (counts != np.round(counts)).any():
            raise ValueError("Pointwise terms need whole numbers of transitions, and counts has fractions.")
        check_memory(f"{counts.sum():,.0f} transitions", 100 * counts.sum(), "Use fewer.")
        source, target = np.divmod(np.repeat(np.arange(counts.size), counts.astype(int).ravel()), len(counts))
        coords = {"state": ("observation", self.labels[source]), "to_state": ("observation", self.labels[target])}
        return xr.DataArray(target, coords, "observation")

    def _terms_and_fresh(self, draws: Int[np.ndarray, " draw"]) -> Iterator[OneDraw]:
        rng, counts = np.random.default_rng(self._seed), self._seen.counts.astype(int)
        for draw in (self._occupied.take(number[None]) for number in draws):
            matrix = draw.matrices()[0]
            fresh = [
                rng.choice(len(row), total, p=row / row.sum()) for row, total in zip(matrix, counts.sum(1), strict=True)
            ]
            yield np.log(np.repeat(matrix.ravel(), counts.ravel())), np.concatenate(fresh)
