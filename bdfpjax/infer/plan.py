"""Which update each of a model's latent sites gets."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bdfpjax.infer.fast_paths import FastPath, Route, find_route
from bdfpjax.infer.markov_block import MarkovBlock
from bdfpjax.infer.model import BoundModel, SlotSite, Trace, Values


class Plan(NamedTuple):
    zeros: Values
    """In the shape of the latent values."""
    allocations: dict[str, Route]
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
        routes = {name: find_route(model, name, zeros) for name in layout.allocations}
        owned: list[str | None] = [name for block in chains for name in block.owned]
        owned += [route.fast_path.owned for route in routes.values() if route.fast_path]
        # Without a path, a state's values are ordinary NUTS sites.
        owners = [*layout.allocations, *(block.weights for block in chains if block.hidden)]
        return cls(
            zeros,
            routes,
            chains,
            [name for name, block in found.items() if block is None],
            [name for name in layout.continuous if name not in owned],
            {name: slot for name, slot in layout.slot_sites.items() if slot.owner in owners and name not in owned},
        )

    @property
    def fast_paths(self) -> list[FastPath]:
        return [route.fast_path for route in self.allocations.values() if route.fast_path]

    def terms_in_use(self, trace: Trace) -> Values:
        """The terms of the sites that fast paths own, with what no data depend on integrated out."""
        return {name: terms for path in self.fast_paths for name, terms in path.terms_in_use(trace).items()}
