"""Plates over slots, feature slots or states, which fill and empty as a chain runs."""

from dataclasses import dataclass
from typing import Any

import numpyro
from jaxtyping import Array

SLOT_OWNER = "bdfpjax_slot_owner"


@dataclass(eq=False)
class Owner:
    """Compared by identity: ArviZ puts a trace's messages in a cache key, where arrays cannot be compared."""

    packed: Any
    dim: int


class SlotPlate(numpyro.plate):
    """Marks its sites with the value of the site that they belong to, and their slot axis."""

    def __init__(self, owner: Array, name: str, size: int, dim: int | None) -> None:
        self._owner = owner
        super().__init__(name, size, dim=dim)

    def process_message(self, msg: dict[str, Any]) -> None:
        super().process_message(msg)
        if msg["type"] == "sample":
            msg.setdefault(SLOT_OWNER, []).append(Owner(self._owner, self.dim))
