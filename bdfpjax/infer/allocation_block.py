"""The Gibbs block for one allocation site: picks the scores that are valid for the model and runs the moves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.features import gaussian_scores, model_scores, search, sweep
from bdfpjax.features.allocation import Features
from bdfpjax.features.linear_gaussian import LinearGaussian
from bdfpjax.features.scores import Scores
from bdfpjax.infer.model import BoundModel, Values, trace_terms
from bdfpjax.numerics.dependence import depends_on_argument, hoist


class BlockState(NamedTuple):
    owners: Int[Array, " term"] | None
    """Off the fast path, which object each term belongs to."""
    num_rounds: Int[Array, ""]
    """Rounds of births, deaths, splits and merges in a sweep. Fixed once warm-up ends."""


class AllocationBlock:
    """Built afresh in each trace, since it holds that trace's arguments."""

    def __init__(self, model: BoundModel, name: str, values: Values) -> None:
        self.model, self.name, self.values = model, name, values
        self.trace = model.trace(values)
        self.prior = self.trace[name]["fn"]
        self.features: Features = self.prior.unpack(values[name])
        gaussians = [other for other in self.trace if self._is_gaussian_on_features(other)]

        def everything(packed: Array) -> tuple[dict[str, Array], list[object]]:
            changed = values | {name: packed}
            trace = model.trace(changed)
            return trace_terms(trace, changed), [
                (trace[other]["value"], [getattr(trace[other]["fn"], key) for key in LinearGaussian.arg_constraints])
                for other in gaussians
            ]

        # The jaxpr proves independence, which no number of trial evaluations could.
        terms, gaussian_inputs = depends_on_argument(everything, values[name])
        self.readers = [other for other, depends in terms.items() if depends and other != name]
        collapsible = len(gaussians) == 1 and self.readers == gaussians and not any(jax.tree.leaves(gaussian_inputs))
        self.gaussian = gaussians[0] if collapsible else None

    def _is_gaussian_on_features(self, other: str) -> bool:
        site = self.trace[other]
        if site["type"] != "sample" or type(site["fn"]) is not LinearGaussian:
            return False
        seen = site["fn"].features
        same_axes = (seen.num_times, seen.num_objects) == (self.features.num_times, self.features.num_objects)
        plain = site["is_observed"] and site["scale"] is None and jnp.ndim(site["value"]) == 3
        return plain and same_axes and seen.packed is self.features.packed

    def _model_terms(self, latents: dict[str, Array]) -> model_scores.Terms:
        """Other blocks' loadings and paths are conditioned on: integrating them out here would leave them stale."""

        def terms(packed: Array) -> Array:
            by_site = self.model.terms(self.values | {self.name: packed}, latents)
            return jnp.concatenate([jnp.zeros(1), *(by_site[other] for other in self.readers)])

        return hoist(terms, self.features.packed)

    def blank_loadings(self) -> dict[str, Float[Array, "slot variable"]]:
        """The loadings that this block owns, by site: those of its one `LinearGaussian` on the fast path."""
        if self.gaussian is None:
            return {}
        return {self.gaussian: jnp.zeros((self.features.capacity, jnp.shape(self.trace[self.gaussian]["value"])[-1]))}

    def start(self, latents: dict[str, Array]) -> BlockState:
        owners = None if self.gaussian else model_scores.find_owners(self._model_terms(latents), self.features)
        return BlockState(owners, jnp.array(search.MIN_ROUNDS, jnp.int32))

    def _scores(
        self, key: PRNGKeyArray, state: BlockState, latents: dict[str, Array], wanted: Features
    ) -> tuple[Scores, sweep.Chain]:
        """Scores, and a chain that starts from `wanted` unless the model rules that out."""
        if self.gaussian is not None:
            site, own = self.trace[self.gaussian], latents[self.gaussian]
            scores, memory = gaussian_scores.begin_sweep(key, site["fn"], site["value"], wanted, own)
            return scores, sweep.Chain(wanted, memory)
        assert state.owners is not None
        terms = self._model_terms(latents)
        reference, at_wanted = jax.lax.map(terms, jnp.stack([self.features.packed, wanted.packed]))
        packed = jnp.where(jnp.isfinite(at_wanted).all(), wanted.packed, self.features.packed)
        chain = sweep.Chain(wanted.with_packed(packed), None)
        return model_scores.ModelScores(terms, reference, state.owners, wanted.num_objects), chain

    def update(
        self,
        key: PRNGKeyArray,
        state: BlockState,
        latents: dict[str, Array],
        iteration: Int[Array, ""],
        num_warmup: Int[Array, ""],
    ) -> tuple[Features, BlockState, dict[str, Array], Bool[Array, ""]]:
        """One sweep, and whether it ever had no free slot."""
        keys = jax.random.split(key, 5)
        plan = search.plan_sweep(keys[0], self.features, state.num_rounds, iteration, num_warmup)
        intensity = self.prior.intensity()
        scores, chain = self._scores(keys[1], state, latents, plan.features)
        chain, was_full = sweep.restructure(keys[2], chain, intensity, scores, plan.num_rounds, plan.max_features)
        chain = sweep.refine_each(keys[3], chain, intensity, scores, *plan.extra_visits(chain.features))
        chain = sweep.exchange_members(keys[4], chain, intensity, scores, plan.num_pairs)
        if self.gaussian is not None:
            latents = latents | {self.gaussian: chain.memory.loadings}
        return chain.features, state._replace(num_rounds=plan.num_rounds), latents, was_full
