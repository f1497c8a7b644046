"""Splitting one hidden state in two, and merging two into one (after Jain and Neal, 2004).

A split fits two states to the steps of one, from a random start, and then shares the steps between them. A merge
repeats that fit, to find how likely a split would have been to give the present sharing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.markov import collapsed
from bdfpjax.markov.allocate import Allocator, Region
from bdfpjax.markov.collapsed import Point
from bdfpjax.markov.counts import Counts
from bdfpjax.markov.emissions.base import Parameters
from bdfpjax.markov.hidden import Evidence
from bdfpjax.markov.paths import Path
from bdfpjax.markov.priors import TransitionPrior
from bdfpjax.numerics.draws import accepts, log_gamma, to_choice, to_index, to_normal, uniform_arrays
from bdfpjax.numerics.hardware import uses_gpu_algorithms

FITTING_PASSES, SEARCH_FITTING_PASSES = 3, 7
MAX_SEED_STEPS = 64
# Past this many steps, float32 would round the acceptance ratio by over 0.05 nats, so only the search may use it.
MAX_FLOAT32_STEPS = 100_000


class Hidden(NamedTuple):
    """What the move updates."""

    path: Path
    counts: Counts
    point: Point
    parameters: Parameters


def _log_partner_chances(
    signatures: Array, used: Bool[Array, " state"], state: Int[Array, ""]
) -> Float[Array, " state"]:
    """Mostly the states with the most similar emissions."""
    others = used & (jnp.arange(len(used)) != state)
    closeness = jnp.where(others, 1 / (jnp.nan_to_num(((signatures - signatures[state]) ** 2).sum(1)) + 1e-6), 0)
    return log_softmax(jnp.log(jnp.where(others, closeness + 0.2 * closeness.sum() / others.sum() + 1e-30, 0)))


def _seed_labels(uniforms: Float[Array, " 3"], inside: Bool[Array, " step"]) -> Int[Array, " step"]:
    """Two short runs of the region's steps, labelled 0 and 1; all other steps are 2."""
    if uses_gpu_algorithms():
        rank = jnp.cumsum(inside, dtype=jnp.int32) - inside
    else:  # XLA's own cumulative sum is ten times slower on CPU
        rank = jax.lax.scan(lambda total, one: (total + one, total), jnp.int32(0), inside)[1]
    first = to_index(uniforms[:2], inside.sum())
    near = inside & (first[:, None] <= rank) & (rank < first[:, None] + jnp.floor(MAX_SEED_STEPS ** uniforms[2]))
    return jnp.where(near[0], 0, jnp.where(near[1], 1, 2)).astype(jnp.int32)


def _seed_counts(counts: Counts, pair: Int[Array, " 2"], uniform: Float[Array, ""]) -> Counts:
    """The pair's transitions shared out evenly, except that each tends to stay where it is."""
    member = jnp.zeros(len(counts.first)).at[pair].set(1)
    even = jnp.diag(1 - member) + jnp.outer(member, member) / 2
    matrix = jnp.linalg.multi_dot([even, counts.matrix, even], precision="highest")
    switching = 0.5 * 0.02**uniform
    within = 2 * matrix[pair[0], pair[0]] * jnp.where(jnp.eye(2), 1 - switching, switching)
    return Counts(matrix.at[pair[:, None], pair].set(within), jnp.dot(even, counts.first, precision="highest"))


def _share_shapes(prior: TransitionPrior, counts: Counts, pair: Int[Array, " 2"]) -> Float[Array, " 2"]:
    """The beta law from which the pair's shares of their total weight are proposed."""
    return prior.alpha0 / prior.num_states + counts.degrees[pair] / (2 - prior.edges.reversible)


def _u_spread(counts: Counts, state: Int[Array, ""]) -> Float[Array, ""]:
    """How far the second state's `log_u` is proposed from the first's."""
    return 2 / jnp.sqrt((counts.matrix[state] + counts.matrix[:, state]).at[state].set(1).sum())


def split_or_merge(
    key: PRNGKeyArray,
    prior: TransitionPrior,
    evidence: Evidence,
    starts: Bool[Array, " step"],
    now: Hidden,
    searching: Bool[Array, ""],
) -> Hidden:
    """One Metropolis-Hastings step.

    While `searching` it is not exact: a merge then fits the two states from their present sharing,
    which compares marginal likelihoods, and so removes copies of a state that an exact merge would keep.
    """
    family, data, num_states = evidence.family, evidence.data, prior.num_states
    keys = jax.random.split(key, 4)
    dice, for_states = uniform_arrays(keys[0], (7,), (2, num_states))
    is_split, used = dice[0] < 0.5, now.counts.visits > 0
    first = to_choice(for_states[0], jnp.log(used.astype(float)))
    partners = _log_partner_chances(family.signature(now.parameters), used, first)
    pair = jnp.stack([first, to_choice(for_states[1], jnp.where(is_split, jnp.log(1.0 - used), partners))])
    region = Region.of(pair, now.path, starts, num_states)

    def labelled(is_second: Bool[Array, " step"]) -> Int[Array, " step"]:
        return jnp.where(region.inside, is_second, 2).astype(jnp.int32)

    def with_sharing(is_second: Bool[Array, " step"]) -> Path:
        return jnp.where(region.inside, jnp.where(is_second, pair[1], pair[0]), now.path)

    was_second, from_present = now.path == pair[1], searching & ~is_split
    seed = labelled(was_second), now.counts
    seed = jax.lax.cond(
        from_present,
        lambda: seed,
        lambda: (_seed_labels(dice[1:4], region.inside), _seed_counts(now.counts, pair, dice[4])),
    )

    def fit(number: Int[Array, ""], carry: tuple[Array, Counts, Allocator]) -> tuple[Array, Counts, Allocator]:
        parameter_key, sharing_key = jax.random.split(jax.random.fold_in(keys[1], number))
        table = family.table(family.guide(data, carry[0], now.parameters[pair]).sample(parameter_key), data)
        allocator = Allocator.of(region, carry[1], jnp.asarray(prior.edges.allowed), table[1] - table[0])
        is_second = allocator.sample(sharing_key)
        return labelled(is_second), Counts.of_path(with_sharing(is_second), starts, num_states), allocator

    num_passes = jnp.where(searching, jnp.where(is_split, SEARCH_FITTING_PASSES, 1), FITTING_PASSES)
    labels, _, allocator = jax.lax.fori_loop(0, num_passes, fit, (*seed, Allocator(jnp.zeros((2, len(starts))))))
    is_second = is_split & (labels == 1)
    path = with_sharing(is_second)
    counts = Counts.of_path(path, starts, num_states)

    shares = log_softmax(log_gamma(keys[2], _share_shapes(prior, counts, pair)))
    log_u = now.point.log_u[first] + _u_spread(counts, pair[1]) * to_normal(dice[5])
    point = Point(
        now.point.log_weights.at[pair].set(logsumexp(now.point.log_weights[pair]) + shares),
        now.point.log_u.at[pair[1]].set(log_u),
    )

    def score(side: tuple[Array, Array, Counts, Point]) -> tuple[Parameters, Array, Array]:
        """One side's parameters, and its density over that of proposing it from the other: by step, and the rest."""
        is_new, is_second, counts, point = side
        guide = family.guide(data, labelled(is_second), now.parameters[pair])
        parameters = jnp.where(is_new, guide.sample(keys[3]), now.parameters[pair])
        table, used, is_apart = family.table(parameters, data), counts.visits > 0, is_new == is_split
        by_step = jnp.where(is_second, table[1], table[0]) - is_apart * allocator.log_prob_terms(is_second)
        rest = (family.log_prior(parameters) - guide.log_prob(parameters)).sum(where=used[pair])
        rest += collapsed.log_likelihood(prior, counts, point) + collapsed.log_constant(prior, counts)
        shapes = _share_shapes(prior, counts, pair)
        rest += collapsed.log_prior(prior, point.log_weights) - gammaln(shapes.sum())
        rest -= (shapes * log_softmax(point.log_weights[pair]) - gammaln(shapes)).sum()

        partners = _log_partner_chances(family.signature(now.parameters.at[pair].set(parameters)), used, first)
        rest += jnp.where(is_apart, partners[pair[1]], -jnp.log(num_states - used.sum())) - jnp.log(used.sum())
        valid = used[pair].all()
        if prior.edges.reversible:
            rest -= jnp.where(
                is_apart, norm.logpdf(point.log_u[pair[1]], point.log_u[first], _u_spread(counts, pair[1])), 0
            )
            valid &= (collapsed.exits(prior, counts)[pair] > 0).all()
        return parameters, jnp.where(region.inside, by_step, 0), jnp.where(valid | ~is_apart, rest, jnp.nan)

    old, new = (jnp.array(False), was_second, now.counts, now.point), (jnp.array(True), is_second, counts, point)
    parameters, by_step, rest = jax.lax.map(score, jax.tree.map(lambda *both: jnp.stack(both), old, new))
    possible = (pair[0] != pair[1]) & (used[pair[1]] != is_split)
    possible &= searching | (data.dtype == jnp.float64) | (len(starts) <= MAX_FLOAT32_STEPS)
    keep = possible & accepts(dice[6], (by_step[1] - by_step[0]).sum() + rest[1] - rest[0])
    proposed = Hidden(path, counts, point, now.parameters.at[pair].set(parameters[1]))
    return jax.tree.map(lambda new, old: jnp.where(keep, new, old), proposed, now)
