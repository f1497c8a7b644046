"""One chain of `fit_network`."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from bdfpjax.fit.feature_chain import FeatureChain
from bdfpjax.fit.network_model import NetworkModel
from bdfpjax.infer.kernel import GibbsNUTSState
from bdfpjax.infer.lanes import Step, on_host_if_small
from bdfpjax.infer.threads import Task
from bdfpjax.network.ties import Ties

# The share of warm-up before ties join. Fitted first, they would keep the links of any group.
JOIN_SHARE = 0.3
BULKY = ("features", "weights", "levels", "steps", "sociability")


class Background(NamedTuple):
    levels: Float[np.ndarray, " time"]
    sociability: Float[np.ndarray, "part time node"]
    ties: Ties


class NetworkSnapshot(NamedTuple):
    """One whole draw, on the host. Only filled slots are kept."""

    values: dict[str, np.ndarray]
    packed: Int[np.ndarray, "feature column"]
    weights: Float[np.ndarray, "... feature"]
    background: Background | None


@dataclass
class NetworkChain(FeatureChain):
    grow_by: ClassVar[int] = 2

    def sweep(self) -> Task[dict[str, np.ndarray]]:
        with_ties = self.num_sweeps >= int(JOIN_SHARE * self.model.num_warmup)
        step = Step(NetworkModel.sweep, self.model, self.data, (self.state,), (with_ties,), self.num_sweeps)
        self.state, values, self._probabilities = yield step
        self._sites = {name: values.pop(name) for name in BULKY if name in values}
        self.num_sweeps += 1
        return {name: np.array(value) for name, value in values.items()}

    def fitted(self) -> Float[Array, "time side pair"]:
        return on_host_if_small(self._probabilities).swapaxes(0, 1)

    def _widen_values(self, kernel: GibbsNUTSState) -> GibbsNUTSState:
        axes = (0,) if self.model.weight_axes == 1 else (-1, -2)
        return kernel._replace(z=kernel.z | {"weights": self._widen(kernel.z["weights"], *axes)})

    def _snapshot(self, values: dict[str, np.ndarray]) -> NetworkSnapshot:
        sites, ties = jax.tree.map(np.array, (self._sites, self.state.ties))
        filled = sites["features"].any(1)
        weights = (
            sites["weights"][filled] if self.model.weight_axes == 1 else sites["weights"][..., filled, :][..., filled]
        )
        background = ties and Background(
            sites["levels"], sites["sociability"], ties._replace(series=ties.series.astype(np.float16))
        )
        return NetworkSnapshot(values, sites["features"][filled], weights, background)
