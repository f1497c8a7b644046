"""The sigmoid-network likelihood with its weights integrated out approximately."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro.distributions import constraints

from bdfpjax.features.allocation import Features
from bdfpjax.network.likelihood import Network, NetworkLikelihood, SigmoidNetwork, Weights, feature_logits
from bdfpjax.network.links import log_chance, upper
from bdfpjax.numerics.hardware import map_matrices

FORMS = ("within", "shared", "independent")
MAX_NEWTON_STEPS, TOLERANCE, MAX_HALVINGS = 100, 1e-6, 30
# The curvature has `capacity**4` entries, and its factorisation costs `capacity**6`.
MAX_INTERACTING_CAPACITY = 64


class LaplaceSigmoidNetwork(NetworkLikelihood):
    """`SigmoidNetwork` with independent normal weights integrated out by Laplace's method. **It is approximate.**

    Use it to compare allocations, or to fit an offset and the weights' prior under plain NUTS or SVI given an
    allocation. Its error falls as each weight's number of observed pairs grows. For exact draws use `SigmoidNetwork`.

    Parameters
    ----------
    features, offset, directed
        As for `SigmoidNetwork`.
    weight_loc, weight_scale
        The mean and standard deviation of every weight.
    weights
        `"within"` for `weights[slot]`, `"shared"` for `weights[slot, slot]`, or the paper's `"independent"`, for
        `weights[time, slot, slot]`.
    """

    arg_constraints: ClassVar = {
        "weight_loc": constraints.real,
        "weight_scale": constraints.positive,
        "offset": constraints.dependent,
    }
    pytree_data_fields = (*arg_constraints, "features")
    pytree_aux_fields = ("form",)

    def __init__(
        self,
        features: Features,
        weight_loc: Float[ArrayLike, ""] = 0.0,
        weight_scale: Float[ArrayLike, ""] = 1.0,
        offset: Float[ArrayLike, "*#pair"] = 0.0,
        *,
        weights: str = "shared",
        directed: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        if weights not in FORMS or jnp.ndim(weight_loc) or jnp.ndim(weight_scale):
            raise ValueError(f"weights must be one of {FORMS}, and weight_loc and weight_scale single numbers.")
        self.weight_loc, self.weight_scale, self.form = weight_loc, weight_scale, weights
        super().__init__(features, offset, directed, validate_args)
        if weights != "within" and features.capacity > MAX_INTERACTING_CAPACITY:
            raise ValueError(f"weights={weights!r} needs a capacity of at most {MAX_INTERACTING_CAPACITY}.")

    @property
    def _shape(self) -> tuple[int, ...]:
        full = self.features.num_times, self.features.capacity, self.features.capacity
        return full[2 - FORMS.index(self.form) :]

    def _weights(self, standard: Array) -> Weights:
        return standard.reshape(self._shape) * self.weight_scale + self.weight_loc

    def _logits(self, standard: Array) -> Network:
        return feature_logits(self.features, self._weights(standard), self.directed) + self.offset

    def _factor(self, curvature: Network) -> Float[Array, "#time weight weight"]:
        """The Cholesky factor of the standardised weights' precision, from QᵀΩQ with `Q[n, (k, l)] = z_nk · z_nl`."""
        held, size = self.features.allocation(), self.features.capacity
        products = held[..., None] * held[..., None, :]
        if self.form == "within":
            gram = jnp.einsum("tikm,tij,tjkm->km", products, curvature, products, precision="highest")[None]
        else:
            times = "t" if self.form == "independent" else ""
            gram = jnp.einsum(f"tikm,tij,tjln->{times}klmn", products, curvature, products, precision="highest")
            for _ in range(0 if self.directed else 2):  # each weight of the upper triangle stands for its mirror too
                folded = jnp.where(upper(size), gram + gram.mT, gram * jnp.eye(size))
                gram = jnp.moveaxis(folded, (-2, -1), (-4, -3))
            gram = gram.reshape(-1, size**2, size**2)
        return map_matrices(jnp.linalg.cholesky, jnp.eye(gram.shape[-1]) + self.weight_scale**2 * gram)

    @jax.jit
    def _approximate(self, signs: Network) -> tuple[Float[Array, ""], Array, Array]:
        """The log probability, the standardised weights' mode, and the Cholesky factor of their precision."""

        def log_joint(likelihood: LaplaceSigmoidNetwork, standard: Array) -> Array:
            return log_chance(signs, likelihood._logits(standard)).sum() - (standard**2).sum() / 2

        def newton(likelihood: LaplaceSigmoidNetwork, standard: Array) -> tuple[Array, Array, Array]:
            """The step, the gain that it promises, and the Cholesky factor."""
            logits, slope = (
                jnp.where(signs == 0, 0, likelihood._logits(standard)),
                jax.grad(log_joint, 1)(likelihood, standard),
            )
            factor = likelihood._factor(jnp.where(signs == 0, 0, jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits)))
            step = map_matrices(lambda each: cho_solve((each[0], True), each[1]), (factor, slope))
            return step, (step * slope).sum() / 2, factor

        def climb(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            number, standard, _ = carry
            (step, gain, _), before = newton(fixed, standard), log_joint(fixed, standard)

            def overshoots(halvings: Array) -> Array:
                worse = ~(log_joint(fixed, standard + step / 2.0**halvings) >= before)
                return worse & (gain > 0.1) & (halvings < MAX_HALVINGS)

            return (
                number + 1,
                standard + step / 2.0 ** jax.lax.while_loop(overshoots, lambda n: n + 1, jnp.array(0)),
                gain,
            )

        fixed, num_blocks = jax.lax.stop_gradient(self), self._shape[0] if self.form == "independent" else 1
        start = jnp.array(0), jnp.zeros(self._shape).reshape(num_blocks, -1), jnp.array(jnp.inf, float)
        mode = jax.lax.while_loop(lambda c: (c[0] < MAX_NEWTON_STEPS) & (c[2] > TOLERANCE), climb, start)[1]
        # One more step from the mode carries its derivative.
        mode += newton(self, mode)[0]
        factor = newton(self, mode)[2]
        return log_joint(self, mode) - jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(), mode, factor

    def log_prob(self, value: Float[ArrayLike, "*batch time node node"]) -> Float[Array, "*batch"]:
        """The approximate log probability of the observed pairs."""
        signs = self.signs(value)
        return jax.lax.map(self._approximate, signs.reshape(-1, *self.event_shape))[0].reshape(signs.shape[:-3])

    def pointwise(self, key: PRNGKeyArray, value: Float[ArrayLike, "time node node"]) -> tuple[Network, Network]:
        """As for `SigmoidNetwork`, with weights drawn from their approximate posterior."""
        (_, mode, factor), (weight_key, key) = self._approximate(self.signs(value)), jax.random.split(key)
        normals = jax.random.normal(weight_key, mode.shape)
        mode += map_matrices(lambda each: solve_triangular(each[0], each[1], lower=True, trans=1), (factor, normals))
        return SigmoidNetwork(self.features, self._weights(mode), self.offset, directed=self.directed).pointwise(
            key, value
        )

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "... time node node"]:
        """Exact draws, with weights from their prior."""
        weight_key, link_key = jax.random.split(key)
        standard = jax.random.normal(weight_key, (*sample_shape, *self._shape)).reshape(-1, *self._shape)
        return self._draw(link_key, jax.vmap(self._logits)(standard).reshape(*sample_shape, *self.event_shape))
