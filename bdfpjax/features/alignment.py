"""Matching features across draws, whose slots mean nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float, Int, Shaped
from scipy.optimize import linear_sum_assignment

from bdfpjax.features.allocation import Features
from bdfpjax.numerics.summaries import evenly, numbered

# Two features can be the same one only if their cells overlap by this much.
MIN_JACCARD = 0.3
# In the first pass, a candidate that this many draws have not matched is forgotten.
PATIENCE = 25
MAX_ALIGNED_DRAWS = 1000


class FeatureSet(NamedTuple):
    """Features of one draw, or averages of them."""

    members: Shaped[np.ndarray, "feature object"]
    alive: Shaped[np.ndarray, "feature time"]
    loadings: Float[np.ndarray, "feature variable"]

    @classmethod
    def of(cls, features: Features, loadings: Float[np.ndarray, "feature variable"]) -> "FeatureSet":
        return cls(np.asarray(features.members), np.asarray(features.alive), loadings)

    def select(self, index: np.ndarray) -> "FeatureSet":
        return FeatureSet(*(array[index] for array in self))


class Aligned(NamedTuple):
    means: FeatureSet
    matches: Int[np.ndarray, "draw feature"]
    """Each feature's number in each draw, or -1 if the draw lacks it."""

    def dataset(self) -> xr.Dataset:
        """Each feature's `probability`, and its mean `membership` and `alive` over the draws that have it."""
        arrays = {
            "membership": (("feature", "object"), self.means.members),
            "alive": (("feature", "time"), self.means.alive),
        }
        return numbered(xr.Dataset({"probability": ("feature", (self.matches >= 0).mean(0))} | arrays))


def jaccard(first: FeatureSet, second: FeatureSet) -> Float[np.ndarray, "first second"]:
    """The overlap of the (time, object) cells of each pair of features."""
    shared = (first.members.astype(float) @ second.members.T) * (first.alive.astype(float) @ second.alive.T)
    cells = [each.members.sum(1) * each.alive.sum(1) for each in (first, second)]
    return shared / (cells[0][:, None] + cells[1] - shared)


def _match(reference: FeatureSet, draw: FeatureSet) -> tuple[np.ndarray, np.ndarray]:
    overlap = jaccard(reference, draw)
    rows, columns = linear_sum_assignment(overlap * (overlap >= MIN_JACCARD), maximize=True)
    good = overlap[rows, columns] >= MIN_JACCARD
    return rows[good], columns[good]


def _average(reference: FeatureSet, draws: Sequence[FeatureSet], extend: bool) -> tuple[FeatureSet, np.ndarray, list]:
    """The mean of the features matched to each of the reference's, their number, and each draw's matches.

    With `extend`, the reference follows those means and takes in unmatched features.
    """
    means = FeatureSet(*(array.astype(float) for array in reference))
    (counts, last_seen), pairs = np.zeros((2, len(means.members))), []
    for number, draw in enumerate(draws):
        rows, columns = _match(means if extend else reference, draw)
        pairs.append((rows, columns))
        counts[rows] += 1
        last_seen[rows] = number
        for mean, own in zip(means, draw, strict=True):
            mean[rows] += (own[columns] - mean[rows]) / counts[rows, None]
        if extend:
            kept = number - last_seen < PATIENCE * counts
            new = np.setdiff1d(np.arange(len(draw.members)), columns)
            means = FeatureSet(*map(np.concatenate, zip(means.select(kept), draw.select(new), strict=True)))
            counts = np.append(counts[kept], np.ones(len(new)))
            last_seen = np.append(last_seen[kept], np.full(len(new), number))
    return means, counts, pairs


def align(draws: Sequence[FeatureSet], min_probability: float) -> Aligned:
    """Features that are in at least that share of the draws, averaged over those that have them. Earliest first."""
    if not 0 <= min_probability <= 1:
        raise ValueError(f"min_probability must be between 0 and 1, not {min_probability}.")
    candidates, counts, _ = _average(draws[0].select(np.arange(0)), draws, extend=True)
    means, counts, pairs = _average(candidates.select(counts >= min_probability * len(draws) / 2), draws, extend=False)
    matches = np.full((len(draws), len(counts)), -1)
    for own, (rows, columns) in zip(matches, pairs, strict=True):
        own[rows] = columns
    kept = np.flatnonzero((counts > 0) & (counts >= min_probability * len(draws)))
    kept = kept[np.lexsort((-means.members[kept].sum(1), (means.alive[kept] >= 0.5).argmax(1)))]
    return Aligned(means.select(kept), matches[:, kept])


def align_features(draws: Features, min_probability: float = 0.5) -> xr.Dataset:
    """The features that at least `min_probability` of a model's draws agree on, as in a fit's `features()`.

    `draws` is `prior.unpack` of the site's draws, grouped by chain or not. At most 1,000 of them are used.
    """
    packed = np.asarray(draws.packed).reshape(-1, *draws.packed.shape[-2:])
    each = (draws.with_packed(rows[rows.any(1)]) for rows in packed[evenly(len(packed), MAX_ALIGNED_DRAWS)])
    return align([FeatureSet.of(one, np.zeros((one.capacity, 0))) for one in each], min_probability).dataset()
