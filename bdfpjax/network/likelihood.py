"""The sigmoid-network likelihood."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from bdfpjax.features.allocation import Features
from bdfpjax.network.links import check_links, check_symmetric, log_chance, mirror, to_signs, upper
from bdfpjax.numerics.fusion import materialise

Network = Float[Array, "time node node"]
Weights = Float[Array, "..."]
"""`[slot]` for links within each feature alone, `[slot, slot]` between features too, or `[time, slot, slot]`."""


class _Links(constraints.ParameterFreeConstraint):
    is_discrete = True
    event_dim = 3

    def __call__(self, value: Array) -> Array:
        return ~jnp.isnan(to_signs(value, directed=True)).any((-1, -2, -3))

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)


def feature_logits(features: Features, weights: Weights, directed: bool) -> Network:
    """`z_tiᵀ W_t z_tj`."""
    if weights.ndim == 1:
        members = features.members.astype(weights.dtype)
        return jnp.matmul((features.alive.T * weights)[:, None] * members.T, members, precision="highest")
    held = features.allocation()
    return jnp.matmul(jnp.matmul(held, mirror(weights, directed), precision="highest"), held.mT, precision="highest")


def weights_in_use(features: Features, ndim: int, directed: bool) -> Bool[Array, "..."]:
    """The weights that some pair of nodes reads."""
    has_pair = features.sizes > 1
    if ndim == 1:
        return has_pair
    together = features.alive.T[:, :, None] & features.alive.T[:, None]
    together &= has_pair | ~jnp.eye(features.capacity, dtype=bool)
    together &= directed | upper(features.capacity, diagonal=True)
    return together if ndim == 3 else together.any(0)


class NetworkLikelihood(Distribution):
    """What the exact and the marginalised likelihoods share."""

    pytree_aux_fields = ("directed",)
    support = _Links()

    def __init__(self, features: Features, offset: ArrayLike, directed: bool, validate_args: bool | None) -> None:
        if not isinstance(features, Features) or features.packed.ndim != 2 or features.num_objects < 2:
            raise ValueError("features must be one allocation of two or more nodes, from prior.unpack(value).")
        self.features, self.offset, self.directed = features, offset, bool(directed)
        shape, given = (features.num_times, features.num_objects, features.num_objects), jnp.shape(offset)
        if len(given) not in (0, 2, 3) or any(a not in (1, b) for a, b in zip(given[::-1], shape[::-1], strict=False)):
            raise ValueError(
                f"offset has shape {given}, but must be a number or broadcast to [time, node, node] = {shape}. "
                "For one value at each time, use offset[:, None, None]."
            )
        super().__init__((), shape, validate_args=validate_args)

    def signs(self, value: Float[ArrayLike, "*batch time node node"]) -> Float[Array, "*batch time node node"]:
        """The data as in `to_signs`, checked if they are not traced."""
        if jnp.shape(value)[-3:] != self.event_shape:
            raise ValueError(f"Expected y[time, node, node] of shape {self.event_shape}, not {jnp.shape(value)}.")
        if not isinstance(value, jax.core.Tracer):
            check_links("y", np.asarray(value))
            if not self.directed:
                check_symmetric("y", np.asarray(value))
        return to_signs(value, self.directed)

    def _draw(self, key: PRNGKeyArray, logits: Float[Array, "*batch time node node"]) -> Array:
        links = mirror(jax.random.bernoulli(key, jax.nn.sigmoid(logits)), self.directed)
        return (links & ~jnp.eye(links.shape[-1], dtype=bool)).astype(float)


class SigmoidNetwork(NetworkLikelihood):
    """`y[time, i, j] ~ Bernoulli(sigmoid(z_tiᵀ W_t z_tj + offset))`, the paper's network model.

    NaN is a missing pair, so a node that is absent has a row and a column of NaN. The diagonal is ignored.
    If `weights` is the value of a `Normal` site that nothing else reads, `GibbsNUTS` integrates them out in its moves.

    Parameters
    ----------
    features
        The allocation, from `prior.unpack`. Its objects are the nodes.
    weights
        `weights[slot]` for links within each feature alone; `weights[slot, slot]` for links between features too;
        or `weights[time, slot, slot]`.
    offset
        Anything that broadcasts to `y`: a bias, node effects, covariates. Where a pair is ignored, it can be NaN.
    directed
        If False, each unordered pair counts once, `y` must be symmetric wherever both its entries are observed,
        and only the upper triangles of `weights` and `offset` are read.
    """

    arg_constraints: ClassVar = {"weights": constraints.real, "offset": constraints.dependent}
    pytree_data_fields = (*arg_constraints, "features")

    def __init__(
        self,
        features: Features,
        weights: Float[ArrayLike, "..."],
        offset: Float[ArrayLike, "*#pair"] = 0.0,
        *,
        directed: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        self.weights = weights
        super().__init__(features, offset, directed, validate_args)
        full = features.num_times, features.capacity, features.capacity
        if jnp.shape(weights) not in (full, full[1:], full[2:]):
            raise ValueError(f"weights must have shape {full[2:]}, {full[1:]} or {full}, not {jnp.shape(weights)}.")

    def unmirrored_logits(self) -> Network:
        """`logits`, for code that reads only an undirected network's upper triangle."""
        return feature_logits(self.features, jnp.asarray(self.weights, float), self.directed) + self.offset

    @property
    def logits(self) -> Network:
        """The log odds of each link."""
        return mirror(self.unmirrored_logits(), self.directed)

    @property
    def mean(self) -> Network:
        """The probability of each link; zero on the diagonal."""
        return jax.nn.sigmoid(self.logits) * (1 - jnp.eye(self.features.num_objects))

    def terms(self, value: Float[ArrayLike, "*batch time node node"]) -> Float[Array, "*batch time node"]:
        """Terms that sum to `log_prob`, small enough for float32 to follow their changes."""
        return log_chance(materialise(self.signs(value)), self.unmirrored_logits()).sum(-1)

    def log_prob(self, value: Float[ArrayLike, "*batch time node node"]) -> Float[Array, "*batch"]:
        """The exact log probability of the observed pairs."""
        return self.terms(value).sum((-1, -2))

    def pointwise(self, key: PRNGKeyArray, value: Float[ArrayLike, "time node node"]) -> tuple[Network, Network]:
        """Each observed pair's log probability, with NaN elsewhere and below an undirected diagonal; and a draw."""
        signs = self.signs(value)
        return jnp.where(signs == 0, jnp.nan, log_chance(signs, self.logits)), self.sample(key)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "... time node node"]:
        """Networks of zeros and ones."""
        return self._draw(key, jnp.broadcast_to(self.logits, (*sample_shape, *self.event_shape)))
