"""The models behind `fit_chain` and `fit_hmm`, and their compiled steps."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution
from numpyro.infer import init_to_median

from bdfpjax.fit.arguments import sample_hyperparameters
from bdfpjax.infer.kernel import GibbsNUTS, GibbsNUTSState
from bdfpjax.markov.counts import Counts
from bdfpjax.markov.emissions.base import EmissionPrior, Emissions
from bdfpjax.markov.hidden import HiddenMarkov
from bdfpjax.markov.observed import TransitionCounts
from bdfpjax.markov.priors import HDP, SHGP, TransitionPrior
from bdfpjax.markov.sequences import Sequences
from bdfpjax.markov.transitions import Edges, Transitions

# Sweeps in one compiled call. The call returns every sweep's matrix, so there are fewer for many states.
MAX_CHUNK_SWEEPS, CHUNK_ENTRIES = 25, 1_000_000
NUM_PROBES = 2048
# The mass matrix comes from the counts, so only the start of warm-up would want longer trajectories.
MAX_TREE_DEPTH = 5


class MarkovData(NamedTuple):
    """Everything that can change without a new compilation."""

    y: Array
    """Sequences end to end in working units, or counts of transitions."""
    hyperparameters: dict[str, Distribution | Array]
    """Priors or fixed values."""
    constants: dict[str, Any]
    """Arguments of the emission prior, or of `TransitionCounts`."""
    covariate: Array | None = None


def probe(path: Int[Array, " step"]) -> Int[Array, " probe"]:
    """The states at a few steps, by which draws are matched."""
    return path[:: -(-len(path) // NUM_PROBES)].astype(jnp.int16)


@dataclass(frozen=True)
class MarkovModel:
    """The structure of the model. Equal structures share their compiled code."""

    prior: str
    edges: Edges
    initial: str
    normalised: bool
    num_warmup: int
    family: type[EmissionPrior] | None = None
    """None for an observed chain."""
    family_sizes: tuple[int | None, ...] = ()
    lengths: tuple[int, ...] = ()

    def _transition_prior(self, values: dict[str, Any]) -> TransitionPrior:
        arguments = values["alpha0"], values["alpha"], self.edges.num_states
        shared: dict[str, Any] = {"stickiness": values.get("stickiness", 0.0), "allowed": self.edges.allowed}
        shared |= {"initial": self.initial, "validate_args": False}
        if self.prior == "hdp":
            return HDP(*arguments, **shared)
        return SHGP(*arguments, reversible=self.edges.reversible, normalised=self.normalised, **shared)

    def emission_prior(self, **arguments: Any) -> EmissionPrior:
        family: Any = self.family
        return family(self.edges.num_states, *self.family_sizes, **arguments, validate_args=False)

    def __call__(self, data: MarkovData) -> None:
        """The NumPyro model."""
        values = sample_hyperparameters(data.hyperparameters)
        prior, arguments = self._transition_prior(values), dict(data.constants)
        transitions = prior.unpack(numpyro.sample("weights", prior))
        if self.family is None:
            numpyro.sample("y", TransitionCounts(transitions, **arguments), obs=data.y)
            return
        if "noise_scale" in values:
            # Means then spread as widely as the data do, however small the noise.
            scale = values["noise_scale"]
            arguments |= {"scale": scale, "loc_weight": (scale / arguments.pop("loc_spread")) ** 2}
        family = self.emission_prior(**arguments)
        emissions = Emissions(family, numpyro.sample("emissions", family), data.covariate)
        numpyro.sample("y", HiddenMarkov(transitions, emissions, self.lengths), obs=data.y)

    def transitions(self, weights: Float[Array, "*batch weight"]) -> Transitions:
        """The chain of a draw."""
        return Transitions(weights, None, self.edges, self.initial == "stationary")

    def _kernel(self) -> GibbsNUTS:
        settings: dict[str, Any] = {"init_strategy": init_to_median(num_samples=3), "max_tree_depth": MAX_TREE_DEPTH}
        return GibbsNUTS(self, on_fault="record", **settings).for_warmup(self.num_warmup)

    @partial(jax.jit, static_argnums=0)
    def start(self, key: PRNGKeyArray, data: MarkovData, given: dict[str, Any] | None = None) -> GibbsNUTSState:
        """`given` has transition counts and the sites' unconstrained values, for this many states or fewer."""
        values = dict(given or {})
        if values:
            spare = self.edges.num_states - len(values["counts"])
            values["weights"] = self.edges.near_counts(jnp.pad(values.pop("counts"), (0, spare)))
            values["emissions"] = jnp.pad(values["emissions"], ((0, spare), (0, 0)))
        return self._kernel().init(key, self.num_warmup, values, (data,))

    @property
    def chunk_sweeps(self) -> int:
        return min(max(CHUNK_ENTRIES // self.edges.num_states**2, 1), MAX_CHUNK_SWEEPS)

    def _record(self, state: GibbsNUTSState, data: MarkovData) -> dict[str, Array]:
        record = self._kernel().postprocess_fn((data,), {})(state.z)
        transitions = self.transitions(record["weights"])
        record |= {name: getattr(state, name) for name in ("num_states", "diverging", "unsound")}
        record |= {"log_matrix": transitions.log_matrix}
        record |= {"log_stationary": transitions.log_stationary} if self.edges.reversible else {}
        if self.family is None:
            shapes = self._transition_prior(record).log_shapes(transitions.log_state_weights)
            return record | {"log_initial": transitions.log_initial, "log_shapes": jnp.stack(shapes)}
        path, starts = state.latents["y"], Sequences(self.lengths).starts()
        return record | {
            "counts": Counts.of_path(path, starts, self.edges.num_states).matrix.astype(jnp.float32),
            "used": state.chains["weights"].visits > 0,
            "probed": probe(path),
        }

    def advance(
        self, data: MarkovData, state: GibbsNUTSState, num_sweeps: Int[Array, ""]
    ) -> tuple[GibbsNUTSState, dict[str, Array]]:
        """Up to `chunk_sweeps` sweeps, and a record of each."""

        def sweep(number: Int[Array, ""], carry: tuple[GibbsNUTSState, Any]) -> tuple[GibbsNUTSState, Any]:
            state = self._kernel().sample(carry[0], (data,), {})
            return state, jax.tree.map(lambda rows, row: rows.at[number].set(row), carry[1], self._record(state, data))

        shapes = jax.eval_shape(self._record, state, data)
        blank = jax.tree.map(lambda each: jnp.zeros((self.chunk_sweeps, *each.shape), each.dtype), shapes)
        return jax.lax.fori_loop(0, num_sweeps, sweep, (state, blank))
