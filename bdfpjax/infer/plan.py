"""Which update each of a model's latent sites gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bdfpjax.infer.markov_block import MarkovBlock
from bdfpjax.infer.model import BoundModel, SlotSite, Values


class Plan(NamedTuple):
    zeros: Values
    """In the shape of the latent values."""
    allocations: list[str]
    chains: list[MarkovBlock]
    uncollapsed: list[str]
    """Sites of a chain's weights that are left to NUTS."""
    continuous: list[str]
    slot_sites: dict[str, SlotSite]

    @classmethod
    def of(cls, model: BoundModel, init_strategy: Callable[..., Any]) -> "Plan":
        zeros, layout = model.outline(init_strategy)
        found = {name: MarkovBlock.find(model, name, zeros) for name in layout.chains}
        chains = [block for block in found.values() if block is not None]
        owned = [name for block in chains for name in block.owned]
        # Without a path, a state's values are ordinary NUTS sites.
        owners = [*layout.allocations, *(block.weights for block in chains if block.hidden)]
        return cls(
            zeros,
            layout.allocations,
            chains,
            [name for name, block in found.items() if block is None],
            [name for name in layout.continuous if name not in owned],
            {name: slot for name, slot in layout.slot_sites.items() if slot.owner in owners and name not in owned},
        )
