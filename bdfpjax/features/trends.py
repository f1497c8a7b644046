"""Graded variation over time, which on-or-off features could only approximate in great numbers."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bdfpjax.features.factors import Factors, update_factors
from bdfpjax.features.linear_gaussian import objects_last

MAX_SHARED_RANK, MAX_DRIFT_RANK = 20, 6


class Trends(NamedTuple):
    shared: Factors
    """Patterns over times and variables, which each object follows by its own amount."""
    drift: Factors
    """Each object's own wandering, correlated between variables."""

    @classmethod
    def blank(cls, num_times: int, num_objects: int, num_variables: int) -> "Trends":
        """Trends that add nothing yet."""
        rank = min(MAX_SHARED_RANK, num_times * num_variables, num_objects)
        return cls(
            Factors.blank(rank, num_times, num_variables, num_objects),
            Factors.blank(min(MAX_DRIFT_RANK, num_variables), num_times, num_objects, num_variables),
        )

    def term(self) -> Float[Array, "time variable object"]:
        """Their sum."""
        return self.shared.term() + objects_last(self.drift.term())


def update_trends(
    key: PRNGKeyArray,
    trends: Trends,
    target: Float[Array, "time variable object"],
    weight: Float[Array, "time variable object"],
    gaps: Float[Array, " gap"],
    num_active: Int[Array, ""] | int,
    objects_only: bool = False,
) -> tuple[Trends, Float[Array, "time variable object"]]:
    """A Gibbs sweep over the first `num_active` factors of each kind, and their new sum."""
    shared_key, drift_key = jax.random.split(key)
    rest = target - objects_last(trends.drift.term())
    shared = update_factors(
        shared_key, trends.shared, rest, weight, gaps, num_active, "columns" if objects_only else None
    )
    term = shared.term()
    by_object = objects_last(target - term), objects_last(weight)
    drift = update_factors(drift_key, trends.drift, *by_object, gaps, num_active, "rows" if objects_only else None)
    return Trends(shared, drift), term + objects_last(drift.term())
