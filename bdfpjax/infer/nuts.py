"""One NUTS transition on a flat vector, for a target that changes between calls."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from numpyro.infer import hmc_util

from bdfpjax.numerics.draws import open_uniform, to_normal


class NutsSettings(NamedTuple):
    num_warmup: int
    target_accept_prob: float
    max_tree_depth: int

    def adapter(self) -> tuple[Callable[..., hmc_util.HMCAdaptState], Callable[..., hmc_util.HMCAdaptState]]:
        return hmc_util.warmup_adapter(self.num_warmup, target_accept_prob=self.target_accept_prob)


class NutsResult(NamedTuple):
    position: Float[Array, " coordinate"]
    gradient: Float[Array, " coordinate"]
    adapt_state: hmc_util.HMCAdaptState
    num_steps: Int[Array, ""]
    accept_prob: Float[Array, ""]
    diverging: Bool[Array, ""]


@jax.custom_vjp
def _without_nan_gradient(position: Float[Array, " coordinate"]) -> Float[Array, " coordinate"]:
    """An allocation can leave a finite density with a NaN gradient, as a Poisson rate of zero does.

    Leapfrog steps are valid under any force, so none is better than never moving.
    """
    return position


_without_nan_gradient.defvjp(lambda x: (x, None), lambda _, slope: (jnp.where(jnp.isnan(slope), 0, slope),))


def start_adaptation(
    key: PRNGKeyArray, position: Float[Array, " coordinate"], settings: NutsSettings
) -> hmc_util.HMCAdaptState:
    """Step size and diagonal mass matrix before any warm-up."""
    return settings.adapter()[0](hmc_util.IntegratorState(position), key, jnp.array(0.1, float))


def nuts_step(
    key: PRNGKeyArray,
    potential: Callable[[Float[Array, " coordinate"]], Float[Array, ""]],
    position: Float[Array, " coordinate"],
    fixed_inverse_mass: Float[Array, " coordinate"],
    adapt_state: hmc_util.HMCAdaptState,
    iteration: Int[Array, ""],
    settings: NutsSettings,
) -> NutsResult:
    """`fixed_inverse_mass` overrides the learnt one wherever it is not NaN; zero freezes a coordinate."""
    momentum_key, tree_key = jax.random.split(key)
    uniforms = open_uniform(momentum_key, 1 + len(position))
    # The target can narrow after warm-up as features are born. An occasional short step keeps the chain moving then.
    shortening = jnp.where(iteration < settings.num_warmup, 1, jnp.clip(8 * uniforms[0], 0.15, 1))
    inverse_mass = jnp.where(jnp.isnan(fixed_inverse_mass), adapt_state.inverse_mass_matrix, fixed_inverse_mass)
    moving = inverse_mass > 0
    momentum = jnp.where(moving, to_normal(uniforms[1:]) / jnp.sqrt(inverse_mass), 0)
    kinetic = hmc_util.euclidean_kinetic_energy
    begin, leapfrog = hmc_util.velocity_verlet(lambda at: potential(_without_nan_gradient(at)), kinetic)
    tree = hmc_util.build_tree(
        leapfrog,
        kinetic,
        begin(position, momentum),
        inverse_mass,
        shortening * adapt_state.step_size,
        tree_key,
        max_tree_depth=settings.max_tree_depth,
    )
    accept_prob = tree.sum_accept_probs / tree.num_proposals
    adapt_state = jax.lax.cond(
        iteration < settings.num_warmup,
        lambda: settings.adapter()[1](iteration, accept_prob, hmc_util.IntegratorState(tree.z_proposal), adapt_state),
        lambda: adapt_state,
    )
    return NutsResult(
        tree.z_proposal, tree.z_proposal_grad, adapt_state, tree.num_proposals, accept_prob, tree.diverging
    )
