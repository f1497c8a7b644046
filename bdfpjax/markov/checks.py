"""Checks of a Markov model against the sequences that it was fitted to."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import connected_components
from scipy.stats import chi2

from bdfpjax.markov.occupied import Matrices

# A part of the state space that is never re-entered matters if it holds this share of the steps.
MIN_ONE_WAY_SHARE = 0.02
SIGNIFICANCE = 1e-4


class EquilibriumWarning(UserWarning):
    """The data speak against the reversible chain at equilibrium that was fitted to them."""


def count_pairs(
    trajectories: Sequence[Int[np.ndarray, " step"]], num_states: int, lag: int, stride: int
) -> Float[np.ndarray, "state state"]:
    """Pairs of states `lag` steps apart, taken every `stride` steps. One with a negative (missing) end is skipped."""
    source, target = (
        np.concatenate([each[part] for each in trajectories]) for part in (np.s_[:-lag:stride], np.s_[lag::stride])
    )
    cells = (source * num_states + target)[(source >= 0) & (target >= 0)]
    return np.bincount(cells, minlength=num_states**2).reshape(num_states, num_states).astype(float)


def against_equilibrium(
    counts: Float[np.ndarray, "state state"], fitted: Float[np.ndarray, "state state"], labels: np.ndarray
) -> str | None:
    """A caution if traffic goes only one way, or round a cycle more often in one direction."""
    links, visits = counts > 0.5, counts.sum(1)
    part = connected_components(links, connection="strong")[1]
    share = np.bincount(part, visits)[part] / max(visits.sum(), 1)
    is_large, problem = (share >= MIN_ONE_WAY_SHARE) & (share * visits.sum() >= 10), None
    for source, target in np.argwhere(links & (part[:, None] != part) & is_large[:, None] & is_large)[:1]:
        problem = f"the sequences go from state {labels[source]} to state {labels[target]}, but never back"

    # Pearson's test of each edge's split between its directions, with one degree of freedom for each cycle.
    expected, total = visits[:, None] * fitted, counts + counts.T
    edges = np.triu(total > 0.5, 1)
    forward = np.clip(expected[edges] / (expected + expected.T)[edges], 1e-9, 1 - 1e-9)
    statistic = np.sum((counts[edges] - total[edges] * forward) ** 2 / (total[edges] * forward * (1 - forward)))
    num_cycles = edges.sum() - len(counts) + connected_components(edges, directed=False)[0]
    if num_cycles > 0 and chi2.sf(statistic, len(forward)) < SIGNIFICANCE:
        problem = "the sequences go round cycles of states more often in one direction than in the other"
    return problem and (
        f"There is evidence against equilibrium: {problem}. The stationary law and the slowest timescales rest on "
        "that assumption. If it does not hold, use the non-reversible prior='hgp'."
    )


def chance_of_return(
    matrices: Matrices, starts: Float[np.ndarray, " state"], sets: Bool[np.ndarray, "set state"], power: int
) -> Float[np.ndarray, "draw set"]:
    """The probability of being in each set after `power` lags, starting within it in proportion to `starts`."""
    return ((sets * starts) @ np.linalg.matrix_power(matrices, power) * sets).sum(-1) / (sets @ starts)
