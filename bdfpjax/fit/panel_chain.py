"""One chain of `fit_features`: sweeps, growth of its slots, and what it keeps."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bdfpjax.features.search import SEARCH_SHARE
from bdfpjax.features.trends import Trends
from bdfpjax.fit.panel_model import PanelData, PanelModel, blank_trends, move_baselines, move_trends
from bdfpjax.infer.threads import Tick

# Factors join one at a time, so that each finds the largest pattern that the others left.
SWEEPS_PER_FACTOR = 2
# Slots grow well before they fill, and by enough that compiling again is rare.
GROW_AT, GROW_BY = 0.8, 4
# Whenever a chain has more whole draws than memory or these bounds allow, every other one is dropped.
MIN_SNAPSHOTS, MAX_SNAPSHOTS = 20, 300
# The smallest noise, as a share of the data's spread, that float32 is trusted with.
MIN_FLOAT32_NOISE = 5e-3
# Levels this much more variable than the series themselves are too large to be features.
DOMINANT_VARIANCE_RATIO = 5


class NeedsFloat64(Exception):
    """The noise has turned out too small for float32."""


class Snapshot(NamedTuple):
    """One whole draw, on the host and in working units. Only filled slots are kept."""

    values: dict[str, np.ndarray]
    packed: Int[np.ndarray, "feature column"]
    loadings: Float[np.ndarray, "feature variable"]
    levels: Float[np.ndarray, "variable object"]
    noise_precision: Float[np.ndarray, " object"]
    trends: Trends | None


class ChainDraws(NamedTuple):
    values: dict[str, np.ndarray]
    """Hyperparameters and statistics, for every draw."""
    fitted: Float[np.ndarray, "time variable object"]
    """The noise-free panel, averaged over every draw."""
    snapshots: list[Snapshot]


def _count_dominant_levels(y: Float[np.ndarray, "time variable object"]) -> int:
    """The number of directions in which the objects' means vary too much for features to explain."""
    means = np.ma.masked_invalid(y).mean(0).filled(0)
    return int(np.sum(np.linalg.svd(means, compute_uv=False) ** 2 > DOMINANT_VARIANCE_RATIO * means.size))


class PanelChain:
    """Trends join the model at sweep `trend_start`, or never if that is None."""

    def __init__(
        self, key: PRNGKeyArray, model: PanelModel, data: PanelData, trend_start: int | None, snapshot_bytes: float = 0
    ) -> None:
        self._snapshot_bytes = snapshot_bytes
        self.model, self.data, self.trend_start = model, data, trend_start
        self._state = model.start(key, data)
        self._trends: Trends | None = None
        self._num_sweeps = 0
        self._num_dominant_levels = _count_dominant_levels(np.asarray(data.y))
        self._forget_draws()

    def _num_factors(self, first_sweep: int) -> int:
        """How many factors are in the model by now; after warm-up, all there are."""
        if self._num_sweeps >= self.model.num_warmup:
            return np.iinfo(np.int32).max
        return 1 + (self._num_sweeps - first_sweep) // SWEEPS_PER_FACTOR

    def sweep(self) -> dict[str, np.ndarray]:
        """Update everything once, and return the hyperparameters and statistics."""
        kernel, baselines, trend, key = self._state
        kernel, values, self._rest = self.model.move_features(kernel, self.data, baselines, trend)
        values = {name: np.array(value) for name, value in values.items()}
        if self.model.with_levels:
            scales = (values[name] / np.asarray(self.data.unit) for name in ("noise_scale", "level_scale"))
            # Most level factors wait for the search, or they would lock in a feature that was found inside out.
            first_sweep = 0 if self.trend_start == 0 else int(SEARCH_SHARE * self.model.num_warmup)
            num_active = max(self._num_factors(first_sweep), self._num_dominant_levels)
            arguments = key, baselines, self.data, *scales, self._rest, trend, num_active
            key, baselines, self._rest, weight = move_baselines(self.model.vary_noise, *arguments)
        if self.trend_start is not None and self._num_sweeps >= self.trend_start:
            num_active = self._num_factors(self.trend_start)
            trends = self._trends or blank_trends(self.data)
            key, self._trends, trend = move_trends(key, trends, self.data, self._rest, weight, num_active)
        self._state = self._state._make((kernel, baselines, trend, key))
        self._num_sweeps += 1
        if self.data.y.dtype == np.float32 and not self.noise_scale(values).min() > MIN_FLOAT32_NOISE:
            raise NeedsFloat64
        return values

    def fitted(self) -> Float[np.ndarray, "time variable object"]:
        """The latest sweep's noise-free panel."""
        return np.asarray(self._rest) + np.asarray(self._state.trend)

    def noise_scale(self, values: dict[str, np.ndarray]) -> Float[np.ndarray, "variable object"]:
        """The latest sweep's noise, in working units."""
        by_variable = values["noise_scale"] / np.asarray(self.data.unit)
        return by_variable[:, None] / np.sqrt(np.asarray(self._state.baselines.noise_precision))

    def _grow(self) -> None:
        def widen(by_slot: Array) -> Array:
            return jax.device_put(np.pad(np.asarray(by_slot), ((0, (GROW_BY - 1) * len(by_slot)), (0, 0))))

        kernel = self._state.kernel
        kernel = kernel._replace(
            z=kernel.z | {"features": widen(kernel.z["features"])},
            latents=jax.tree.map(widen, kernel.latents),
            overflow=jax.device_put(np.False_),
        )
        self._state = self._state._replace(kernel=kernel)
        self.model = replace(self.model, capacity=GROW_BY * self.model.capacity)

    def _snapshot(self, values: dict[str, np.ndarray]) -> Snapshot:
        kernel, baselines = self._state.kernel, self._state.baselines
        packed, loadings = np.asarray(kernel.z["features"]), np.asarray(kernel.latents["y"])
        filled = packed.any(1)
        others = jax.tree.map(np.array, (baselines.levels, baselines.noise_precision, self._trends))
        return Snapshot(values, packed[filled], loadings[filled], *others)

    def _forget_draws(self) -> None:
        self._draws: list[dict[str, np.ndarray]] = []
        self._snapshots: list[Snapshot] = []
        self._stride, self._total = 1, np.zeros(self.data.y.shape)

    def sweeps_until(self, num_samples: int) -> int:
        return max(self.model.num_warmup - self._num_sweeps, 0) + num_samples - len(self._draws)

    def run(self, num_samples: int, tick: Tick) -> ChainDraws:
        """Go on until there are that many draws. If the slots ever fill, those so far are dropped."""
        while len(self._draws) < num_samples:
            values = self.sweep()
            tick(1)
            overflow = values.pop("overflow")
            if overflow or values["num_features"] > GROW_AT * self.model.capacity:
                self._grow()
            if overflow:
                self._forget_draws()
            elif self._num_sweeps > self.model.num_warmup:
                self._keep(values)
        stacked = jax.tree.map(lambda *each: np.stack(each), *self._draws)
        return ChainDraws(stacked, self._total / num_samples, list(self._snapshots))

    def _keep(self, values: dict[str, np.ndarray]) -> None:
        if len(self._draws) % self._stride == 0:
            self._snapshots.append(self._snapshot(values))
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(self._snapshots[-1]))
            if len(self._snapshots) > np.clip(self._snapshot_bytes // size, MIN_SNAPSHOTS, MAX_SNAPSHOTS):
                self._snapshots, self._stride = self._snapshots[::2], 2 * self._stride
        self._total += self.fitted()
        self._draws.append(values)
