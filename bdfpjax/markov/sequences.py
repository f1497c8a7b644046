"""Sequences of unequal length, laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

Lengths: TypeAlias = int | Sequence[int] | Int[np.ndarray, " sequence"]


@dataclass(frozen=True)
class Sequences:
    """Users' arrays hold the sequences end to end as well, or if `padded_to` is set, one in each row."""

    lengths: tuple[int, ...]
    padded_to: int | None = None

    @classmethod
    def of(cls, lengths: Lengths, padded_to: int | None) -> "Sequences":
        if isinstance(lengths, jax.core.Tracer):
            raise ValueError("lengths fixes the shape of the data, so it must not be a traced array.")
        array = np.atleast_1d(lengths)
        if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 1:
            raise ValueError(f"lengths must be one or more positive integers, not {lengths!r}.")
        if padded_to is not None and array.max() > padded_to:
            raise ValueError(f"lengths[{array.argmax()}] is {array.max()}, which is more than padded_to={padded_to}.")
        return cls(tuple(array.tolist()), padded_to)

    @property
    def num_steps(self) -> int:
        return sum(self.lengths)

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes of users' arrays."""
        return (self.num_steps,) if self.padded_to is None else (len(self.lengths), self.padded_to)

    @property
    def offsets(self) -> Int[np.ndarray, " sequence"]:
        """Each sequence's first step."""
        return np.cumsum((0, *self.lengths[:-1]))

    def starts(self) -> Bool[Array, " step"]:
        """Whether a sequence begins at each step."""
        # As a constant, XLA would spend time in proportion to the length on folding it.
        return jnp.zeros(self.num_steps, bool).at[jax.lax.optimization_barrier(jnp.asarray(self.offsets))].set(True)

    def _cells(self) -> tuple[np.ndarray, ...]:
        return np.nonzero(np.arange(self.shape[-1]) < np.array(self.lengths)[:, None])

    def join(self, array: Shaped[ArrayLike, "..."]) -> Shaped[Array, "step ..."]:
        """From the user's layout. Padding is never read."""
        if jnp.shape(array)[: len(self.shape)] != self.shape:
            raise ValueError(f"Expected an array that starts with shape {self.shape}, not {jnp.shape(array)}.")
        whole = jax.lax.optimization_barrier(jnp.asarray(array))
        return whole if self.padded_to is None else whole[self._cells()]

    def lay_out(self, array: Shaped[Array, "step ..."]) -> Shaped[Array, "..."]:
        """To the user's layout, padded with NaN, or with -1 for integers."""
        if self.padded_to is None:
            return array
        padding = jnp.nan if jnp.issubdtype(array.dtype, jnp.floating) else -1
        return jnp.full((*self.shape, *array.shape[1:]), padding, array.dtype).at[self._cells()].set(array)
