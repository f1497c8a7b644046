"""Sites under a plate of features or states: drawn from the prior while a slot is empty, else moved by NUTS."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import biject_to

from bdfpjax.infer.model import BoundModel, Site, SlotSite, Trace, Values, constrain, total_change, trace_terms
from bdfpjax.numerics.draws import accepts, open_uniform

Occupancy = Float[Array, " slot"]
"""How much data each slot holds: a feature's members times its lifetime, or a state's steps."""

# The weight of the newest sweep in the running estimates of curvature.
LEARNING_RATE = 0.05


def _along(by_slot: Array, slot: SlotSite, like: Array) -> Array:
    """Spread one value for each slot over an array that has the site's batch axes first."""
    return jnp.broadcast_to(by_slot.reshape(-1, *[1] * (like.ndim - slot.axis - 1)), like.shape)


def refresh_empty_slots(
    key: PRNGKeyArray,
    model: BoundModel,
    values: Values,
    latents: dict[str, Array],
    slot_sites: dict[str, SlotSite],
    occupancy: dict[str, Occupancy],
    replaced: Callable[[Trace], Values],
) -> Values:
    """Redraw the empty slots' values from the prior, ready for the next birth.

    It is a Metropolis-Hastings step, so it is also right for a model that reads empty slots.
    `replaced` gives the terms of sites that are partly integrated out, and must then be redrawn.
    """
    draw_key, accept_key = jax.random.split(key)
    proposed = dict(values)

    def choose(site: Site) -> Array:
        name = site["name"]
        if name in slot_sites:
            try:
                draw = site["fn"].sample(site["kwargs"]["rng_key"])
            except NotImplementedError as error:
                raise ValueError(
                    f"Site {name!r} has a value for each slot or state, so it needs a proper prior."
                ) from error
            draw = biject_to(site["fn"].support).inv(draw)
            empty = _along(occupancy[slot_sites[name].owner] == 0, slot_sites[name], draw)
            # A draw that underflowed to the edge of the support is passed over.
            proposed[name] = jnp.where(empty & jnp.isfinite(draw), draw, values[name])
        return constrain(site, proposed[name])

    def log_proposal(trace: Trace, values: Values) -> dict[str, Array]:
        terms = {}
        for name, slot in slot_sites.items():
            fn, value = trace[name]["fn"], trace[name]["value"]
            log_prob = fn.log_prob(value)
            jacobian = biject_to(fn.support).log_abs_det_jacobian(values[name], value)
            log_prob += jacobian.reshape(*log_prob.shape, -1).sum(-1)
            terms[name] = jnp.where(_along(occupancy[slot.owner] > 0, slot, log_prob), 0, log_prob)
        return terms

    model.run(choose, draw_key)
    new, old = model.trace(proposed), model.trace(values)
    log_ratio = total_change(
        trace_terms(new, proposed, latents, replaced(new)), trace_terms(old, values, latents, replaced(old))
    )
    log_ratio -= total_change(log_proposal(new, proposed), log_proposal(old, values))
    keep = accepts(open_uniform(accept_key), log_ratio)
    return values | {name: jnp.where(keep, proposed[name], values[name]) for name in slot_sites}


class Curvature(NamedTuple):
    """A slot value's posterior precision, modelled as `prior + per_cell * occupancy`.

    A mass matrix learnt slot by slot could not follow a slot that fills and empties. These two numbers are
    learnt in warm-up instead, from squared gradients, whose mean is the precision.
    """

    prior: Float[Array, ""]
    per_cell: Float[Array, ""]

    def inverse_mass(self, occupancy: Occupancy, slot: SlotSite, like: Array) -> Array:
        """Zero for empty slots, which hides them from NUTS."""
        return _along((occupancy > 0) / (self.prior + self.per_cell * occupancy), slot, like)

    def learn(self, occupancy: Occupancy, slot: SlotSite, gradient: Array) -> "Curvature":
        cells = _along(occupancy, slot, gradient)
        prior = jnp.mean(gradient**2, where=cells == 0)
        per_cell = jnp.sum(gradient**2, where=cells > 0) / cells.sum()

        def blend(old: Array, new: Array) -> Array:
            # Clipping keeps a feature that is still far from its mode from swamping the estimate.
            usable = jnp.isfinite(new) & (new > 0)
            return jnp.where(usable, old + LEARNING_RATE * (jnp.minimum(new, 10 * old) - old), old)

        return jax.tree.map(blend, self, Curvature(prior, per_cell))
