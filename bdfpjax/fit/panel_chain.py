"""One chain of `fit_features`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bdfpjax.features.baselines import Baselines
from bdfpjax.features.search import SEARCH_SHARE
from bdfpjax.features.trends import Trends
from bdfpjax.fit.arguments import as_array
from bdfpjax.fit.feature_chain import FeatureChain
from bdfpjax.fit.panel_model import PanelData, PanelModel, blank_trends, move_baselines, move_trends
from bdfpjax.fit.processes import Restart
from bdfpjax.infer.kernel import GibbsNUTSState
from bdfpjax.infer.lanes import Step, on_host_if_small
from bdfpjax.infer.threads import Task

# Factors join one at a time, so that each finds the largest pattern that the others left.
SWEEPS_PER_FACTOR, ALL_FACTORS = 2, 1000
# The smallest noise, as a share of the data's spread, that float32 is trusted with.
MIN_FLOAT32_NOISE = 5e-3
# Levels this much more variable than the series themselves are too large to be features.
DOMINANT_VARIANCE_RATIO = 5


class NeedsFloat64(Restart):
    """The noise has turned out too small for float32."""


class Snapshot(NamedTuple):
    """One whole draw, on the host and in working units. Only filled slots are kept."""

    values: dict[str, np.ndarray]
    packed: Int[np.ndarray, "feature column"]
    loadings: Float[np.ndarray, "feature variable"]
    levels: Float[np.ndarray, "variable object"]
    shared_levels: Float[np.ndarray, "variable object"]
    noise_precision: Float[np.ndarray, " object"]
    trends: Trends | None

    @classmethod
    def of(cls, values: dict[str, np.ndarray], whole: "PanelStart") -> "Snapshot":
        packed, loadings, baselines = np.asarray(whole.sites["features"]), np.asarray(whole.loadings), whole.baselines
        others = baselines.levels, baselines.shared_levels, baselines.noise_precision, whole.trends
        return cls(values, packed[packed.any(1)], loadings[packed.any(1)], *jax.tree.map(np.array, others))


class PanelStart(NamedTuple):
    """All that a chain needs to start from a draw."""

    sites: dict[str, np.ndarray]
    """The packed allocation, and the hyperparameters unconstrained."""
    loadings: Float[np.ndarray, "slot variable"]
    baselines: Baselines
    trends: Trends | None


def _count_dominant_levels(y: Float[np.ndarray, "time variable object"]) -> int:
    """The number of directions in which the objects' means vary too much for features to explain."""
    means = np.ma.masked_invalid(y).mean(0).filled(0)
    return int(np.sum(np.linalg.svd(means, compute_uv=False) ** 2 > DOMINANT_VARIANCE_RATIO * means.size))


@dataclass
class PanelChain(FeatureChain):
    trend_start: int | None = None
    """The sweep at which trends join the model, or None for never."""
    trends: Trends | None = None
    num_dominant_levels: int = 0
    has_all_factors: bool = False
    """Whether it started from a draw in which they were all in use."""
    # Spare slots cost little, so compiling again can be rare.
    grow_by: ClassVar[int] = 4

    @classmethod
    def start(
        cls, key: PRNGKeyArray, model: PanelModel, data: PanelData, trend_start: int | None, snapshot_bytes: float = 0
    ) -> "PanelChain":
        levels = _count_dominant_levels(np.asarray(data.y))
        return cls(
            model, data, model.start(key, data), snapshot_bytes, trend_start=trend_start, num_dominant_levels=levels
        )

    def _num_factors(self, first_sweep: int) -> int:
        """How many factors are in the model by now; after warm-up, all there are."""
        if self.has_all_factors or self.num_sweeps >= self.model.num_warmup:
            return ALL_FACTORS
        return 1 + (self.num_sweeps - first_sweep) // SWEEPS_PER_FACTOR

    def moved_to(self, start: PanelStart) -> "PanelChain":
        sites, loadings, baselines, trends = jax.tree.map(
            lambda each: as_array(each) if each.dtype.kind == "f" else each, start
        )
        kernel = self.state.kernel._replace(z=sites, latents={"y": loadings})
        state = self.state._replace(
            kernel=kernel, baselines=baselines, trend=trends.term() if trends else self.state.trend
        )
        return replace(self, state=state, trends=trends, trend_start=0 if trends else None, has_all_factors=True)

    def _step(self, function: Callable[..., Any], model: Any, own: tuple[Any, ...], *numbers: int) -> Step:
        return Step(function, model, self.data, own, numbers, self.num_sweeps)

    def sweep(self) -> Task[dict[str, np.ndarray]]:
        kernel, baselines, trend, key = self.state
        kernel, values, self._rest = yield self._step(PanelModel.move_features, self.model, (kernel, baselines, trend))
        values = {name: np.array(value) for name, value in values.items()}
        if self.model.with_levels:
            scales = (values[name] / np.asarray(self.data.unit) for name in ("noise_scale", "level_scale"))
            # Most level factors wait for the search, or they would lock in a feature that was found inside out.
            first_sweep = 0 if self.trend_start == 0 else int(SEARCH_SHARE * self.model.num_warmup)
            num_active = max(self._num_factors(first_sweep), self.num_dominant_levels)
            own = key, baselines, *scales, self._rest, trend
            key, baselines, self._rest, weight = yield self._step(
                move_baselines, self.model.vary_noise, own, num_active
            )
        if self.trend_start is not None and self.num_sweeps >= self.trend_start:
            own = key, self.trends or blank_trends(self.data), self._rest, weight
            key, self.trends, trend = yield self._step(move_trends, None, own, self._num_factors(self.trend_start))
        self.state = self.state._make((kernel, baselines, trend, key))
        self.num_sweeps += 1
        if self.data.y.dtype == np.float32 and not self.noise_scale(values).min() > MIN_FLOAT32_NOISE:
            raise NeedsFloat64
        return values

    def fitted(self) -> Float[Array, "time variable object"]:
        return on_host_if_small(self._rest) + on_host_if_small(self.state.trend)

    def noise_scale(self, values: dict[str, np.ndarray]) -> Float[np.ndarray, "variable object"]:
        """The latest sweep's noise, in working units."""
        by_variable = values["noise_scale"] / np.asarray(self.data.unit)
        return by_variable[:, None] / np.sqrt(np.asarray(self.state.baselines.noise_precision))

    def _widen_values(self, kernel: GibbsNUTSState) -> GibbsNUTSState:
        return kernel._replace(latents={"y": self._widen(kernel.latents["y"], 0)})

    def _snapshot(self, values: dict[str, np.ndarray]) -> Snapshot:
        kernel = self.state.kernel
        whole = PanelStart(kernel.z, kernel.latents["y"], self.state.baselines, self.trends)
        return Snapshot.of(values, whole)
