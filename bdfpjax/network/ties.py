"""Ties: each pair's own tendency to link, which drifts over time.

They are standard Ornstein-Uhlenbeck series, one for each pair. A directed network has a second, which is added one
way and subtracted the other, so the two scales set how far links are returned.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bdfpjax.network.likelihood import Network
from bdfpjax.network.links import draw_precisions, from_pairs, to_pairs
from bdfpjax.numerics.draws import accepts, to_normal, uniform_arrays
from bdfpjax.numerics.drift import Series, correlations, draw_series, log_evidence

# For times whose typical gap is 1.
# Ties are taken to be slow, since fast ones could not be told from the noise of the links.
LOG_TIMESCALE_MEAN, LOG_TIMESCALE_SD = 3.0, 0.75
# The half-normal prior of each part's scale.
SCALE_PRIOR = 1.5
# The sign of each part on each side of a pair.
PART_SIGNS = np.array([[1.0, 1.0], [1.0, -1.0]])


class Ties(NamedTuple):
    series: Float[Array, "part time pair"]
    log_timescale: Float[Array, " part"]

    @classmethod
    def blank(cls, num_times: int, num_nodes: int, directed: bool) -> "Ties":
        """Ties that add nothing yet."""
        num_parts, num_pairs = 1 + directed, num_nodes * (num_nodes - 1) // 2
        return cls(jnp.zeros((num_parts, num_times, num_pairs)), jnp.full(num_parts, LOG_TIMESCALE_MEAN, float))

    def patterns(self, num_nodes: int) -> Float[Array, "part time node node"]:
        """What each part adds to the logits at a scale of 1."""
        sides = PART_SIGNS[: len(self.series), : len(self.series), None, None]
        return jnp.stack([from_pairs(own * part, num_nodes) for own, part in zip(sides, self.series, strict=True)])


def _update_part(
    key: PRNGKeyArray, point: Float[Array, " 2"], weight: Series, slope: Series, gaps: Array, least_step: Array
) -> tuple[Float[Array, " 2"], Series]:
    """The log scale and log timescale with the series integrated out, and then the series."""
    uniforms, for_series = uniform_arrays(key, (4,), weight.shape)

    def evidence(point: Float[Array, " 2"]) -> tuple[Array, Series, Series]:
        return correlations(point[1], gaps), jnp.exp(2 * point[0]) * weight, jnp.exp(point[0]) * slope

    def log_prior(point: Float[Array, " 2"]) -> Float[Array, ""]:
        standard = jnp.exp(point[0]) / SCALE_PRIOR, (point[1] - LOG_TIMESCALE_MEAN) / LOG_TIMESCALE_SD
        return point[0] - (standard[0] ** 2 + standard[1] ** 2) / 2

    # Steps come in all sizes: strong ties pin both numbers down, and weak ones leave them to the prior.
    proposed = point + least_step ** uniforms[0] * to_normal(uniforms[1:3])
    log_ratio = (log_evidence(*evidence(proposed)) - log_evidence(*evidence(point))).sum()
    point = jnp.where(accepts(uniforms[3], log_ratio + log_prior(proposed) - log_prior(point)), proposed, point)
    return point, draw_series(to_normal(for_series), *evidence(point))


def update_ties(
    key: PRNGKeyArray, ties: Ties, scales: Float[Array, " part"], signs: Network, logits: Network, gaps: Array
) -> tuple[Ties, Float[Array, " part"]]:
    """New ties and scales, given Pólya-Gamma variables that are drawn here."""
    directed, (precision_key, *keys) = len(scales) == 2, jax.random.split(key, 1 + len(scales))
    weight = draw_precisions(precision_key, signs, logits, directed)
    slope = to_pairs(signs, directed) / 2 - weight * to_pairs(logits, directed)
    least_step, parts = 1 / jnp.sqrt(1 + (signs > 0).sum()), []
    for key, scale, sides, series, log_timescale in zip(keys, scales, PART_SIGNS, *ties, strict=False):
        loading = sides[: len(scales), None, None]
        slope += weight * loading * scale * series
        point = jnp.stack([jnp.log(scale), log_timescale])
        point, series = _update_part(
            key, point, reduce(jnp.add, weight), reduce(jnp.add, loading * slope), gaps, least_step
        )
        slope -= weight * loading * jnp.exp(point[0]) * series
        parts.append((Ties(series, point[1]), jnp.exp(point[0])))
    return jax.tree.map(lambda *each: jnp.stack(each), *parts)
