"""A starting point with a finite log density."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from bdfpjax.features.allocation import pack_members, pack_rows
from bdfpjax.features.priors import IBP, FeaturePrior
from bdfpjax.infer.model import BoundModel, Values, trace_terms
from bdfpjax.infer.plan import Plan

MAX_ATTEMPTS = 100


def _cover(prior: FeaturePrior) -> Int[Array, "slot column"]:
    """The fewest features that give every object one at every time."""
    slot, everyone = jnp.arange(prior.capacity), pack_members(jnp.ones(prior.num_objects, bool))
    if isinstance(prior, IBP):
        return pack_rows(slot, jnp.minimum(slot + 1, prior.num_times), everyone)
    return pack_rows(0, jnp.where(slot == 0, prior.num_times, 0), everyone)


def find_start(
    key: PRNGKeyArray, model: BoundModel, plan: Plan, init_strategy: Callable[..., Any], given: Values, loadings: Values
) -> tuple[Values, dict[str, Bool[Array, ""]]]:
    """Values, and whether each site's density is finite there.

    Allocations start empty. Every other attempt covers the data instead, for likelihoods
    that are zero without a feature, such as a Poisson rate with no baseline.
    """

    def attempt(number: Int[Array, ""]) -> tuple[Array, Values, dict[str, Array]]:
        values = model.start(jax.random.fold_in(key, number), init_strategy)[0]
        trace = model.trace(values)
        for name in plan.allocations:
            values[name] = jnp.where(number % 2 == 1, _cover(trace[name]["fn"]), values[name])
        for block in plan.chains:
            values |= block.starting_values(trace)
        if unknown := set(given) - set(values):
            raise ValueError(f"init_params names {sorted(unknown)}, which are not latent sites of the model.")
        values |= {name: jnp.asarray(value, values[name].dtype) for name, value in given.items()}
        trace = model.trace(values)
        replaced = {name: terms for block in plan.chains for name, terms in block.starting_terms(trace).items()}
        terms = trace_terms(trace, values, loadings, replaced)
        return number + 1, values, {name: jnp.isfinite(each).all() for name, each in terms.items()}

    def keep_trying(carry: tuple[Array, Values, dict[str, Array]]) -> Array:
        return (carry[0] < MAX_ATTEMPTS) & ~jnp.array(list(carry[2].values())).all()

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, jnp.zeros((), int)))
    return jax.lax.while_loop(keep_trying, lambda carry: attempt(carry[0]), nothing)[1:]
