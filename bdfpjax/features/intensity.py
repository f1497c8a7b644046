"""The Poisson process of the features that have a member and cover an observation.

BDFP, BEP and IBP all reduce to it, so one density and one sampler serve the three. See docs/feature_maths.md.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import betaln

from bdfpjax.features.allocation import Features
from bdfpjax.numerics.draws import to_choice, to_log_beta


class Intensity(NamedTuple):
    """The expected number of features with a given span and set of members, as tables."""

    alpha: Float[Array, ""]
    death_rate: Float[Array, ""]
    weight_shape: Float[Array, ""]
    """R / K, the first parameter of a BEP weight's Beta law; 0 for the BDFP."""
    elapsed: Float[Array, " time"]
    log_turnover: Float[Array, " boundary"]
    """Log chance that a feature dies in the gap before each time and after the last."""
    log_by_size: Float[Array, " size"]
    """Log weight of one set of members of each size from 0."""
    log_by_first: Float[Array, " object"]
    """Log weight of all the sets whose first member is each object."""

    @classmethod
    def build(
        cls,
        alpha: Float[Array, ""],
        death_rate: Float[Array, ""],
        weight_shape: Float[Array, ""],
        gaps: Float[Array, " gap"],
        lead: Float[Array, ""] | None,
        num_objects: int,
    ) -> "Intensity":
        """`lead` is how long births have run before the first time; None for ever."""
        elapsed = jnp.concatenate([jnp.zeros(1), jnp.cumsum(gaps)])
        first = jnp.zeros(1) if lead is None else _log_chance_within(death_rate, lead[None])
        log_turnover = jnp.concatenate([first, _log_chance_within(death_rate, gaps), jnp.zeros(1)])

        # Beta(m + a, N - m + 1) as its value at a = 0 times a product: differences of
        # log-gammas would lose a small `a` to rounding.
        count = np.arange(1, num_objects + 1)
        shrink = jnp.log1p(weight_shape / count)
        so_far = jnp.cumsum(shrink)
        log_by_size = betaln(count, num_objects - count + 1) - (so_far[-1] - so_far + shrink)
        log_by_size = jnp.concatenate([jnp.zeros(1), log_by_size])
        return cls(alpha, death_rate, weight_shape, elapsed, log_turnover, log_by_size, -so_far - np.log(count))

    @property
    def expected_count(self) -> Float[Array, ""]:
        """The total intensity."""
        return self.alpha * jnp.exp(self.log_turnover[:-1]).sum() * jnp.exp(self.log_by_first).sum()

    def log_span(self, start: Int[Array, "*span"], stop: Int[Array, "*span"]) -> Float[Array, "*span"]:
        """The intensity's factor for being alive at exactly the indices `start <= t < stop`."""
        length = self.elapsed[stop - 1] - self.elapsed[start]
        survival = jnp.where(stop > start + 1, self.death_rate, 0) * length
        return self.log_turnover[start] - survival + self.log_turnover[stop]

    def log_span_prob(self, start: Int[Array, "*span"], stop: Int[Array, "*span"]) -> Float[Array, "*span"]:
        """The law of `draw_span`."""
        return self.log_span(start, stop) - jax.nn.logsumexp(self.log_turnover[:-1])

    def log_product(self, features: Features) -> Float[Array, "*batch"]:
        """The log intensity, summed over the filled slots."""
        each = jnp.log(self.alpha) + self.log_span(features.start, features.stop)
        return jnp.where(features.filled, each + self.log_by_size[features.sizes], 0).sum(-1)

    def draw_span(
        self, start_uniforms: Float[Array, " time"], life_uniform: Float[Array, ""]
    ) -> tuple[Int[Array, ""], Int[Array, ""]]:
        """One feature's `start` and `stop`."""
        start = to_choice(start_uniforms, self.log_turnover[:-1])
        lifetime = -jnp.log(life_uniform) / self.death_rate
        reached = (self.elapsed - self.elapsed[start] < lifetime).sum(dtype=jnp.int32)
        return start, jnp.maximum(reached, start + 1)

    def draw_members(self, uniforms: Float[Array, "3 object"]) -> Bool[Array, " object"]:
        """One feature's members: the first, then the feature's weight given that, then the others."""
        first = to_choice(uniforms[0], self.log_by_first)
        log_weight = to_log_beta(uniforms[1], 1 + self.weight_shape, first + 1)
        index = jnp.arange(uniforms.shape[1])
        return (index == first) | ((index > first) & (jnp.log(uniforms[2]) < log_weight))


def _log_chance_within(rate: Float[Array, ""], gaps: Float[Array, " gap"]) -> Float[Array, " gap"]:
    positive = gaps > 0  # the inner `where` keeps gradients finite at a gap of zero
    log_chance = jnp.log(-jnp.expm1(-rate * jnp.where(positive, gaps, 1)))
    # Traced times cannot be checked, so a gap that runs backwards spoils the density instead.
    return jnp.where(positive, log_chance, jnp.where(gaps == 0, -jnp.inf, jnp.nan))
