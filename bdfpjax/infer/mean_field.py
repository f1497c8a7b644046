"""Independent normals over a model's continuous values, fitted by stochastic ascent of the evidence lower bound."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.infer.model import Values
from bdfpjax.numerics.draws import open_uniform, to_normal

# A scale grows until the data stop it. The bound is for values that no density reads.
FIRST_LOG_SCALE, MAX_LOG_SCALE = -7.0, 2.0
# Each mean moves in units of its own scale, so no rate depends on the units or the amount of the data.
LOC_RATE, SCALE_RATE = 1.0, 0.1
ADAM = optax.scale_by_adam(b2=0.99)


class MeanField(NamedTuple):
    loc: Values
    log_scale: Values

    def draw(self, key: PRNGKeyArray) -> Values:
        (loc, unravel), log_scale = ravel_pytree(self.loc), ravel_pytree(self.log_scale)[0]
        return unravel(loc + jnp.exp(log_scale) * to_normal(open_uniform(key, len(loc))))


def pace(step: Int[Array, ""], num_steps: Int[Array, ""]) -> Float[Array, ""]:
    """The factor on all rates: zero before step 0, and then from one down to zero."""
    return (step >= 0) * optax.cosine_decay_schedule(1.0, 1)(step / num_steps)


class Ascent(NamedTuple):
    law: MeanField
    moments: optax.OptState

    @classmethod
    def start(cls, values: Values) -> "Ascent":
        law = MeanField(values, jax.tree.map(lambda each: jnp.full_like(each, FIRST_LOG_SCALE), values))
        return cls(law, ADAM.init(law))

    def step(
        self, key: PRNGKeyArray, log_joint: Callable[[Values], tuple[Array, Any]], rate: Float[Array, ""]
    ) -> tuple["Ascent", Any]:
        """`log_joint` gives an unbiased estimate from a minibatch, and anything else that is wanted back."""

        def bound(law: MeanField) -> tuple[Array, Any]:
            estimate, extra = log_joint(law.draw(key))
            return estimate + ravel_pytree(law.log_scale)[0].sum(), extra

        slopes, extra = jax.grad(bound, has_aux=True)(self.law)
        (loc, log_scale), (direction, moments) = self.law, ADAM.update(slopes, self.moments)
        steps = jax.tree.map(lambda way, size: way * jnp.exp(size), direction.loc, log_scale)  # type: ignore[union-attr]
        loc = optax.tree.add_scale(loc, rate * LOC_RATE, steps)
        log_scale = optax.tree.add_scale(log_scale, rate * SCALE_RATE, direction.log_scale)  # type: ignore[union-attr]
        log_scale = jax.tree.map(lambda each: jnp.minimum(each, MAX_LOG_SCALE), log_scale)
        return Ascent(MeanField(loc, log_scale), moments), extra

    def held_unless(self, name: str, seen: Bool[Array, " row"], before: "Ascent") -> "Ascent":
        """Undo a step for the rows of a site that its minibatch did not see: the prior alone would lead them astray."""
        each = zip(self.law, before.law, strict=True)
        law = MeanField(*(new | {name: jnp.where(seen[:, None], new[name], old[name])} for new, old in each))
        return self._replace(law=law)
