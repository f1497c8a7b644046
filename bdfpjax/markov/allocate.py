"""Sharing some steps between two states: the proposal of a split, and its probability.

It is a path draw in a two-state chain. Scalar recursions on the odds make it several times cheaper than `paths`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.markov.counts import Counts, previous_states
from bdfpjax.markov.paths import Path
from bdfpjax.numerics.draws import open_uniform
from bdfpjax.numerics.fusion import materialise
from bdfpjax.numerics.scans import scan_choices, scan_fractions

PSEUDO_COUNT = 0.2
# Limits that keep the odds finite. They change only the proposal, whose probability is still exact.
MAX_LOG_ODDS, FORBIDDEN_CHANCE = 25.0, 1e-6


class Region(NamedTuple):
    """The steps to share, and the fixed states around them. State `num_states` is the edge of a sequence."""

    pair: Int[Array, " 2"]
    inside: Bool[Array, " step"]
    continues: Bool[Array, " step"]
    """Whether this step and the one before it are both inside, in one sequence."""
    before: Int[Array, " step"]
    after: Int[Array, " step"]

    @classmethod
    def of(cls, pair: Int[Array, " 2"], path: Path, starts: Bool[Array, " step"], num_states: int) -> "Region":
        before = previous_states(path, starts, num_states)
        after = jnp.where(jnp.roll(starts, -1), num_states, jnp.roll(path, -1))
        inside = (path == pair[0]) | (path == pair[1])
        return cls(pair, inside, inside & ((before == pair[0]) | (before == pair[1])), before, after)


class Allocator(NamedTuple):
    odds: Float[Array, "2 step"]
    """Of the second state at each step, if the next step is in the first or in the second."""

    @classmethod
    def of(
        cls, region: Region, counts: Counts, allowed: Bool[Array, "state state"], log_odds: Float[Array, " step"]
    ) -> "Allocator":
        """`counts` set the chances of each transition, and `log_odds` are the emissions' for the second state."""
        (first, second), smoothed = (
            region.pair,
            (counts.matrix + PSEUDO_COUNT) * jnp.where(allowed, 1, FORBIDDEN_CHANCE),
        )
        chances = smoothed / (counts.matrix.sum(1, keepdims=True) + 1)
        entering = jnp.append(
            chances[:, second] / chances[:, first], (counts.first[second] + 1) / (counts.first[first] + 1)
        )
        leaving = jnp.append(chances[second] / chances[first], 1)
        entering, leaving = materialise((jnp.log(entering), jnp.log(leaving)))
        goes_on = jnp.roll(region.continues, -1)
        log_odds += jnp.where(region.continues, 0, entering[region.before])
        log_odds += jnp.where(goes_on, 0, leaving[region.after])
        own = jnp.exp(jnp.clip(jnp.nan_to_num(log_odds), -MAX_LOG_ODDS, MAX_LOG_ODDS))
        within = jnp.maximum(chances[region.pair][:, region.pair], FORBIDDEN_CHANCE**2)

        def forward(odds: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            carried = (within[0, 1] + odds * within[1, 1]) / (within[0, 0] + odds * within[1, 0])
            odds = step[0] * jnp.where(step[1], carried, 1)
            return odds, odds

        def coefficients(step: tuple[Array, Array]) -> tuple[Array, ...]:
            (stay, go), (back, remain) = jnp.where(step[1], within, 1)
            return step[0] * remain, step[0] * go, back, stay

        filtered = scan_fractions(forward, coefficients, jnp.ones_like(own[0]), (own, region.continues))
        return cls(filtered * jnp.where(goes_on, (within[1] / within[0])[:, None], 1))

    def sample(self, key: PRNGKeyArray) -> Bool[Array, " step"]:
        """Whether each step goes to the second state. Steps outside the region get anything."""
        uniforms = open_uniform(key, self.odds.shape[1])

        def choose(following: Array, choices: tuple[Array, Array]) -> Array:
            return jnp.where(following, choices[1], choices[0])

        return scan_choices(choose, jnp.array([False, True]), tuple(uniforms * (1 + self.odds) > 1), reverse=True)

    def log_prob_terms(self, is_second: Bool[Array, " step"]) -> Float[Array, " step"]:
        odds = jnp.where(jnp.roll(is_second, -1), self.odds[1], self.odds[0])
        return -jnp.log1p(jnp.where(is_second, 1 / odds, odds))
