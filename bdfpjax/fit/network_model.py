"""The model behind `fit_network`, and the compiled step of a sweep over it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray
from numpyro.distributions import Distribution, MultivariateNormal, Normal

from bdfpjax.features.allocation import Features
from bdfpjax.fit.feature_model import FeatureModel, relative_gaps
from bdfpjax.infer.kernel import GibbsNUTSState
from bdfpjax.infer.model import BoundModel, Values, total_change
from bdfpjax.network.likelihood import Network, SigmoidNetwork
from bdfpjax.network.links import to_pairs
from bdfpjax.network.ties import PART_SIGNS, Ties, update_ties
from bdfpjax.numerics.draws import accepts, to_choice, uniform_arrays
from bdfpjax.numerics.drift import colouring, correlations
from bdfpjax.numerics.keys import fast_key

# Each part's scale: the one that both directions of a pair share, and in a directed network the one that they do not.
SOCIABILITY_SCALES, TIE_SCALES = ("sociability_scale", "direction_scale"), ("tie_scale", "one_way_tie_scale")


class NetworkData(NamedTuple):
    """Everything that can change without a new compilation."""

    y: Network
    times: Float[Array, " time"]
    typical_gap: Float[Array, ""]
    hyperparameters: dict[str, Distribution | Array]
    guesses: dict[str, Array]

    def colouring(self, timescale: Float[Array, ""]) -> Float[Array, "time time"]:
        return colouring(correlations(jnp.log(timescale / self.typical_gap), relative_gaps(self)))


class NetworkState(NamedTuple):
    kernel: GibbsNUTSState
    ties: Ties | None
    key: PRNGKeyArray


def node_logits(sociability: Float[ArrayLike, "part time node"], scales: Any) -> Float[Any, "time node node"]:
    """What the nodes' own effects add. They are centred, so that they do not compete with the bias."""
    centred: Any = sociability - sociability.mean(-1, keepdims=True)  # type: ignore[union-attr]
    sending, receiving = (
        sum(sign * scale * part for sign, scale, part in zip(signs, scales, centred, strict=False))
        for signs in PART_SIGNS.T.tolist()
    )
    return sending[:, :, None] + receiving[:, None]  # type: ignore[index]


def complement_group(key: PRNGKeyArray, model: BoundModel, values: Values) -> Values:
    """A Metropolis-Hastings move that gives a group all the other nodes instead, and leaves every logit as it was.

    Since `s_i s_j = (1 - s_i)(1 - s_j) + s_i + s_j - 1`, sociability and the bias can make up the difference.
    Only the priors tell the two apart, and no path of small changes leads from one to the other.
    """
    trace = model.trace(values)
    features, site = trace["y"]["fn"].features, {name: each["value"] for name, each in trace.items()}
    for_slot, for_decision = uniform_arrays(key, (features.capacity,), ())
    slots = to_choice(for_slot, jnp.log(features.filled * 1.0))[None]
    old = features.take(slots)
    new = Features.from_spans(old.start, old.stop, ~old.members, old.num_times)
    height, share = site["weights"][slots] * old.alive[0], old.members.mean()
    spread = site["sociability_scale"] * model.args[0].colouring(site["sociability_timescale"])
    change = jnp.outer(solve_triangular(spread, height, lower=True), old.members[0] - share)
    proposed = values | {
        "features": features.put(slots, new).packed,
        "steps": values["steps"].at[0].add(change),
        "levels": values["levels"] + height * (2 * share - 1),
    }
    after, before = model.terms(proposed), model.terms(values)
    log_ratio = total_change({name: after[name] for name in ("features", "steps", "levels")}, before)
    return jax.tree.map(partial(jnp.where, new.filled[0] & accepts(for_decision, log_ratio)), proposed, values)


@dataclass(frozen=True)
class NetworkModel(FeatureModel):
    directed: bool
    weight_axes: int
    background: bool
    """Whether there is a bias for each time, with sociability and ties."""
    # Each step passes over every pair, and the features move between trajectories anyway.
    max_tree_depth: ClassVar[int] = 4

    @property
    def num_parts(self) -> int:
        return 1 + self.directed

    def weight_prior(self, values: dict[str, Any], size: int) -> tuple[Any, Any]:
        """The mean and scale of the weights of that many features."""
        loc, scale = values["weight_loc"], values["weight_scale"]
        if "between_scale" not in values:
            return loc, scale
        return loc * np.eye(size), scale * np.eye(size) + values["between_scale"] * (1 - np.eye(size))

    def _background(self, values: dict[str, Array], data: NetworkData, tie_patterns: Array) -> Network:
        num_times, num_nodes, _ = data.y.shape
        # The data fix each time's bias closely and each node's effect loosely, so only the latter is standardised.
        spread = values["bias_drift"] * data.colouring(values["bias_timescale"])
        levels = numpyro.sample("levels", MultivariateNormal(values["bias"], scale_tril=spread, validate_args=False))
        steps = numpyro.sample("steps", Normal().expand((self.num_parts, num_times, num_nodes)).to_event(3))
        sociability = jnp.matmul(data.colouring(values["sociability_timescale"]), steps, precision="highest")
        numpyro.deterministic("sociability", sociability)
        return self.offset(values, levels, sociability, tie_patterns)

    def offset(self, values: dict[str, Any], levels: Array, sociability: Array, tie_patterns: Array) -> Network:
        """The logits without the features."""
        nodes = node_logits(sociability, [values[name] for name in SOCIABILITY_SCALES[: self.num_parts]])
        tie_scales = jnp.stack([values[name] for name in TIE_SCALES[: self.num_parts]])
        return levels[:, None, None] + nodes + jnp.tensordot(tie_scales, tie_patterns, 1, precision="highest")

    def __call__(self, data: NetworkData, tie_patterns: Float[Array, "part time node node"] | None) -> None:  # type: ignore[override]
        """The NumPyro model, given the ties, which have an update of their own."""
        values, features = self.sample_features(data, data.y.shape[1])
        shape = (len(data.y), self.capacity, self.capacity)[-self.weight_axes :]
        weights = numpyro.sample("weights", Normal(*self.weight_prior(values, self.capacity)).expand(shape).to_event())
        offset = values["bias"] if tie_patterns is None else self._background(values, data, tie_patterns)
        numpyro.sample("y", SigmoidNetwork(features, weights, offset, directed=self.directed), obs=data.y)

    @partial(jax.jit, static_argnums=0)
    def start(self, key: PRNGKeyArray, data: NetworkData) -> NetworkState:
        """No features or ties, and a bias that fits the density."""
        key, own_key = jax.random.split(key)
        if not self.background:
            return NetworkState(self.start_kernel(key, data, None), None, fast_key(own_key))
        ties, levels = (
            Ties.blank(len(data.y), data.y.shape[1], self.directed),
            jnp.full(len(data.y), data.guesses["bias"]),
        )
        kernel = self.start_kernel(key, data, ties.patterns(data.y.shape[1]), levels=levels)
        return NetworkState(kernel, ties, fast_key(own_key))

    def sweep(
        self, data: NetworkData, state: NetworkState, with_ties: Bool[ArrayLike, ""]
    ) -> tuple[NetworkState, dict[str, Array], Float[Array, "side time pair"]]:
        """The new state, its sites' values and statistics, and the link probabilities from before the ties moved."""
        arguments = data, None if state.ties is None else state.ties.patterns(data.y.shape[1])
        (next_key, key, flip_key), kernel, ties = jax.random.split(state.key, 3), state.kernel, state.ties
        if self.background and self.weight_axes == 1:
            kernel = kernel._replace(z=complement_group(flip_key, BoundModel(self, arguments, {}), kernel.z))
        kernel, values = self.sweep_kernel(kernel, *arguments)
        likelihood = BoundModel(self, arguments, {}).trace(kernel.z)["y"]["fn"]
        logits = likelihood.unmirrored_logits()
        if ties is not None:
            names = TIE_SCALES[: self.num_parts]
            scales = jnp.stack([values[name] for name in names])
            update = partial(update_ties, key, ties, scales, likelihood.signs(data.y), logits, relative_gaps(data))
            ties, scales = jax.lax.cond(with_ties, update, lambda: (state.ties, scales))
            kernel = kernel._replace(z=kernel.z | dict(zip(names, jnp.log(scales), strict=True)))
            values |= dict(zip(names, scales, strict=True))
            values["tie_timescale"] = jnp.exp(ties.log_timescale[0]) * data.typical_gap
        return NetworkState(kernel, ties, next_key), values, jax.nn.sigmoid(to_pairs(logits, self.directed))
