"""What the chains of `fit_features` and `fit_network` share: the growth of their slots, and what they keep."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from bdfpjax.infer.kernel import GibbsNUTSState
from bdfpjax.infer.threads import Task

# Slots grow well before they fill.
GROW_AT = 0.8
# Whenever a chain has more whole draws than memory or these bounds allow, every other one is dropped.
SNAPSHOT_BYTES, MIN_SNAPSHOTS, MAX_SNAPSHOTS = 200e6, 20, 300


class ChainDraws(NamedTuple):
    values: dict[str, np.ndarray]
    """Hyperparameters and statistics, for every draw."""
    fitted: Float[np.ndarray, "time ..."]
    """The mean of the data, averaged over every draw."""
    snapshots: list[Any]
    """Some whole draws."""


def _added(total: Any, part: Any) -> Any:
    """In double precision, and where `part` is: a GPU takes longer to hand over a large one than to draw it."""
    if isinstance(part, np.ndarray):
        return np.add(np.asarray(total), part, dtype=float)
    with jax.enable_x64():
        return jax.device_put(np.float64(total) if np.ndim(total) == 0 else total, part.device) + part


@dataclass
class FeatureChain:
    """Implements `Chain`. `state` is a named tuple with the kernel's state in its field `kernel`."""

    model: Any
    data: Any
    state: Any
    snapshot_bytes: float = 0
    num_sweeps: int = 0
    draws: dict[str, np.ndarray] = field(default_factory=dict)
    snapshots: list[Any] = field(default_factory=list)
    stride: int = 1
    total: Any = 0.0
    grow_by: ClassVar[int]

    def __getstate__(self) -> dict[str, Any]:
        """A copy's total stays on the host until its chain goes on."""
        return vars(self) | {"total": jax.device_get(self.total)}

    def sweep(self) -> Task[dict[str, np.ndarray]]:
        """Update everything once, and return the hyperparameters and statistics."""
        raise NotImplementedError

    def fitted(self) -> Float[Array, "time ..."]:
        """The latest sweep's mean of the data, on the host or on the device where the sweep left it."""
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

    @property
    def num_draws(self) -> int:
        return len(self.draws.get("num_features", ()))

    def sweeps_until(self, num_samples: int) -> int:
        return max(self.model.num_warmup - self.num_sweeps, 0) + num_samples - self.num_draws

    def advance(self, num_samples: int) -> Task[int]:
        """One sweep. If the slots ever fill, the draws so far are dropped."""
        values = yield from self.sweep()
        overflow = values.pop("overflow")
        if overflow:
            self.draws, self.snapshots, self.stride, self.total = {}, [], 1, 0.0
        elif self.num_sweeps > self.model.num_warmup:
            self._keep(values)
        if overflow or values["num_features"] > GROW_AT * self.model.capacity:
            self._grow()
        return 1

    def _keep(self, values: dict[str, np.ndarray]) -> None:
        if self.num_draws % self.stride == 0:
            self.snapshots = [*self.snapshots, self._snapshot(values)]
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.snapshots[-1]))
            if len(self.snapshots) > np.clip(self.snapshot_bytes // size, MIN_SNAPSHOTS, MAX_SNAPSHOTS):
                self.snapshots, self.stride = self.snapshots[::2], 2 * self.stride
        self.total = _added(self.total, self.fitted())
        self.draws = {
            name: np.concatenate([self.draws.get(name, each[None][:0]), each[None]]) for name, each in values.items()
        }

    def result(self, num_samples: int) -> ChainDraws:
        values = {name: each[:num_samples] for name, each in self.draws.items()}
        fitted = np.asarray(self.total) / self.num_draws
        return ChainDraws(values, fitted, self.snapshots[: -(-num_samples // self.stride)])
