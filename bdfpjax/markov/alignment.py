"""Matching hidden states across draws, whose numbers mean nothing."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import linear_sum_assignment

# How much similar emissions count beside shared steps. They decide for states that no probed step is in.
SIGNATURE_WEIGHT = 0.1


def align(
    probed: Int[np.ndarray, "draw probe"],
    signatures: Float[np.ndarray, "draw state coordinate"],
    used: Bool[np.ndarray, "draw state"],
) -> Int[np.ndarray, "draw state"]:
    """A label for each used state, and -1 for the rest, from each draw's states at the same few steps.

    States that most draws have come first, in the order of their emissions' first coordinate.
    """
    sizes, labels = used.sum(1), np.full(used.shape, -1)
    steps, centres = np.zeros((sizes.max(), probed.shape[1]), np.float32), np.zeros((sizes.max(), signatures.shape[2]))
    counts = np.zeros(sizes.max())
    # The first pass starts from the draws of the usual size. The second matches all of them to what it found.
    by_typicality = np.argsort(np.abs(sizes - np.median(sizes)), kind="stable")
    for draw in [*by_typicality[:: max(len(used) // 400, 1)], *by_typicality]:
        states = np.flatnonzero(used[draw])
        own, signature = (probed[draw] == states[:, None]).astype(np.float32), signatures[draw, states]
        shared = own @ steps.T
        overlap = shared / (own.sum(1)[:, None] + steps.sum(1) - shared + 1)
        likeness = (counts > 0) / (1 + ((signature[:, None] - centres) ** 2).sum(2))
        labels[draw, states] = chosen = linear_sum_assignment(overlap + SIGNATURE_WEIGHT * likeness, maximize=True)[1]
        counts[chosen] += 1
        steps[chosen] += (own - steps[chosen]) / counts[chosen, None].astype(np.float32)
        centres[chosen] += (signature - centres[chosen]) / counts[chosen, None]
    presence = np.bincount(labels[used], minlength=len(counts)) / len(used)
    order = np.lexsort((centres[:, 0], -np.minimum(presence, 0.5)))
    return np.where(used, np.argsort(order)[labels], -1)
