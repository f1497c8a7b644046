"""Graded variation over time, which on-or-off features could only approximate in great numbers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bdfpjax.features.factors import Cube, Factors, update_columns, update_factors, update_rows
from bdfpjax.features.linear_gaussian import objects_last

Update = Callable[[PRNGKeyArray, Factors, Cube, Cube], Factors]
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
) -> Trends:
    """A Gibbs sweep over the first `num_active` factors of each kind."""
    update = partial(update_factors, gaps=gaps, num_active=num_active)
    return _in_turn(key, trends, target, weight, update, update)


def update_own_trends(
    key: PRNGKeyArray,
    trends: Trends,
    target: Float[Array, "time variable object"],
    weight: Float[Array, "time variable object"],
    gaps: Float[Array, " gap"],
) -> Trends:
    """Only what is particular to each object."""
    return _in_turn(key, trends, target, weight, update_columns, partial(update_rows, gaps=gaps))


def _in_turn(
    key: PRNGKeyArray, trends: Trends, target: Cube, weight: Cube, for_shared: Update, for_drift: Update
) -> Trends:
    shared_key, drift_key = jax.random.split(key)
    shared = for_shared(shared_key, trends.shared, target - objects_last(trends.drift.term()), weight)
    return Trends(
        shared, for_drift(drift_key, trends.drift, objects_last(target - shared.term()), objects_last(weight))
    )
