"""One chain of `fit_chain` or `fit_hmm`: its sweeps, and what it keeps."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from bdfpjax.fit.markov_model import MarkovData, MarkovModel
from bdfpjax.infer.kernel import unsound_message
from bdfpjax.infer.threads import Tick
from bdfpjax.markov.occupied import UNUSED, Occupied, find_groups

SLOWEST, HOW_MANY = "the slowest timescale", "the number of states"
MONITORED = ("alpha0", "alpha", HOW_MANY, SLOWEST)
# In warm-up, a truncation that may grow does so once this share of it is in use.
GROW_AT = 0.8
# Entries of the table that one compiled call may cover, so that the progress bar moves and Ctrl-C is heard.
ENTRIES_PER_CALL = 3e7


class Outgrown(Exception):
    """The states have come close to filling the truncation."""


class MarkovDraws(NamedTuple):
    values: dict[str, np.ndarray]
    occupied: Occupied


def merge(parts: Sequence[MarkovDraws]) -> MarkovDraws:
    """One run of draws after another."""
    values, occupied = zip(*parts, strict=True)
    return MarkovDraws(jax.tree.map(lambda *each: np.concatenate(each), *values), Occupied.concatenate(occupied))


class MarkovRun:
    """`groups` are those of an observed chain; a hidden one's are found in each draw."""

    def __init__(
        self,
        key: PRNGKeyArray,
        model: MarkovModel,
        data: MarkovData,
        groups: Int[np.ndarray, " state"] | None = None,
        may_grow: bool = False,
    ) -> None:
        self._model, self._data, self._groups, self._may_grow = model, data, groups, may_grow
        self._state, self._num_sweeps = model.start(key, data), 0
        self._parts: list[MarkovDraws] = []

    def sweeps_until(self, num_samples: int) -> int:
        return self._model.num_warmup + num_samples - self._num_sweeps

    def _advance(self, count: int) -> dict[str, np.ndarray]:
        self._state, on_device = self._model.advance(self._state, self._data, count)
        records = {name: np.asarray(rows)[:count].copy() for name, rows in on_device.items()}
        for sweep in np.flatnonzero(records.pop("unsound")):
            raise FloatingPointError(unsound_message("y", self._num_sweeps + int(sweep)))
        self._num_sweeps += count
        share = GROW_AT if self._num_sweeps <= self._model.num_warmup else 1
        if self._may_grow and records["num_states"].max() >= share * self._model.edges.num_states:
            raise Outgrown
        return records

    def _keep(self, records: dict[str, np.ndarray]) -> MarkovDraws:
        log_matrices = records.pop("log_matrix")
        if self._groups is None:
            groups = np.where(records["used"], find_groups(records["counts"]), UNUSED)
        else:
            groups = np.tile(self._groups, (len(log_matrices), 1))
        occupied = Occupied.of(log_matrices, records.pop("log_stationary", None), groups)
        slowest = np.fmin.reduce(occupied.rates, axis=1, initial=1e3)
        # Spread over one unit, the number fails R-hat if the chains disagree on it, but not for a rare excursion.
        spread = records["num_states"] + np.arange(self._num_sweeps - len(slowest), self._num_sweeps) % 2
        return MarkovDraws(records | {SLOWEST: np.log(slowest + 1e-300), HOW_MANY: spread}, occupied)

    def run(self, num_samples: int, tick: Tick) -> MarkovDraws:
        """Go on until there are that many draws."""
        affordable = max(int(ENTRIES_PER_CALL / (len(self._data.y) * self._model.edges.num_states)), 1)
        while self.sweeps_until(num_samples) > 0:
            until_warm = self.sweeps_until(0)
            wanted = until_warm if until_warm > 0 else self.sweeps_until(num_samples)
            records = self._advance(count := min(wanted, self._model.chunk_sweeps, affordable))
            tick(count)
            if until_warm <= 0:
                self._parts.append(self._keep(records))
        self._parts = [merge(self._parts)]
        return self._parts[0]
