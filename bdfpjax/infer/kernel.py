"""The `GibbsNUTS` kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from numpyro.infer import init_to_uniform
from numpyro.infer.hmc_util import HMCAdaptState
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from bdfpjax.features.allocation import Features
from bdfpjax.infer.allocation_block import AllocationBlock, BlockState
from bdfpjax.infer.model import BoundModel, Layout, Values, is_latent, total_change
from bdfpjax.infer.nuts import NutsSettings, nuts_step, start_adaptation
from bdfpjax.infer.slot_sites import Curvature, refresh_empty_slots
from bdfpjax.infer.start import find_start
from bdfpjax.numerics.alarms import call_if
from bdfpjax.numerics.dependence import hoist
from bdfpjax.numerics.keys import fast_key


class CapacityError(RuntimeError):
    """A run filled its feature slots after warm-up, so its draws would come from a truncated model."""


class GibbsNUTSState(NamedTuple):
    """Any field can be collected with `extra_fields`."""

    i: Int[Array, ""]
    num_warmup: Int[Array, ""]
    """Kept here so that a resumed run cannot fall back into warm-up."""
    z: Values
    loadings: dict[str, Float[Array, "slot variable"]]
    """The current loadings of each `LinearGaussian` site that is on the fast path."""
    blocks: dict[str, BlockState]
    curvatures: dict[str, Curvature]
    adapt_state: HMCAdaptState
    log_density: Float[Array, ""]
    """Of everything that the kernel holds, just before the latest NUTS step."""
    num_steps: Int[Array, ""]
    accept_prob: Float[Array, ""]
    diverging: Bool[Array, ""]
    num_divergences: Int[Array, ""]
    """Since warm-up ended, those in thinned-out sweeps included."""
    overflow: Bool[Array, ""]
    """Whether the slots have ever all been in use since warm-up ended."""
    rng_key: PRNGKeyArray


def _raise_overflow(name: str, capacity: int) -> None:
    raise CapacityError(
        f"Site {name!r} filled all {capacity} of its feature slots, so the draws would be wrong. "
        f"Give its prior a larger capacity, such as capacity={2 * capacity}, and run again."
    )


class GibbsNUTS(MCMCKernel):
    """Custom moves for the sites with a `BDFP`, `BEP` or `IBP` prior, and NUTS for the continuous sites.

    Parameters
    ----------
    model
        A NumPyro model. Any likelihood may read the allocation.
    target_accept_prob, max_tree_depth, init_strategy
        As for `numpyro.infer.NUTS`.
    on_overflow
        What to do if the slots fill after warm-up: stop the run with an error, or only set the
        `overflow` field, for code that grows `capacity` itself.
    """

    sample_field = "z"
    default_fields = ("z", "diverging", "overflow")

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        target_accept_prob: float = 0.8,
        max_tree_depth: int = 10,
        init_strategy: Callable[..., Any] = init_to_uniform,
        on_overflow: Literal["raise", "record"] = "raise",
    ) -> None:
        if on_overflow not in ("raise", "record"):
            raise ValueError(f"on_overflow must be 'raise' or 'record', not {on_overflow!r}.")
        self.model, self._init_strategy, self._on_overflow = model, init_strategy, on_overflow
        self._nuts = NutsSettings(0, target_accept_prob, max_tree_depth)

    def for_warmup(self, num_warmup: int) -> "GibbsNUTS":
        """Set the length of warm-up, as `init` does, to continue from a state that this kernel did not start."""
        self._nuts = self._nuts._replace(num_warmup=num_warmup)
        return self

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: int,
        init_params: Values | None = None,
        model_args: tuple[Any, ...] = (),
        model_kwargs: dict[str, Any] | None = None,
    ) -> GibbsNUTSState:
        """`init_params` may hold packed allocations and unconstrained values for any of the sites."""
        self.for_warmup(num_warmup)
        model = BoundModel(self.model, model_args, model_kwargs or {})
        start = partial(self._start, model)
        state, finite = jax.jit(start if is_prng_key(rng_key) else jax.vmap(start))(rng_key, init_params or {})
        for name, is_finite in finite.items():
            call_if(~is_finite, partial(_raise_no_start, name))
        return state

    def _start(self, model: BoundModel, key: PRNGKeyArray, given: Values) -> tuple[GibbsNUTSState, Values]:
        key, start_key, adapt_key = jax.random.split(key, 3)
        zeros, layout = model.outline(self._init_strategy)
        loadings: dict[str, Array] = {}
        for name in layout.allocations:
            loadings |= AllocationBlock(model, name, zeros).blank_loadings()
        values, finite = find_start(start_key, model, self._init_strategy, given, loadings)
        position = ravel_pytree({name: values[name] for name in layout.continuous})[0].astype(float)
        count, flag = jnp.zeros((), int), jnp.array(False)
        state = GibbsNUTSState(
            i=count,
            num_warmup=count + self._nuts.num_warmup,
            z=values,
            loadings=loadings,
            blocks={name: AllocationBlock(model, name, values).start(loadings) for name in layout.allocations},
            curvatures={name: Curvature(jnp.ones(()), jnp.ones(())) for name in layout.slot_sites},
            adapt_state=start_adaptation(adapt_key, position, self._nuts),
            log_density=jnp.zeros(()),
            num_steps=count,
            accept_prob=jnp.zeros(()),
            diverging=flag,
            num_divergences=count,
            overflow=flag,
            rng_key=key,
        )
        # Weak types would make the second sweep compile again.
        return state._replace(adapt_state=jax.tree.map(lambda x: x.astype(x.dtype), state.adapt_state)), finite

    def sample(
        self, state: GibbsNUTSState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any] | None
    ) -> GibbsNUTSState:
        """One sweep: each allocation's moves, then NUTS."""
        sweep = partial(self._sweep, BoundModel(self.model, model_args, model_kwargs or {}))
        return sweep(state) if is_prng_key(state.rng_key) else jax.vmap(sweep)(state)

    def _sweep(self, model: BoundModel, state: GibbsNUTSState) -> GibbsNUTSState:
        _, layout = model.outline(self._init_strategy)
        next_key, refresh_key, key = jax.random.split(state.rng_key, 3)
        nuts_key, *block_keys = jax.random.split(fast_key(key), 1 + len(layout.allocations))
        warming_up = state.i < state.num_warmup

        if layout.slot_sites:
            allocations = _allocations(model, state.z, layout)
            values = refresh_empty_slots(refresh_key, model, state.z, state.loadings, layout.slot_sites, allocations)
            state = state._replace(z=values)
        for name, block_key in zip(layout.allocations, block_keys, strict=True):
            block = AllocationBlock(model, name, state.z)
            features, block_state, loadings, was_full = block.update(
                block_key, state.blocks[name], state.loadings, state.i, state.num_warmup
            )
            overflow = was_full & ~warming_up
            if self._on_overflow == "raise":
                call_if(overflow, partial(_raise_overflow, name, features.capacity))
            state = state._replace(
                z=state.z | {name: features.packed},
                loadings=loadings,
                blocks=state.blocks | {name: block_state},
                overflow=state.overflow | overflow,
            )
        if layout.continuous:
            state = self._move_continuous(nuts_key, model, layout, state, warming_up)
        return state._replace(i=state.i + 1, rng_key=next_key)

    def _move_continuous(
        self, key: PRNGKeyArray, model: BoundModel, layout: Layout, state: GibbsNUTSState, warming_up: Array
    ) -> GibbsNUTSState:
        values, allocations = state.z, _allocations(model, state.z, layout)
        position, unravel = ravel_pytree({name: values[name] for name in layout.continuous})
        terms = hoist(lambda position: model.terms(values | unravel(position), state.loadings), position)
        reference = terms(position)
        inverse_mass = {name: jnp.full_like(values[name], jnp.nan) for name in layout.continuous} | {
            name: state.curvatures[name].inverse_mass(allocations[slot.owner], slot, values[name])
            for name, slot in layout.slot_sites.items()
        }
        result = nuts_step(
            key,
            lambda position: -total_change(terms(position), reference),
            position,
            ravel_pytree(inverse_mass)[0],
            state.adapt_state,
            jnp.where(warming_up, state.i, self._nuts.num_warmup),
            self._nuts,
        )
        gradients = unravel(result.gradient)
        learnt = {
            name: state.curvatures[name].learn(allocations[slot.owner], slot, gradients[name])
            for name, slot in layout.slot_sites.items()
        }
        return state._replace(
            z=values | unravel(result.position),
            curvatures=jax.tree.map(partial(jnp.where, warming_up), learnt, state.curvatures),
            adapt_state=result.adapt_state,
            log_density=sum((each.sum() for each in reference.values()), jnp.zeros(())),
            num_steps=result.num_steps,
            accept_prob=result.accept_prob,
            diverging=result.diverging,
            num_divergences=state.num_divergences + (result.diverging & ~warming_up),
        )

    def postprocess_fn(
        self, model_args: tuple[Any, ...], model_kwargs: dict[str, Any] | None
    ) -> Callable[[Values], Values]:
        """From latent values to the sites' own values, deterministic sites included."""
        model = BoundModel(self.model, model_args, model_kwargs or {})
        return lambda values: {
            name: site["value"]
            for name, site in model.trace(values).items()
            if is_latent(site) or site["type"] == "deterministic"
        }

    def get_diagnostics_str(self, state: GibbsNUTSState) -> str:
        """The text beside the progress bar."""
        counts = [f"{(jax.device_get(state.z[name])[:, 1] > 0).sum()} in {name!r}" for name in state.blocks]
        return ", ".join([*counts, f"{state.num_steps} NUTS steps"])


def _raise_no_start(name: str) -> None:
    raise ValueError(
        f"Found no starting point at which site {name!r} has a finite log density. Check its data for "
        "infinite or impossible values, or pass init_params or an init_strategy."
    )


def _allocations(model: BoundModel, values: Values, layout: Layout) -> dict[str, Features]:
    trace = model.trace(values)
    return {name: trace[name]["fn"].unpack(values[name]) for name in layout.allocations}
