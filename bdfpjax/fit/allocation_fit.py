"""What the results of `fit_features` and `fit_network` share."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray

from bdfpjax.features.alignment import Aligned, FeatureSet, align
from bdfpjax.features.allocation import Features
from bdfpjax.fit.convergence import Convergence, disagree
from bdfpjax.fit.feature_chain import ChainDraws
from bdfpjax.fit.idata import reported
from bdfpjax.fit.pointwise import OneDraw
from bdfpjax.fit.result import Fit
from bdfpjax.fit.sampling import Run
from bdfpjax.fit.timeline import Timeline
from bdfpjax.inputs.labels import Labels
from bdfpjax.numerics.summaries import evenly, intervals, numbered, tidy

JUDGED = ("alpha", "birth_rate", "num_features", "noise_scale")
# Whole draws of each chain that are compared for the verdict, and the fewest that can show anything.
COMPARED_DRAWS, MIN_COMPARED_DRAWS = 30, 10


def feature_set(packed: Int[np.ndarray, "feature column"], shape: tuple[int, ...], values: np.ndarray) -> FeatureSet:
    """A draw's features, for data of that shape."""
    return FeatureSet.of(Features(packed, *shape[:2]), values)  # type: ignore[arg-type]


def _spread(chains: Sequence[ChainDraws], count: int) -> list[list[Any]]:
    """As many evenly spaced whole draws from each chain."""
    count = min(count, *(len(chain.snapshots) for chain in chains))
    return [[chain.snapshots[number] for number in evenly(len(chain.snapshots), count)] for chain in chains]


def _stuck_allocation(chains: Sequence[ChainDraws], shape: tuple[int, ...]) -> str | None:
    packed = [[snapshot.packed for snapshot in chain] for chain in _spread(chains, COMPARED_DRAWS)]
    if len(packed[0]) < MIN_COMPARED_DRAWS:
        return None
    distinct = [{frozenset(map(bytes, rows)) for rows in chain} for chain in packed]
    for number, own in enumerate(distinct):
        if len(own) == 1 and all(own) and (len(distinct) == 1 or any(other != own for other in distinct)):
            return f"the allocation is stuck, since it never changes in chain {number}"
    sets = [feature_set(rows, shape, rows[:, :0]) for chain in packed for rows in chain]
    found = align(sets, 0.9 / len(chains)).matches >= 0
    count = disagree(found.reshape(len(chains), len(packed[0]), found.shape[1]).mean(1)).sum()
    return (
        f"the allocation is stuck, since one chain always has and another never has {count} of the features"
        if count
        else None
    )


def judge_features(chains: Sequence[ChainDraws], shape: tuple[int, ...]) -> Convergence:
    values = [chain.values for chain in chains]
    others = [name for name in values[0] if name not in ("diverging", "log_density")]
    return Convergence.of(values, JUDGED, others, _stuck_allocation(chains, shape))


class AllocationFit(Fit):
    """Results are in the data's units, with its names and in its order of times."""

    def __init__(self, run: Run, given: Any) -> None:
        super().__init__(run)
        self._chains, self._shape = run.draws(), given.y.shape
        self._timeline: Timeline = given.timeline
        self._labels: Labels = given.labels
        self._snapshots = [snapshot for chain in self._chains for snapshot in chain.snapshots]
        self._fitted = sum(chain.fitted for chain in self._chains) / np.array(len(self._chains))
        self._alignments: dict[float, Aligned] = {}

    def _describe(self) -> str:
        return f"median {np.median([chain.values['num_features'] for chain in self._chains]):g} features"

    @property
    def times(self) -> np.ndarray:
        """The observation times, in the order given."""
        return self._timeline.clock.to_user(self._timeline.as_given)

    @property
    def time_unit(self) -> str:
        """The name of the unit of lifetimes and of `birth_rate`, if it is known."""
        return self._timeline.clock.unit

    def _groups(self, draws: dict[str, np.ndarray] | None = None) -> dict[str, xr.Dataset]:
        draws = draws or reported([chain.values for chain in self._chains])
        return self._labelled_groups(draws, self._labels.along(2, self._shape[2]))

    def _feature_set(self, snapshot: Any) -> FeatureSet:
        raise NotImplementedError

    def _feature_values(self, means: FeatureSet) -> dict[str, Any]:
        raise NotImplementedError

    def _aligned(self, min_probability: float) -> Aligned:
        if min_probability not in self._alignments:
            draws = [self._feature_set(each) for chain in _spread(self._chains, len(self._snapshots)) for each in chain]
            self._alignments[min_probability] = align(draws, min_probability)
        return self._alignments[min_probability]

    def features(self, min_probability: float = 0.5) -> xr.Dataset:
        """The features that at least `min_probability` of the draws agree on, earliest first.

        `probability` is that share. `membership`, `alive` and `loading` or `weight` are means over those draws.
        """
        aligned = self._aligned(min_probability)
        found = (
            aligned.dataset().isel(time=np.argsort(self._timeline.order)).assign(self._feature_values(aligned.means))
        )
        return found.assign_coords(time=self.times, object=self._labels.along(1, self._shape[1])).copy(deep=True)

    def _lifetimes(self, min_probability: float) -> xr.Dataset:
        """With times as numbers."""
        chains, matches = _spread(self._chains, len(self._snapshots)), self._aligned(min_probability).matches
        rng, ends = np.random.default_rng(self._seed), np.full((2, *matches.shape), np.nan)
        for number, (snapshot, own) in enumerate(zip(sum(chains, []), matches, strict=True)):  # noqa: RUF017
            start, stop = snapshot.packed[own[own >= 0], :2].T
            ends[:, number, own >= 0] = self._timeline.exact_ends(rng, snapshot.values, start, stop)
        birth, death = ends.reshape(2, len(chains), len(chains[0]), matches.shape[1])
        arrays = {"birth": birth, "death": death, "lifetime": death - birth}
        return numbered(xr.Dataset({name: (("chain", "draw", "feature"), each) for name, each in arrays.items()}))

    def _with_dates(self, arrays: xr.Dataset) -> xr.Dataset:
        dated = {name: each for name, each in arrays.items() if not str(name).startswith("lifetime")}
        return arrays.assign(
            {name: (each.dims, self._timeline.clock.to_user(each.values)) for name, each in dated.items()}
        )

    def lifetimes(self, min_probability: float = 0.5) -> xr.Dataset:
        """Draws of the `birth`, `death` and `lifetime` of each of `features()`; NaN in draws that lack it.

        The data place each end only between two observations. Outside the observed times, it comes from the prior.
        """
        if self.prior == "ibp":
            raise ValueError("Under prior='ibp' a feature lasts for one instant. Use 'bdfp' or 'bep' for lifetimes.")
        result = self._with_dates(self._lifetimes(min_probability))
        result["lifetime"].attrs = {"units": self.time_unit} if self.time_unit else {}
        return result

    def feature_table(self, min_probability: float = 0.5) -> pd.DataFrame:
        """A row for each of `features()`, with medians and 95% intervals of its `lifetimes()`."""
        found = self.features(min_probability)
        table = found[[name for name in found if found[name].dims == ("feature",)]]
        table["size"] = found.membership.sum("object")
        if self.prior != "ibp":
            ends = xr.merge([intervals(each, str(name)) for name, each in self._lifetimes(min_probability).items()])
            table = table.merge(self._with_dates(ends))
        return tidy(table)

    def reconstruction(self) -> xr.Dataset:
        """The data, `observed`, beside their posterior `mean`."""
        raise NotImplementedError

    def _tables(self) -> dict[str, pd.DataFrame]:
        found = self.features()
        by_name = {str(name): tidy(found[[name]]) for name in found if found[name].ndim == 2}
        return {"features": self.feature_table(), **by_name, "predictions": tidy(self.reconstruction())}

    def _mean_at_new(self, times: Float[np.ndarray, " new_time"]) -> Float[np.ndarray, "new_time ..."]:
        raise NotImplementedError

    def _mean_at(self, times: Float[np.ndarray, " new_time"]) -> Float[np.ndarray, "new_time ..."]:
        index = np.searchsorted(self._timeline.times[:-1], times)
        mean, is_new = self._fitted[index], self._timeline.times[index] != times
        if is_new.any():
            mean[is_new] = self._mean_at_new(times[is_new])
        return mean

    def _like_y(self, values: np.ndarray, times: Float[np.ndarray, " new_time"]) -> Any:
        return self._labels.attach(values, self._timeline.clock.to_user(times))

    def _read_new(self, y_new: Any, labelled: xr.DataArray | None, times: ArrayLike | None) -> tuple[Any, np.ndarray]:
        """New data in the fit's order of names, and their times."""
        if labelled is not None:
            y_new = self._labels.match("y_new", labelled)
            times = y_new[y_new.dims[0]] if times is None and y_new.dims[0] in y_new.coords else times
        return y_new, self._timeline.read_new(times)

    def _available_draws(self) -> int:
        return min(len(chain.snapshots) for chain in self._chains)

    def _terms_and_fresh(self, key: PRNGKeyArray, snapshot: Any, capacity: int) -> OneDraw:
        raise NotImplementedError

    def _pointwise(self, count: int) -> tuple[dict[str, np.ndarray], Iterator[OneDraw]]:
        chains = _spread(self._chains, count)
        values = reported(
            [jax.tree.map(lambda *each: np.stack(each), *(one.values for one in chain)) for chain in chains]
        )
        snapshots = [each for chain in chains for each in chain]
        capacity = 1 << max(len(each.packed) for each in snapshots).bit_length()
        keys = jax.random.split(jax.random.key(self._seed), len(snapshots))
        return values, (self._terms_and_fresh(key, each, capacity) for key, each in zip(keys, snapshots, strict=True))
