"""The logits of a few nodes' pairs, as a function of one or two features.

A feature only touches pairs that include one of its members, so scoring it costs `members x times x nodes`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from bdfpjax.features.allocation import Features
from bdfpjax.network.likelihood import Weights
from bdfpjax.network.links import by_side

Rows = Float[Array, "#side time block node"]
"""A value for each pair that some nodes send or receive."""


Partners = Sequence[ArrayLike] | Float[Array, "row node"]
"""Which of the singled-out features each partner belongs to."""


def rows_of(array: Float[Array, "side time node node"], nodes: Int[Array, " block"]) -> Rows:
    return array.at[:, :, nodes].get(mode="promise_in_bounds", wrap_negative_indices=False)


@dataclass(frozen=True)
class Surroundings:
    """Everything but the features in `slots`."""

    members: Float[Array, "slot node"]
    alive: Float[Array, "time slot"]
    """Zero for the slots that are singled out."""
    weights: Float[Array, "..."]
    """`[slot]`, or `[side, #time, slot, slot]`."""
    offset: Float[Array, "side time node node"]
    slots: Int[Array, " row"]
    reach: Float[Array, "side time row node"] | None
    """What a member of each singled-out feature adds to its logit with each node, through the latter's features."""

    @classmethod
    def of(cls, features: Features, weights: Weights, offset: Array, slots: Int[Array, " row"]) -> "Surroundings":
        others = (jnp.arange(features.capacity)[:, None] != slots).all(1)
        members, alive = features.members.astype(float), (features.alive.T & others).astype(float)
        if weights.ndim == 1:
            return cls(members, alive, weights, offset, slots, None)
        weights = by_side(jnp.array(weights, ndmin=3), directed=len(offset) == 2)
        reach = jnp.matmul(weights[:, :, slots] * alive[:, None], members, precision="highest")
        return cls(members, alive, weights, offset, slots, reach)

    def base(self, nodes: Int[Array, " block"]) -> Rows:
        """The logits with the singled-out slots empty."""
        held = self.alive[:, None] * self.members[:, nodes].T
        if self.reach is None:
            profile = held * self.weights
        else:
            profile = jnp.matmul(held, self.weights, precision="highest") * self.alive[:, None]
        return rows_of(self.offset, nodes) + jnp.matmul(profile, self.members, precision="highest")

    @property
    def own_weights(self) -> Float[Array, "..."]:
        """Within each singled-out feature, or between them as `[side, #time, row, row]`."""
        return self.weights[self.slots] if self.reach is None else self.weights[:, :, self.slots][..., self.slots]

    def extra(
        self,
        nodes: Int[Array, " block"],
        own_weights: Float[Array, "..."],
        alive: Float[Array, "row time"],
        own: Float[Array, "row block"],
        partners: Partners,
    ) -> Rows:
        """What the slots add, given which of them `nodes` belong to and which their partners do."""
        rows = range(len(alive))
        near = [alive[row, :, None, None] * own[row, :, None] for row in rows]
        if self.reach is None:
            return reduce(jnp.add, (own_weights[row] * near[row] * partners[row] for row in rows))
        far, total = [alive[row, :, None, None] * partners[row] for row in rows], jnp.zeros(())
        for row in rows:
            total += near[row] * self.reach[:, :, row, None] + far[row] * self.reach[::-1, :, row][..., nodes, None]
            for other in rows:
                total += near[row] * far[other] * own_weights[:, :, row, other, None, None]
        return total
