"""Draws of a transition matrix, cut down to the states that each uses and stored sparsely.

Unused states, and links between groups of states that no sequence crosses between, come from the prior alone.
They would add slow modes that the data know nothing of.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

Matrices = Float[np.ndarray, "draw state state"]

# An edge is not stored if both its directions are less likely than this, far below a row sum's rounding.
NEGLIGIBLE = 1e-20
BATCH_ENTRIES = 4_000_000
UNUSED = -1


def find_groups(counts: Float[np.ndarray, "draw state state"]) -> Int[np.ndarray, "draw state"]:
    """Number the groups of states that each draw's transitions connect, by their first state."""
    num_draws, size, _ = counts.shape
    draw, source, target = np.nonzero(counts)
    links = sparse.coo_array(
        (np.ones(len(draw)), (draw * size + source, draw * size + target)), (num_draws * size,) * 2
    )
    component = connected_components(links, directed=False)[1]
    return (np.unique(component, return_index=True)[1][component] % size).reshape(num_draws, size)


def generator(matrices: Matrices) -> Matrices:
    """The identity less each matrix. The diagonal is summed from the other entries, so rare exits keep their digits."""
    generators = -matrices
    diagonal = np.einsum("dii->di", generators)
    diagonal[:] = 0
    diagonal[:] = -generators.sum(2)
    return generators


def solve_free(
    generators: Matrices, free: Bool[np.ndarray, "draw state"], right: Float[np.ndarray, "draw state"]
) -> Float[np.ndarray, "draw state"]:
    """Solve `generator · x = right` on the free states, with `x = right` on the rest.

    A leak at the level of rounding keeps the system regular even where the free states are never left.
    """
    identity, exit_rates = np.eye(free.shape[1]), np.diagonal(generators, axis1=1, axis2=2)
    leaky = generators + (4 * np.finfo(float).eps * exit_rates + NEGLIGIBLE**2)[..., None] * identity
    return np.linalg.solve(np.where(free[..., None], leaky, identity), right[..., None])[..., 0]


def _restrict(log_matrices: Matrices, groups: Int[np.ndarray, "draw state"]) -> tuple[sparse.csr_array, np.ndarray]:
    """Each used row's shares within its group, flattened; and the log of what they summed to."""
    (num_draws, size), used = groups.shape, groups != UNUSED
    together = groups[..., None] == np.where(used, groups, UNUSED - 1)[:, None]
    top = log_matrices.max(2, where=together, initial=-np.finfo(float).max)
    kept = log_matrices > (top + np.log(NEGLIGIBLE))[..., None]
    draw, source, target = np.nonzero((kept | kept.mT) & together)
    shares = np.exp(log_matrices[draw, source, target] - top[draw, source])
    totals = np.bincount(draw * size + source, shares, groups.size).reshape(groups.shape).clip(1)
    flat = sparse.csr_array((shares / totals[draw, source], (draw, source * size + target)), (num_draws, size**2))
    return flat, np.where(used, top + np.log(totals), 0)


def _dense(flat: sparse.csr_array) -> Matrices:
    """A state with no entries stays where it is."""
    matrices = flat.toarray().reshape(flat.shape[0], math.isqrt(flat.shape[1]), -1)
    np.einsum("dii->di", matrices)[~matrices.any(2)] = 1
    return matrices


def _decay_rates(generators: Matrices, groups: Int[np.ndarray, "draw state"], reversible: bool) -> np.ndarray:
    # An unused state decays at once, which sorts it last.
    rank, diagonal = np.arange(groups.shape[1]), np.einsum("dii->di", generators) + (groups == UNUSED)
    similar = -np.sqrt(generators * generators.mT) if reversible else generators.copy()
    np.einsum("dii->di", similar)[:] = diagonal
    gaps = np.linalg.eigvalsh(similar) if reversible else np.linalg.eigvals(similar)
    with np.errstate(divide="ignore"):
        rates = np.sort(-np.log1p(np.clip(np.abs(gaps) ** 2 - 2 * gaps.real, -1, 0)) / 2)
    known = ((groups == rank).sum(1, keepdims=True) <= rank) & (rank < (groups != UNUSED).sum(1, keepdims=True))
    return np.where(known, np.abs(rates), np.nan)[:, 1:]


def _shares_in_groups(log_weights: Float[np.ndarray, "draw state"], groups: np.ndarray) -> np.ndarray:
    cells, log_totals = (np.arange(len(groups))[:, None], groups), np.full((len(groups), groups.shape[1] + 1), -np.inf)
    np.logaddexp.at(log_totals, cells, log_weights)
    return np.where(groups != UNUSED, np.exp(log_weights - log_totals[cells]), 0)


class Occupied(NamedTuple):
    flat: sparse.csr_array
    """`[draw, state x state]`, with empty rows for unused states."""
    stationary: Float[np.ndarray, "draw state"]
    """Each group's own stationary law."""
    log_kept: Float[np.ndarray, "draw state"]
    """The log of each row's share before it was cut down."""
    groups: Int[np.ndarray, "draw state"]
    rates: Float[np.ndarray, "draw state-1"]
    """`-log|eigenvalue|`, slowest first. NaN between groups, and past the number of states in use."""

    @classmethod
    def of(
        cls, log_matrices: Matrices, log_stationary: Float[np.ndarray, "draw state"] | None, groups: np.ndarray
    ) -> "Occupied":
        """`log_stationary` is None unless the chain is reversible. `groups` are as `find_groups` numbers them."""
        (flat, log_kept), used = _restrict(log_matrices, groups), groups != UNUSED
        generators = generator(_dense(flat))
        if log_stationary is None:
            log_weights = np.log(np.abs(solve_free(generators.mT, used, used * 1.0)) + np.finfo(float).tiny)
        else:
            log_weights = log_stationary + log_kept
        rates = _decay_rates(generators, groups, log_stationary is not None)
        return cls(flat, _shares_in_groups(log_weights, groups), log_kept, groups, rates)

    @classmethod
    def concatenate(cls, parts: Sequence["Occupied"]) -> "Occupied":
        flat, *rest = zip(*parts, strict=True)
        return cls(sparse.vstack(flat, "csr"), *map(np.concatenate, rest))

    def take(self, draws: slice | np.ndarray) -> "Occupied":
        return Occupied(*(each[draws] for each in self))

    def batches(self) -> Iterator["Occupied"]:
        """Few enough draws at a time for `matrices`."""
        size = max(BATCH_ENTRIES // self.flat.shape[1], 1)
        return (self.take(slice(first, first + size)) for first in range(0, len(self.groups), size))

    def matrices(self) -> Matrices:
        """An unused state stays where it is."""
        return _dense(self.flat)

    def relabel(self, labels: Int[np.ndarray, "draw state"], num_labels: int) -> "Occupied":
        """Give each used state its new number. Any other state's label is ignored."""
        entries, size = self.flat.tocoo(), self.groups.shape[1]
        source, target = (labels[entries.row, state] for state in np.divmod(entries.col, size))
        flat = sparse.csr_array(
            (entries.data, (entries.row, source * num_labels + target)), (len(labels), num_labels**2)
        )
        draw, state = np.nonzero(self.groups != UNUSED)

        def moved(values: np.ndarray, filler: float) -> np.ndarray:
            result = np.full((len(labels), num_labels), filler, values.dtype)
            result[draw, labels[draw, state]] = values[draw, state]
            return result

        groups = moved(np.take_along_axis(labels, self.groups, 1), UNUSED)
        return Occupied(
            flat, moved(self.stationary, 0), moved(self.log_kept, 0), groups, self.rates[:, : num_labels - 1]
        )
