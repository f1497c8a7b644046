"""The Gibbs block for one Markov chain's weights, with its hidden path and its emissions' parameters.

A sweep opens the block, which draws the path and integrates out J. NUTS then moves the block's coordinates along
with the model's other sites, and closing the block draws whatever was integrated out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.infer.model import BoundModel, Site, Trace, Values, is_latent, trace_terms
from bdfpjax.markov import collapsed, paths, whitening
from bdfpjax.markov.collapsed import Point, Pooling
from bdfpjax.markov.counts import Counts
from bdfpjax.markov.emissions.base import Emissions
from bdfpjax.markov.hidden import Evidence, HiddenMarkov
from bdfpjax.markov.observed import MarkovChain, TransitionCounts
from bdfpjax.markov.split_merge import Hidden, split_or_merge
from bdfpjax.markov.transients import stretch_transient
from bdfpjax.numerics.alarms import call_if
from bdfpjax.numerics.dependence import depends_on_argument

# Blocks cannot relabel a stretch much longer than themselves, so now and then the whole path is drawn at once.
WHOLE_PATH_EVERY = 50
SPLIT_MERGE_EVERY = 10
# The search for the number of states takes the first part of warm-up, once the emissions have settled.
SETTLING_SWEEPS, SEARCH_SHARE, SEARCH_ATTEMPTS = 3, 0.6, 2
REWHITEN_EVERY = 25
# At the start, an edge's log weight for each of its ends that is not the first state.
STARTING_BIAS = -12.0
# In a long series it is lower, so that the first path visits each other state only this often.
STARTING_VISITS = 0.08


class MarkovState(NamedTuple):
    visits: Float[Array, " state"]
    typical: whitening.Typical
    unwhitener: Float[Array, "coordinate coordinate"] | None


class Opened(NamedTuple):
    state: MarkovState
    counts: Counts
    point: Point
    unwhiten: Callable[[Float[Array, " coordinate"]], Float[Array, " coordinate"]]
    log_alpha: Float[Array, ""]
    sound: Bool[Array, ""]
    """False if some step's likelihood was NaN, or zero in every state."""


def _refuse_single_step(site: str) -> None:
    raise ValueError(
        f"GibbsNUTS cannot sample site {site!r}: with initial='stationary', each sequence needs two steps."
    )


def _multiply(matrix: Array, vector: Array) -> Array:
    return jnp.dot(matrix, vector.astype(matrix.dtype), precision="highest").astype(vector.dtype)


def _is_plain(site: Site) -> bool:
    return site["type"] == "sample" and site["scale"] is None


@dataclass(frozen=True)
class MarkovBlock:
    """The names of the sites that it updates and of the one likelihood that reads them."""

    weights: str
    likelihood: str
    hidden: bool
    emissions: str | None
    """None if the emissions' parameters are left to NUTS."""

    @classmethod
    def find(cls, model: BoundModel, name: str, values: Values) -> "MarkovBlock | None":
        """The block for a site of weights, or None if integrating out J would not be valid for the model."""
        trace = model.trace(values)
        prior, packed = trace[name]["fn"], trace[name]["value"]
        readers = [
            other
            for other, site in trace.items()
            if _is_plain(site)
            and not is_latent(site)
            and type(site["fn"]) in (HiddenMarkov, MarkovChain, TransitionCounts)
            if site["fn"].transitions.packed is packed and jnp.shape(site["value"]) == site["fn"].event_shape
        ]
        if len(readers) != 1:
            return None
        block = cls(name, readers[0], type(trace[readers[0]]["fn"]) is HiddenMarkov, None)
        given = trace[block.likelihood]["fn"].transitions
        same_law = (given.edges, given.stationary_start) == (prior.edges, prior.stationary_start)
        if not (same_law and given.given_initial is prior.given_initial and block._read_only_here(model, name, values)):
            return None
        if not block.hidden:
            counts_move = depends_on_argument(lambda values: block._counts(model.trace(values)), values)
            return None if any(jax.tree.leaves(counts_move)) else block
        emissions = trace[block.likelihood]["fn"].emissions
        for other, site in trace.items():
            owns = isinstance(emissions, Emissions) and _is_plain(site) and site["fn"] is emissions.family
            if (
                owns
                and site["value"] is emissions.packed
                and is_latent(site)
                and block._read_only_here(model, other, values)
            ):  # type: ignore[union-attr]
                return cls(name, block.likelihood, True, other)
        return block

    def _read_only_here(self, model: BoundModel, name: str, values: Values) -> bool:
        """Whether the jaxpr proves that a site reaches the density only as the likelihood's chain or emissions."""

        def everything_else(value: Array) -> Any:
            changed = values | {name: value}
            trace = model.trace(changed)
            others = {other: trace[other] for other in trace if other not in (name, self.likelihood)}
            inputs = [trace_terms(others, changed), trace[self.likelihood]["fn"].transitions.given_initial]
            # Of the evidence, the emissions' own site is meant to reach the parameters.
            return inputs, self._evidence(trace)[1 if name == self.weights else 2 :] if self.hidden else None

        return not any(jax.tree.leaves(depends_on_argument(everything_else, values[name])))

    @property
    def owned(self) -> list[str]:
        """The latent sites that NUTS must leave alone."""
        return [self.weights] + [self.emissions] * (self.emissions is not None)  # type: ignore[list-item]

    def _evidence(self, trace: Trace) -> Evidence:
        return trace[self.likelihood]["fn"].evidence(trace[self.likelihood]["value"])

    def _counts(self, trace: Trace) -> Counts:
        return trace[self.likelihood]["fn"].counts(trace[self.likelihood]["value"])

    def starting_values(self, trace: Trace) -> Values:
        """An observed chain starts at its counts.

        Conjugate states start all alike, with every step in the first, so that only splits add to their number.
        """
        edges = trace[self.weights]["fn"].edges
        if not self.hidden:
            return {self.weights: edges.near_counts(self._counts(trace).matrix)}
        if self.emissions is None:
            return {self.weights: jnp.zeros_like(trace[self.weights]["value"])}
        bias = min(STARTING_BIAS, math.log(STARTING_VISITS / trace[self.likelihood]["fn"].sequences.num_steps))
        log_weights = jnp.where(jnp.arange(edges.num_states) > 0, bias, 0)
        packed = jnp.arcsinh(jnp.append(log_weights, log_weights[edges.pairs].sum(0)))
        return {self.weights: packed, self.emissions: jnp.zeros_like(trace[self.emissions]["value"])}

    def starting_terms(self, trace: Trace) -> dict[str, Array]:
        """Cheap terms for the block's sites that are finite if it can start."""
        skipped = {
            self.weights: jnp.log(jnp.asarray(trace[self.weights]["fn"].alpha) * trace[self.weights]["fn"].alpha0)
        }
        if not self.hidden:
            return skipped
        evidence = self._evidence(trace)
        # Conjugate states are all alike here, so one of them tells.
        table = evidence.family.table(evidence.parameters[:1] if self.emissions else evidence.parameters, evidence.data)
        return skipped | {self.likelihood: table.max(0) + evidence.base}

    def num_coordinates(self, trace: Trace) -> int:
        edges = trace[self.weights]["fn"].edges
        return edges.num_states + edges.reversible * (edges.num_states + 1)

    def start(self, trace: Trace) -> tuple[MarkovState, Values]:
        """A state for the first sweep to fill in, and the path that the block owns."""
        prior, likelihood = trace[self.weights]["fn"], trace[self.likelihood]["fn"]
        visits, size = jnp.zeros(prior.num_states), self.num_coordinates(trace)
        state = MarkovState(
            visits, whitening.Typical.of(prior, visits), None if self.hidden else jnp.eye(size, dtype=jnp.float32)
        )
        if self.hidden and prior.stationary_start and min(likelihood.sequences.lengths) == 1:
            _refuse_single_step(self.likelihood)
        if self.hidden:
            return state, {self.likelihood: jnp.zeros(likelihood.sequences.num_steps, jnp.int32)}
        if prior.stationary_start:
            powers = collapsed.exits(prior, self._counts(trace))
            call_if(powers < 0, lambda: _refuse_single_step(self.likelihood))
        return state, {}

    def _move_hidden(
        self, key: PRNGKeyArray, trace: Trace, path: paths.Path, iteration: Int[Array, ""], num_warmup: Int[Array, ""]
    ) -> tuple[Hidden, Bool[Array, ""]]:
        keys, prior, likelihood = jax.random.split(key, 4), trace[self.weights]["fn"], trace[self.likelihood]["fn"]
        evidence = self._evidence(trace) if self.emissions else self._evidence(trace).tabulated()
        (family, parameters, data, _), starts, law = (
            evidence,
            likelihood.sequences.starts(),
            likelihood.transitions.log_law,
        )

        problem = keys[0], law, evidence.tabulate, data, starts
        path, sound = jax.lax.cond(
            iteration % WHOLE_PATH_EVERY == 0,
            lambda: paths.draw_path(*problem),
            lambda: paths.update_path(*problem, path),
        )
        counts = Counts.of_path(path, starts, prior.num_states)
        now = Hidden(path, counts, collapsed.collapse(keys[1], prior, counts, likelihood.transitions), parameters)

        def attempt(number: Int[Array, ""], now: Hidden) -> Hidden:
            complete_key, move_key = jax.random.split(jax.random.fold_in(keys[2], number))
            completed = evidence._replace(data=family.complete(complete_key, now.parameters, data, now.path))
            return split_or_merge(move_key, prior, completed, starts, now, searching)

        searching = iteration < SEARCH_SHARE * num_warmup
        due = jnp.where(searching, SEARCH_ATTEMPTS * (iteration >= SETTLING_SWEEPS), iteration % SPLIT_MERGE_EVERY == 1)
        return jax.lax.fori_loop(0, due, attempt, now), sound

    def open(
        self,
        key: PRNGKeyArray,
        trace: Trace,
        state: MarkovState,
        latents: Values,
        iteration: Int[Array, ""],
        num_warmup: Int[Array, ""],
    ) -> tuple[Opened, Values, Values]:
        """The collapsed state, and any new values of sites and of the path."""
        prior, site, values, own = trace[self.weights]["fn"], trace[self.likelihood], {}, {}
        if self.hidden:
            now, sound = self._move_hidden(key, trace, latents[self.likelihood], iteration, num_warmup)
            counts, point, own = now.counts, now.point, {self.likelihood: now.path}
            values = {self.emissions: now.parameters} if self.emissions else {}
        else:
            counts, sound = self._counts(trace), jnp.array(True)
            collapse_key, stretch_key = jax.random.split(key)
            point = collapsed.collapse(collapse_key, prior, counts, site["fn"].transitions)
            point = stretch_transient(stretch_key, prior, counts, point) if prior.edges.reversible else point

        learning = (iteration < num_warmup) | (iteration == 0)
        typical = whitening.Typical(
            *jnp.where(learning, jnp.stack(whitening.Typical.of(prior, point.log_weights)), jnp.stack(state.typical))
        )
        root = partial(whitening.precision_root, prior, counts, typical)
        if state.unwhitener is None:
            state, unwhiten = MarkovState(counts.visits, typical, None), partial(whitening.unwhiten, root())
        else:
            # The counts never change, so it pays to keep the inverse. Any matrix is valid, so float32 will do.
            stale, kept = learning & (iteration % REWHITEN_EVERY == 0), state.unwhitener
            inverse = jax.lax.cond(
                stale, lambda: whitening.unwhiten(root(), jnp.eye(len(kept))).astype(kept.dtype), lambda: kept
            )
            state, unwhiten = MarkovState(counts.visits, typical, inverse), partial(_multiply, inverse)
        point = point._replace(log_weights=Pooling.of(prior, counts).pool(point.log_weights))
        return Opened(state, counts, point, unwhiten, jnp.log(prior.alpha), sound), values, own

    def moving(self, trace: Trace, opened: Opened) -> Bool[Array, " coordinate"]:
        """Which of the block's coordinates NUTS should move. They start at zero and have unit scale."""
        return whitening.moving(trace[self.weights]["fn"], opened.counts)

    def _point(self, trace: Trace, opened: Opened, coordinates: Float[Array, " coordinate"]) -> tuple[Point, Array]:
        """The point at some coordinates, and the log Jacobian."""
        prior, (log_weights, log_u) = trace[self.weights]["fn"], opened.point
        change = opened.unwhiten(coordinates)
        # The data pin down `alpha · w · w`, so `alpha` moves along that ridge. The shear keeps volume.
        shear = 0 if prior.normalised else (jnp.log(prior.alpha) - opened.log_alpha) / 2
        log_u += change[len(log_weights) :] if prior.edges.reversible else 0
        pooling = Pooling.of(prior, opened.counts)
        log_weights, log_jacobian = pooling.shifted(log_weights, change[: len(log_weights)], opened.counts)
        return Point(log_weights - shear, log_u), log_jacobian

    def terms(
        self, trace: Trace, latents: Values, opened: Opened, coordinates: Float[Array, " coordinate"]
    ) -> dict[str, Array]:
        """The terms of the block's sites, with J and the unused states' emissions integrated out."""
        prior, (point, log_jacobian) = trace[self.weights]["fn"], self._point(trace, opened, coordinates)
        log_prior = collapsed.log_prior(prior, point.log_weights, Pooling.of(prior, opened.counts).multiplicity)
        terms = {
            self.weights: jnp.stack([log_prior + log_jacobian, collapsed.log_likelihood(prior, opened.counts, point)])
        }
        terms[self.likelihood] = self._evidence(trace).along(latents[self.likelihood]) if self.hidden else jnp.zeros(1)
        if self.emissions:
            site, used = trace[self.emissions], opened.counts.visits > 0
            terms[self.emissions] = used * site["fn"].log_prior(jnp.where(used[:, None], site["value"], 0))
        return terms

    def close(
        self, key: PRNGKeyArray, trace: Trace, latents: Values, opened: Opened, coordinates: Float[Array, " coordinate"]
    ) -> Values:
        """New values of the sites that the block owns."""
        keys, prior = jax.random.split(key, 3), trace[self.weights]["fn"]
        point = self._point(trace, opened, coordinates)[0]
        log_weights = Pooling.of(prior, opened.counts).share_out(keys[0], prior, point.log_weights)
        values = {
            self.weights: collapsed.restore(keys[1], prior, opened.counts, point._replace(log_weights=log_weights))
        }
        if self.emissions:
            _, parameters, data, _ = self._evidence(trace)
            values[self.emissions] = trace[self.emissions]["fn"].update(
                keys[2], parameters, data, latents[self.likelihood]
            )
        return values
