"""The Gibbs block for one allocation site: runs the moves on the scores that are valid for the model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from bdfpjax.features import model_scores, search, sweep
from bdfpjax.features.allocation import Features
from bdfpjax.features.scores import Scores
from bdfpjax.infer.fast_paths import Route
from bdfpjax.infer.model import BoundModel, Values
from bdfpjax.numerics.dependence import hoist


class BlockState(NamedTuple):
    owners: Int[Array, " term"] | None
    """Off the fast path, which object each term belongs to."""
    num_rounds: Int[Array, ""]
    """Rounds of births, deaths, splits and merges in a sweep. After warm-up the allocation has no say in it."""


class AllocationBlock:
    """Built afresh in each trace, since it holds that trace's arguments."""

    def __init__(self, model: BoundModel, name: str, route: Route, values: Values) -> None:
        self.model, self.name, self.values = model, name, values
        self.readers, self.fast_path = route
        self.trace = model.trace(values)
        self.prior = self.trace[name]["fn"]
        self.features: Features = self.prior.unpack(values[name])

    def _model_terms(self, latents: Values) -> model_scores.Terms:
        """Other blocks' loadings and paths are conditioned on: integrating them out here would leave them stale."""

        def terms(packed: Array) -> Array:
            by_site = self.model.terms(self.values | {self.name: packed}, latents)
            return jnp.concatenate([jnp.zeros(1), *(by_site[other] for other in self.readers)])

        return hoist(terms, self.features.packed)

    def start(self, latents: Values) -> BlockState:
        owners = None if self.fast_path else model_scores.find_owners(self._model_terms(latents), self.features)
        return BlockState(owners, jnp.array(search.MIN_ROUNDS, jnp.int32))

    def _scores(
        self, key: PRNGKeyArray, state: BlockState, latents: Values, wanted: Features
    ) -> tuple[Scores, sweep.Chain]:
        """Scores, and a chain that starts from `wanted` unless the model rules that out."""
        if self.fast_path is not None:
            scores, memory = self.fast_path.begin(key, self.trace, wanted, latents)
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
        latents: Values,
        iteration: Int[Array, ""],
        num_warmup: Int[Array, ""],
    ) -> tuple[Values, BlockState, Values, Bool[Array, ""]]:
        """One sweep: the sites and latents that it changed, and whether it ever had no free slot."""
        keys = jax.random.split(key, 5)
        plan = search.plan_sweep(keys[0], self.features, state.num_rounds, iteration, num_warmup)
        intensity = self.prior.intensity()
        scores, chain = self._scores(keys[1], state, latents, plan.features)
        chain, was_full = sweep.restructure(keys[2], chain, intensity, scores, plan.num_rounds, plan.max_features)
        scores = scores.for_refinement()
        chain = sweep.refine_each(keys[3], chain, intensity, scores, *plan.extra_visits(chain.features))
        chain = sweep.exchange_members(keys[4], chain, intensity, scores, plan.num_pairs)
        values, latents = self.fast_path.end(chain.memory) if self.fast_path else ({}, {})
        return (
            values | {self.name: chain.features.packed},
            state._replace(num_rounds=plan.num_rounds),
            latents,
            was_full,
        )
