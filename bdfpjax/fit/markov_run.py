"""One chain of `fit_chain` or `fit_hmm`: its sweeps, and what it keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from bdfpjax.fit.convergence import Convergence, disagree
from bdfpjax.fit.markov_model import MarkovData, MarkovModel
from bdfpjax.fit.processes import Restart
from bdfpjax.infer.kernel import GibbsNUTSState, unsound_message
from bdfpjax.infer.lanes import Step
from bdfpjax.infer.threads import Task
from bdfpjax.markov.occupied import UNUSED, Occupied, find_groups
from bdfpjax.numerics.memory import release_freed_memory
from bdfpjax.numerics.summaries import evenly

SLOWEST, HOW_MANY = "the slowest timescale", "the number of states"
JUDGED = ("alpha0", "alpha", HOW_MANY, SLOWEST)
# The share of pairs of steps on which chains must flatly disagree for the path to count as stuck.
STUCK_SHARE = 0.01
# In warm-up, a truncation that may grow does so once this share of it is in use.
GROW_AT = 0.8
# Entries of the table that one compiled call may cover, so that the progress bar moves and Ctrl-C is heard.
ENTRIES_PER_CALL = 3e7


class Outgrown(Restart):
    """The states have come close to filling the truncation."""


class MarkovDraws(NamedTuple):
    values: dict[str, np.ndarray]
    occupied: Occupied


def merge(parts: Sequence[MarkovDraws]) -> MarkovDraws:
    """One run of draws after another."""
    values, occupied = zip(*parts, strict=True)
    return MarkovDraws(jax.tree.map(lambda *each: np.concatenate(each), *values), Occupied.concatenate(occupied))


def _stuck_path(chains: Sequence[MarkovDraws]) -> str | None:
    """From whether pairs of steps share a state, which does not depend on labels."""
    if "probed" not in chains[0].values or len(chains[0].values["probed"]) < 10:
        return None
    paths = np.array([chain.values["probed"][evenly(len(chain.values["probed"]), 50)] for chain in chains])
    pairs = np.random.default_rng(0).integers(paths.shape[2], size=(2, 5000))
    together = (paths[..., pairs[0]] == paths[..., pairs[1]]).mean(1)
    if disagree(together).sum() > STUCK_SHARE * together.mean(0).sum():
        return "the hidden path is stuck, since steps that always share a state in one chain never do in another"
    return None


def judge_markov(chains: Sequence[MarkovDraws]) -> Convergence:
    return Convergence.of(
        [chain.values for chain in chains], JUDGED, ("stickiness", "noise_scale"), _stuck_path(chains)
    )


@dataclass
class MarkovRun:
    """Implements `Chain`."""

    model: MarkovModel
    data: MarkovData
    state: GibbsNUTSState
    groups: Int[np.ndarray, " state"] | None = None
    """Those of an observed chain. A hidden one's are found in each draw."""
    may_grow: bool = False
    num_sweeps: int = 0
    parts: list[MarkovDraws] = field(default_factory=list)

    @property
    def num_draws(self) -> int:
        return max(self.num_sweeps - self.model.num_warmup, 0)

    def sweeps_until(self, num_samples: int) -> int:
        return self.model.num_warmup + num_samples - self.num_sweeps

    def _step(self, count: int) -> Step:
        return Step(MarkovModel.advance, self.model, self.data, (self.state,), (count,), self.num_sweeps)

    def _sweep(self, count: int) -> Task[dict[str, np.ndarray]]:
        self.state, on_device = yield self._step(count)
        records = {name: np.asarray(rows)[:count].copy() for name, rows in on_device.items()}
        for sweep in np.flatnonzero(records.pop("unsound")):
            raise FloatingPointError(unsound_message("y", self.num_sweeps + int(sweep)))
        self.num_sweeps += count
        share = GROW_AT if self.num_sweeps <= self.model.num_warmup else 1
        if self.may_grow and records["num_states"].max() >= share * self.model.edges.num_states:
            raise Outgrown
        return records

    def _keep(self, records: dict[str, np.ndarray]) -> MarkovDraws:
        log_matrices = records.pop("log_matrix")
        if self.groups is None:
            groups = np.where(records["used"], find_groups(records["counts"]), UNUSED)
        else:
            del records["weights"]  # `occupied` holds the same in far less room
            groups = np.tile(self.groups, (len(log_matrices), 1))
        occupied = Occupied.of(log_matrices, records.pop("log_stationary", None), groups)
        slowest = np.fmin.reduce(occupied.rates, axis=1, initial=1e3)
        # Spread over one unit, the number fails R-hat if the chains disagree on it, but not for a rare excursion.
        spread = records["num_states"] + np.arange(self.num_sweeps - len(slowest), self.num_sweeps) % 2
        return MarkovDraws(records | {SLOWEST: np.log(slowest + 1e-300), HOW_MANY: spread}, occupied)

    def advance(self, num_samples: int) -> Task[int]:
        if self.num_sweeps == 0:  # compile first, so that the compiler's memory is free for the sweeps
            yield self._step(0)
            release_freed_memory()
        affordable = max(int(ENTRIES_PER_CALL / (len(self.data.y) * self.model.edges.num_states)), 1)
        until_warm = self.sweeps_until(0)
        count = min(
            until_warm if until_warm > 0 else self.sweeps_until(num_samples), self.model.chunk_sweeps, affordable
        )
        records = yield from self._sweep(count)
        if until_warm <= 0:
            self.parts = [*self.parts, self._keep(records)]
        return count

    def result(self, num_samples: int) -> MarkovDraws:
        values, occupied = merge(self.parts)
        return MarkovDraws(
            {name: each[:num_samples] for name, each in values.items()}, occupied.take(slice(num_samples))
        )
