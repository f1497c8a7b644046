"""What the chains of `fit_features` and `fit_network` share: the growth of their slots, and what they keep."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from bdfpjax.infer.kernel import GibbsNUTSState
from bdfpjax.infer.threads import Tick

# Slots grow well before they fill.
GROW_AT = 0.8
# Whenever a chain has more whole draws than memory or these bounds allow, every other one is dropped.
MIN_SNAPSHOTS, MAX_SNAPSHOTS = 20, 300


class ChainDraws(NamedTuple):
    values: dict[str, np.ndarray]
    """Hyperparameters and statistics, for every draw."""
    fitted: Float[np.ndarray, "time ..."]
    """The mean of the data, averaged over every draw."""
    snapshots: list[Any]
    """Some whole draws."""


@dataclass
class FeatureChain:
    """`state` is a named tuple with the kernel's state in its field `kernel`."""

    model: Any
    data: Any
    state: Any
    snapshot_bytes: float = 0
    num_sweeps: int = 0
    draws: list[dict[str, np.ndarray]] = field(default_factory=list)
    snapshots: list[Any] = field(default_factory=list)
    stride: int = 1
    total: Any = 0.0
    grow_by: ClassVar[int]

    def sweep(self) -> dict[str, np.ndarray]:
        """Update everything once, and return the hyperparameters and statistics."""
        raise NotImplementedError

    def fitted(self) -> Float[np.ndarray, "time ..."]:
        """The latest sweep's mean of the data."""
        raise NotImplementedError

    def _snapshot(self, values: dict[str, np.ndarray]) -> Any:
        raise NotImplementedError

    def _widen_values(self, kernel: GibbsNUTSState) -> GibbsNUTSState:
        """With `_widen` applied to what the features carry."""
        raise NotImplementedError

    def _widen(self, by_slot: Array, *axes: int) -> Array:
        padding = np.zeros((by_slot.ndim, 2), int)
        padding[list(axes), 1] = (self.grow_by - 1) * self.model.capacity
        return jax.device_put(np.pad(np.asarray(by_slot), padding))

    def _grow(self) -> None:
        kernel = self._widen_values(self.state.kernel)
        values = kernel.z | {"features": self._widen(kernel.z["features"], 0)}
        self.state = self.state._replace(kernel=kernel._replace(z=values, overflow=jax.device_put(np.False_)))
        self.model = replace(self.model, capacity=self.grow_by * self.model.capacity)

    def sweeps_until(self, num_samples: int) -> int:
        return max(self.model.num_warmup - self.num_sweeps, 0) + num_samples - len(self.draws)

    def run(self, num_samples: int, tick: Tick) -> ChainDraws:
        """Go on until there are that many draws. If the slots ever fill, those so far are dropped."""
        while len(self.draws) < num_samples:
            values = self.sweep()
            overflow = values.pop("overflow")
            if overflow:
                self.draws, self.snapshots, self.stride, self.total = [], [], 1, 0.0
            elif self.num_sweeps > self.model.num_warmup:
                self._keep(values)
            if overflow or values["num_features"] > GROW_AT * self.model.capacity:
                self._grow()
            tick(1)
        stacked = jax.tree.map(lambda *each: np.stack(each), *self.draws)
        return ChainDraws(stacked, self.total / num_samples, list(self.snapshots))

    def _keep(self, values: dict[str, np.ndarray]) -> None:
        if len(self.draws) % self.stride == 0:
            self.snapshots.append(self._snapshot(values))
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.snapshots[-1]))
            if len(self.snapshots) > np.clip(self.snapshot_bytes // size, MIN_SNAPSHOTS, MAX_SNAPSHOTS):
                self.snapshots, self.stride = self.snapshots[::2], 2 * self.stride
        self.total = np.add(self.total, self.fitted(), dtype=float)
        self.draws.append(values)
