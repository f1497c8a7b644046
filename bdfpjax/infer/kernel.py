"""The `GibbsNUTS` kernel."""

import warnings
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

from bdfpjax.infer.allocation_block import AllocationBlock, BlockState
from bdfpjax.infer.markov_block import MarkovState, Opened
from bdfpjax.infer.model import BoundModel, Values, is_latent, total_change, trace_terms
from bdfpjax.infer.nuts import NutsSettings, nuts_step, start_adaptation
from bdfpjax.infer.plan import Plan
from bdfpjax.infer.slot_sites import Curvature, Occupancy, refresh_empty_slots
from bdfpjax.infer.start import find_start
from bdfpjax.numerics.alarms import call_if
from bdfpjax.numerics.dependence import depends_on_argument, hoist
from bdfpjax.numerics.keys import fast_key

_UNCOLLAPSED = (
    "Site {name!r} is left to plain NUTS, which is exact but far slower. The custom moves need its weights to be read "
    "by just one HiddenMarkov, MarkovChain or TransitionCounts, observed, and outside any plate, mask or scale."
)


class CapacityError(RuntimeError):
    """A run filled its feature slots after warm-up, so its draws would come from a truncated model."""


class GibbsNUTSState(NamedTuple):
    """Any field can be collected with `extra_fields`."""

    i: Int[Array, ""]
    num_warmup: Int[Array, ""]
    """Kept here so that a resumed run cannot fall back into warm-up."""
    z: Values
    latents: Values
    """By likelihood: the loadings of a `LinearGaussian` on the fast path, or the path of a `HiddenMarkov`."""
    blocks: dict[str, BlockState]
    chains: dict[str, MarkovState]
    num_states: Int[Array, ""]
    """How many states of the model's Markov chains are in use."""
    curvatures: dict[str, Curvature]
    adapt_state: HMCAdaptState
    log_density: Float[Array, ""]
    """Just before the latest NUTS step, without the sites of any Markov chain."""
    num_steps: Int[Array, ""]
    accept_prob: Float[Array, ""]
    diverging: Bool[Array, ""]
    num_divergences: Int[Array, ""]
    """Since warm-up ended, those in thinned-out sweeps included."""
    overflow: Bool[Array, ""]
    """Whether the slots have ever all been in use since warm-up ended."""
    unsound: Bool[Array, ""]
    """Whether a hidden Markov likelihood has ever been NaN, or zero in every state."""
    rng_key: PRNGKeyArray


def map_chains(function: Callable[[Any], Any], stacked: Any) -> Any:
    """`vmap` for a pytree with states. They share their clock, so that what some sweeps do is not done in all."""

    def is_state(node: Any) -> bool:
        return isinstance(node, GibbsNUTSState)

    def with_clock(tree: Any, clock: Callable[[Any], Any]) -> Any:
        def change(node: Any) -> Any:
            return node._replace(i=clock(node.i), num_warmup=clock(node.num_warmup)) if is_state(node) else node

        return jax.tree.map(change, tree, is_leaf=is_state)

    axes = with_clock(jax.tree.map(lambda _: 0, stacked), lambda _: None)
    return jax.vmap(function, (axes,))(with_clock(stacked, lambda each: each[0]))


def _raise_overflow(name: str, capacity: int) -> None:
    raise CapacityError(
        f"Site {name!r} filled all {capacity} of its feature slots, so the draws would be wrong. "
        f"Give its prior a larger capacity, such as capacity={2 * capacity}, and run again."
    )


class GibbsNUTS(MCMCKernel):
    """Custom moves for feature allocations and Markov chains, and NUTS for the other continuous sites.

    Parameters
    ----------
    model
        A NumPyro model. Any likelihood may read the allocation.
    target_accept_prob, max_tree_depth, init_strategy
        As for `numpyro.infer.NUTS`.
    on_fault
        What to do if feature slots fill after warm-up, or a hidden Markov likelihood turns NaN: stop the run with
        an error, or only set the `overflow` or `unsound` field, for code that deals with it itself.

    Attributes
    ----------
    last_good_state
        After a run that a NaN likelihood stopped, the state before that sweep.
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
        on_fault: Literal["raise", "record"] = "raise",
    ) -> None:
        if on_fault not in ("raise", "record"):
            raise ValueError(f"on_fault must be 'raise' or 'record', not {on_fault!r}.")
        self.model, self._init_strategy, self._on_fault = model, init_strategy, on_fault
        self.last_good_state: GibbsNUTSState | None = None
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
        plan, chains = Plan.of(model, self._init_strategy), {}
        latents: Values = {}
        for name in plan.uncollapsed:
            warnings.warn(_UNCOLLAPSED.format(name=name), stacklevel=2)
        for fast_path in plan.fast_paths:
            latents |= fast_path.blank_latents(model.trace(plan.zeros))
        values, finite = find_start(start_key, model, plan, self._init_strategy, given, latents)
        size = sum(values[name].size for name in plan.continuous)
        for block in plan.chains:
            chains[block.weights], path = block.start(model.trace(values))
            latents, size = latents | path, size + block.num_coordinates(model.trace(values))
        count, flag = jnp.zeros((), int), jnp.array(False)
        state = GibbsNUTSState(
            i=count,
            num_warmup=count + self._nuts.num_warmup,
            z=values,
            latents=latents,
            blocks={
                name: AllocationBlock(model, name, route, values).start(latents)
                for name, route in plan.allocations.items()
            },
            chains=chains,
            num_states=count,
            curvatures={name: Curvature(jnp.ones(()), jnp.ones(())) for name in plan.slot_sites},
            adapt_state=start_adaptation(adapt_key, jnp.zeros(size), self._nuts),
            log_density=jnp.zeros(()),
            num_steps=count,
            accept_prob=jnp.zeros(()),
            diverging=flag,
            num_divergences=count,
            overflow=flag,
            unsound=flag,
            rng_key=key,
        )
        # Weak types would make the second sweep compile again.
        strong = jax.tree.map(lambda x: x.astype(x.dtype), (state.adapt_state, state.z))
        return state._replace(adapt_state=strong[0], z=strong[1]), finite

    def sample(
        self, state: GibbsNUTSState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any] | None
    ) -> GibbsNUTSState:
        """One sweep: each allocation's moves, then each Markov chain's, around one step of NUTS."""
        sweep = partial(self._sweep, BoundModel(self.model, model_args, model_kwargs or {}))
        return sweep(state) if is_prng_key(state.rng_key) else map_chains(sweep, state)

    def _sweep(self, model: BoundModel, before: GibbsNUTSState) -> GibbsNUTSState:
        plan, state = Plan.of(model, self._init_strategy), before
        next_key, refresh_key, key = jax.random.split(state.rng_key, 3)
        keys = iter(jax.random.split(fast_key(key), 3 + len(plan.allocations) + 2 * len(plan.chains)))

        if plan.slot_sites:
            occupancy = _occupancy(model, state)
            # No path has been drawn before the first sweep, so no state is known to be empty.
            occupancy |= {name: jnp.where(state.i == 0, 1, occupancy[name]) for name in state.chains}
            values = refresh_empty_slots(
                refresh_key, model, state.z, state.latents, plan.slot_sites, occupancy, plan.terms_in_use
            )
            state = state._replace(z=values)
        state = _redraw_unused(next(keys), model, plan, state)
        for name, route in plan.allocations.items():
            state = self._move_allocation(next(keys), AllocationBlock(model, name, route, state.z), state)
        opened = {}
        for block in plan.chains:
            name, clock = block.weights, (state.i, state.num_warmup)
            opened[name], values, path = block.open(
                next(keys), model.trace(state.z), state.chains[name], state.latents, *clock
            )
            chains, unsound = state.chains | {name: opened[name].state}, ~opened[name].sound
            state = state._replace(
                z=state.z | values, latents=state.latents | path, chains=chains, unsound=state.unsound | unsound
            )
            if self._on_fault == "raise" and block.hidden:
                call_if(unsound, partial(self._raise_unsound, block.likelihood), before)
        if plan.continuous or plan.chains:
            state, coordinates = self._move_continuous(next(keys), model, plan, state, opened)
            for block in plan.chains:
                own = opened[block.weights], coordinates[block.weights]
                state = state._replace(z=state.z | block.close(next(keys), model.trace(state.z), state.latents, *own))
        state = _redraw_unused(next(keys), model, plan, state)
        num_states = sum(((chain.visits > 0).sum() for chain in state.chains.values()), jnp.zeros((), int))
        return state._replace(i=state.i + 1, num_states=num_states, rng_key=next_key)

    def _raise_unsound(self, site: str, before: GibbsNUTSState) -> None:
        self.last_good_state = before
        raise FloatingPointError(
            unsound_message(site, int(before.i)) + " The kernel's last_good_state holds the one before."
        )

    def _move_allocation(self, key: PRNGKeyArray, block: AllocationBlock, state: GibbsNUTSState) -> GibbsNUTSState:
        values, own, latents, was_full = block.update(
            key, state.blocks[block.name], state.latents, state.i, state.num_warmup
        )
        overflow = was_full & (state.i >= state.num_warmup)
        if self._on_fault == "raise":
            call_if(overflow, partial(_raise_overflow, block.name, block.features.capacity))
        return state._replace(
            z=state.z | values,
            latents=state.latents | latents,
            blocks=state.blocks | {block.name: own},
            overflow=state.overflow | overflow,
        )

    def _move_continuous(
        self, key: PRNGKeyArray, model: BoundModel, plan: Plan, state: GibbsNUTSState, opened: dict[str, Opened]
    ) -> tuple[GibbsNUTSState, Values]:
        """NUTS on the continuous sites and the open blocks' coordinates, which are returned beside the state."""
        values, occupancy, warming_up = state.z, _occupancy(model, state), state.i < state.num_warmup
        moving = {
            block.weights: block.moving(model.trace(values), opened[block.weights]) * 1.0 for block in plan.chains
        }
        sites = {name: values[name] for name in plan.continuous}
        position, unravel = ravel_pytree((sites, jax.tree.map(jnp.zeros_like, moving)))

        def all_terms(position: Float[Array, " coordinate"]) -> dict[str, Array]:
            sites, coordinates = unravel(position)
            trace = model.trace(values | sites)
            replaced = plan.terms_in_use(trace)
            for block in plan.chains:
                replaced |= block.terms(trace, state.latents, opened[block.weights], coordinates[block.weights])
            return trace_terms(trace, values | sites, state.latents, replaced)

        terms = hoist(all_terms, position)
        reference, varies = terms(position), depends_on_argument(terms, position)
        inverse_mass = {name: jnp.full_like(value, jnp.nan) for name, value in sites.items()} | {
            name: state.curvatures[name].inverse_mass(occupancy[slot.owner], slot, values[name])
            for name, slot in plan.slot_sites.items()
        }
        result = nuts_step(
            key,
            lambda position: (
                -total_change({name: each for name, each in terms(position).items() if varies[name]}, reference)
            ),
            position,
            ravel_pytree((inverse_mass, moving))[0],
            state.adapt_state,
            jnp.where(warming_up, state.i, self._nuts.num_warmup),
            self._nuts,
        )
        (sites, coordinates), gradients = unravel(result.position), unravel(result.gradient)[0]
        learnt = {
            name: state.curvatures[name].learn(occupancy[slot.owner], slot, gradients[name])
            for name, slot in plan.slot_sites.items()
        }
        collapsed = [name for block in plan.chains for name in (*block.owned, block.likelihood)]
        state = state._replace(
            z=values | sites,
            curvatures=jax.tree.map(partial(jnp.where, warming_up), learnt, state.curvatures),
            adapt_state=result.adapt_state,
            log_density=sum((each.sum() for name, each in reference.items() if name not in collapsed), jnp.zeros(())),
            num_steps=result.num_steps,
            accept_prob=result.accept_prob,
            diverging=result.diverging,
            num_divergences=state.num_divergences + (result.diverging & ~warming_up),
        )
        return state, coordinates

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
        counts += [f"{state.num_states} states"] * bool(state.chains)
        return ", ".join([*counts, f"{state.num_steps} NUTS steps"])


def _raise_no_start(name: str) -> None:
    raise ValueError(
        f"Found no starting point at which site {name!r} has a finite log density. Check its data for "
        "infinite or impossible values, or pass init_params or an init_strategy."
    )


def unsound_message(site: str, sweep: int) -> str:
    """What to tell the user when the `unsound` field is first set."""
    return f"In sweep {sweep}, the likelihood of some step of site {site!r} was NaN, or zero in every state."


def _redraw_unused(key: PRNGKeyArray, model: BoundModel, plan: Plan, state: GibbsNUTSState) -> GibbsNUTSState:
    for number, fast_path in enumerate(plan.fast_paths):
        state = state._replace(
            z=state.z | fast_path.redraw_unused(jax.random.fold_in(key, number), model.trace(state.z))
        )
    return state


def _occupancy(model: BoundModel, state: GibbsNUTSState) -> dict[str, Occupancy]:
    trace = model.trace(state.z)
    of_features = {name: trace[name]["fn"].unpack(state.z[name]).num_cells for name in state.blocks}
    return of_features | {name: chain.visits for name, chain in state.chains.items()}
