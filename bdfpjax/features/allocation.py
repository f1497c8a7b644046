"""A feature allocation over time, packed into one integer array."""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bdfpjax.numerics.fusion import materialise
from bdfpjax.numerics.hardware import uses_gpu_algorithms
from bdfpjax.numerics.slots import SlotPlate

# Words of 24 bits survive a trip through float32.
WORD_BITS = 24
FEW_SLOTS = 32


def num_words(num_objects: int) -> int:
    """How many integers hold one feature's memberships."""
    return -(-num_objects // WORD_BITS)


def pack_members(members: Bool[Array, "*batch object"]) -> Int[Array, "*batch word"]:
    """Memberships as bits."""
    *batch, num_objects = members.shape
    padding = [(0, 0)] * len(batch) + [(0, -num_objects % WORD_BITS)]
    bits = jnp.pad(members.astype(jnp.int32), padding).reshape(*batch, num_words(num_objects), WORD_BITS)
    return (bits << jnp.arange(WORD_BITS, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)


def count_bits(words: Int[Array, "*batch word"]) -> Int[Array, "*batch"]:
    """How many objects the words hold."""
    return jax.lax.population_count(words).sum(-1, dtype=jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Features:
    """Features in slots: each has a set of members and is alive for a run of time indices.

    Get one from `prior.unpack(value)`. Leading axes of the value, such as draws, carry through.
    A row of `packed` is a slot: `start`, `stop`, then the memberships as bits. An empty slot is all zeros.
    """

    packed: Int[Array, "*batch slot column"]
    num_times: int = field(metadata={"static": True})
    num_objects: int = field(metadata={"static": True})

    @classmethod
    def from_spans(
        cls,
        start: Int[ArrayLike, "*batch slot"],
        stop: Int[ArrayLike, "*batch slot"],
        members: Bool[ArrayLike, "*batch slot object"],
        num_times: int,
    ) -> "Features":
        """Features alive at indices `start <= t < stop`. One with no member or no time is an empty slot."""
        members = jnp.asarray(members, bool)
        return cls(
            pack_rows(jnp.asarray(start), jnp.asarray(stop), pack_members(members)), num_times, members.shape[-1]
        )

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self.packed.shape[-2]

    @property
    def start(self) -> Int[Array, "*batch slot"]:
        """The first time index at which each feature is alive."""
        return self.packed[..., 0]

    @property
    def stop(self) -> Int[Array, "*batch slot"]:
        """One past the last time index at which each feature is alive."""
        return self.packed[..., 1]

    @property
    def words(self) -> Int[Array, "*batch slot word"]:
        """Memberships as bits."""
        return self.packed[..., 2:]

    @property
    def filled(self) -> Bool[Array, "*batch slot"]:
        """Which slots hold a feature."""
        return self.stop > 0

    @property
    def num_features(self) -> Int[Array, "*batch"]:
        """How many slots hold a feature."""
        return self.filled.sum(-1, dtype=jnp.int32)

    @property
    def log_placements(self) -> Float[Array, "*batch"]:
        """The log of the number of ways to put these features in the slots."""
        slot = np.arange(self.capacity)
        return jnp.where(slot < self.num_features[..., None], np.log(self.capacity - slot), 0).sum(-1)

    @property
    def sizes(self) -> Int[Array, "*batch slot"]:
        """How many objects hold each feature."""
        return count_bits(self.words)

    @property
    def num_cells(self) -> Float[Array, "*batch slot"]:
        """How many (time, object) pairs each feature covers."""
        return self.sizes.astype(float) * (self.stop - self.start)

    @property
    def members(self) -> Bool[Array, "*batch slot object"]:
        """Which objects hold each feature: the transpose of the paper's S."""
        bits = (self.words[..., None] >> np.arange(WORD_BITS, dtype=np.int32)) & 1
        return bits.reshape(*bits.shape[:-2], bits.shape[-2] * WORD_BITS)[..., : self.num_objects] > 0

    @property
    def alive(self) -> Bool[Array, "*batch slot time"]:
        """When each feature is alive."""
        index = np.arange(self.num_times)
        return (self.start[..., None] <= index) & (index < self.stop[..., None])

    def allocation(self) -> Float[Array, "*batch time object slot"]:
        """The paper's Z (equation 14), as zeros and ones."""
        alive, members = jnp.swapaxes(self.alive, -1, -2), jnp.swapaxes(self.members, -1, -2)
        alive, members = materialise((alive.astype(float), members.astype(float)))
        return alive[..., :, None, :] * members[..., None, :, :]

    def combine(
        self, loadings: Float[ArrayLike, "*#batch slot variable"]
    ) -> Float[Array, "*batch time object variable"]:
        """`allocation() @ loadings`, without building the allocation."""
        loadings = jnp.asarray(loadings, float)
        if self.packed.ndim == loadings.ndim == 2 and self.capacity > 2 * FEW_SLOTS and not uses_gpu_algorithms():
            return jnp.swapaxes(self._combine_filled(loadings), -1, -2)
        return jnp.swapaxes(self._combine_all(loadings), -1, -2)

    def _combine_all(self, loadings: Array) -> Float[Array, "*batch time variable object"]:
        profiles = self.alive[..., :, :, None] * loadings[..., :, None, :]
        return jnp.einsum("...ktd,...kn->...tdn", profiles, self.members.astype(profiles.dtype), precision="highest")

    def _combine_filled(self, loadings: Array) -> Float[Array, "time variable object"]:
        """From as few slots as hold the features, so that spare capacity costs no time."""
        sizes = [FEW_SLOTS << step for step in range(((self.capacity - 1) // FEW_SLOTS).bit_length())] + [self.capacity]
        order = jnp.argsort(~self.filled)

        def from_first(size: int) -> Array:
            return self.take(order[:size])._combine_all(loadings[order[:size]])

        return jax.lax.switch((self.num_features > np.array(sizes)).sum(), [partial(from_first, n) for n in sizes])

    def plate(self, name: str = "slot", dim: int | None = None) -> numpyro.plate:
        """A NumPyro plate for sites that have one value for each slot."""
        return SlotPlate(self.packed, name, self.capacity, dim)

    def with_packed(self, packed: Int[Array, "..."]) -> "Features":
        """Other features on the same times and objects."""
        return replace(self, packed=packed)

    def touches(self, other: "Features") -> Bool[Array, "slot other"]:
        """Whether two spans overlap or abut."""
        return (self.start[:, None] <= other.stop) & (other.start <= self.stop[:, None])

    def take(self, slots: Int[Array, " chosen"]) -> "Features":
        """The features in the given slots. Slot number `capacity` stands for none, and is always empty."""
        rows = jnp.asarray(self.packed).at[slots].get(mode="clip", wrap_negative_indices=False)
        return self.with_packed(jnp.where(slots[:, None] < self.capacity, rows, 0))

    def put(self, slots: Int[Array, " chosen"], rows: "Features") -> "Features":
        """A copy with `rows` in the given slots."""
        packed = self.packed
        for slot, row in zip(slots, rows.packed, strict=True):
            packed = jnp.where(jnp.arange(self.capacity)[:, None] == slot, row, packed)
        return self.with_packed(packed)


def pack_rows(
    start: Int[ArrayLike, "*#batch"], stop: Int[ArrayLike, "*#batch"], words: Int[Array, "*#batch word"]
) -> Int[Array, "*batch column"]:
    """Packed rows, all zeros where there is no member or no time."""
    start, stop, filled = jnp.broadcast_arrays(start, stop, words.any(-1))
    words = jnp.broadcast_to(words, (*start.shape, words.shape[-1]))
    rows = jnp.concatenate([start[..., None], stop[..., None], words], axis=-1, dtype=jnp.int32)
    return jnp.where((filled & (start < stop))[..., None], rows, 0)
