"""The linear-Gaussian likelihood, with its loadings integrated out."""

from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from bdfpjax.features.allocation import Features
from bdfpjax.numerics.fusion import leading_sum
from bdfpjax.numerics.hardware import map_matrices, uses_gpu_algorithms

LOG_2PI = float(np.log(2 * np.pi))
MIN_LOOPED_ROW = 1000


def objects_last(array: Float[Array, "... object variable"]) -> Float[Array, "... variable object"]:
    """Swap to or from the working layout, in which the long axis is the one that vectorises."""
    return jnp.swapaxes(array, -1, -2)


def running_sum(array: Float[Array, "time ..."]) -> Float[Array, "boundary ..."]:
    """Sums over time from the start, beginning with zero: a span's sum is then one difference."""
    # XLA's own cumulative sum is ten times slower on CPU than either of these.
    if array[0].size < MIN_LOOPED_ROW or uses_gpu_algorithms():
        return jax.lax.associative_scan(jnp.add, jnp.concatenate([jnp.zeros_like(array[:1]), array]))

    def add(total: Array, time: Array) -> tuple[Array, Array]:
        return total + array.at[time].get(mode="clip"), total

    return jax.lax.scan(add, jnp.zeros_like(array[0]), jnp.arange(len(array) + 1))[1]


def rounding_share(like: Array) -> float:
    """A bound on the relative rounding error of a precision.

    Adding it keeps a precision positive when a feature is, to that accuracy, the sum of others or of the levels.
    """
    return 32 * float(jnp.finfo(like.dtype).eps)


class PanelNoise(NamedTuple):
    """The precision of a panel's noise and levels together. Missing entries have no weight."""

    weight: Float[Array, "time variable object"]
    running_weight: Float[Array, "boundary variable object"]
    level_variance: Float[Array, "variable object"]
    """The variance of each level given the data and everything else."""

    def span_weight(self, start: Int[Array, ""], stop: Int[Array, ""]) -> Float[Array, "variable object"]:
        """The weight between two boundaries."""
        return self.running_weight[stop] - self.running_weight[start]

    def level_mean(self, residual: Float[Array, "time variable object"]) -> Float[Array, "variable object"]:
        """The mean of each level given a residual."""
        return self.level_variance * leading_sum(self.weight * residual)

    def weigh(self, residual: Float[Array, "time variable object"]) -> Float[Array, "time variable object"]:
        """The precision times a residual."""
        return self.weight * (residual - self.level_mean(residual))

    def project(
        self, features: Features, residual: Float[Array, "time variable object"]
    ) -> Float[Array, "variable slot"]:
        """Zᵀ · precision · residual."""
        members, alive = features.members.astype(residual.dtype), features.alive.astype(residual.dtype)
        in_span = jnp.tensordot(alive, self.weigh(residual), 1, precision="highest")
        return jnp.einsum("kdn,kn->dk", in_span, members, precision="highest")

    def gram(self, features: Features) -> Float[Array, "variable slot slot"]:
        """Zᵀ · precision · Z, from the weight that accrues between the ends of two spans' overlap."""
        members = features.members.astype(self.weight.dtype)
        start, stop = features.start, features.stop
        at_ends = members[:, None, :] * self.running_weight[jnp.stack([start, stop])]
        at_start, at_stop = jnp.einsum("ekdn,ln->edkl", at_ends, members, precision="highest")
        shared = jnp.where(stop[:, None] <= stop, at_stop, objects_last(at_stop))
        shared -= jnp.where(start[:, None] >= start, at_start, objects_last(at_start))
        overlap = (start[:, None] < stop) & (start < stop[:, None])
        in_span = at_ends[1] - at_ends[0]
        absorbed = jnp.einsum("kdn,ldn->dkl", in_span * self.level_variance, in_span, precision="highest")
        return shared * (overlap + rounding_share(shared) * jnp.eye(len(start))) - absorbed


def solve_loadings(
    features: Features,
    noise: PanelNoise,
    residual: Float[Array, "time variable object"],
    scale: Float[Array, " variable"],
    normals: Float[Array, "variable slot"],
) -> tuple[Float[Array, "slot variable"], Float[Array, ""]]:
    """The loadings that explain `residual`: a posterior draw if `normals` are standard normal, the mean if zero.

    Also the log of the factor by which the data shrink the loadings' volume.
    """

    def solve(system: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        precision, projection, normals = system
        cholesky = jnp.linalg.cholesky(precision)
        whitened = solve_triangular(cholesky, projection, lower=True) + normals
        return solve_triangular(cholesky, whitened, lower=True, trans=1), jnp.log(jnp.diag(cholesky)).sum()

    precision = jnp.eye(features.capacity) + scale[:, None, None] ** 2 * noise.gram(features)
    loadings, log_shrinkage = map_matrices(
        solve, (precision, scale[:, None] * noise.project(features, residual), normals)
    )
    return loadings.T * scale, log_shrinkage.sum()


class _RealOrMissing(constraints.ParameterFreeConstraint):
    event_dim = 3

    def __call__(self, value: Array) -> Array:
        return ~jnp.isinf(value).any((-1, -2, -3))

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)


class LinearGaussian(Distribution):
    """`y[time, object, variable] = mean + level + allocation @ loadings + noise` (the paper's equation 15).

    The loadings and levels are Gaussian and integrated out. NaN entries of `y` are missing.
    The distribution has no batch axes: use `jax.vmap` to score many allocations.

    Parameters
    ----------
    features
        The allocation, from `prior.unpack`.
    noise_scale
        The noise's standard deviation: a number, one for each variable, or any array that broadcasts to `y`.
    loading_scale
        The loadings' standard deviation: a number or one for each variable.
    mean
        Anything that broadcasts to `y`.
    level_scale
        The standard deviation of a constant level for each object and variable. Zero leaves levels out.
    num_variables
        The length of `y`'s last axis. It is needed only to draw `y` when no parameter has that axis.
    """

    arg_constraints: ClassVar = {
        "noise_scale": constraints.positive,
        "loading_scale": constraints.positive,
        "loc": constraints.real,
        "level_scale": constraints.nonnegative,
    }
    pytree_data_fields = (*arg_constraints, "features")
    support = _RealOrMissing()

    def __init__(
        self,
        features: Features,
        noise_scale: Float[ArrayLike, "*#entry"],
        loading_scale: Float[ArrayLike, "*#variable"] = 1.0,
        *,
        mean: Float[ArrayLike, "*#entry"] = 0.0,
        level_scale: Float[ArrayLike, "*#series"] = 0.0,
        num_variables: int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(features, Features) or features.packed.ndim != 2:
            raise ValueError("features must be one allocation, from prior.unpack(value).")
        self.features, self.loc = features, mean
        self.noise_scale, self.loading_scale, self.level_scale = noise_scale, loading_scale, level_scale
        shape = (features.num_times, features.num_objects, num_variables or 1)
        given = [(noise_scale, 3), (loading_scale, 1), (mean, 3), (level_scale, 2)]
        for name, (value, rank) in zip(["noise_scale", "loading_scale", "mean", "level_scale"], given, strict=True):
            own = (1,) * (3 - jnp.ndim(value)) + jnp.shape(value)
            shape = (*shape[:2], own[-1] if shape[2] == 1 else shape[2])
            if jnp.ndim(value) > rank or any(a not in (1, b) for a, b in zip(own, shape, strict=True)):
                raise ValueError(f"{name} has shape {jnp.shape(value)}, which does not fit {shape[-rank:]}.")
        super().__init__((), shape, validate_args=validate_args)

    def _working(self, parameter: ArrayLike) -> Float[Array, "#time #variable #object"]:
        return objects_last(jnp.array(parameter, float, ndmin=3))

    def centre(
        self, value: Float[ArrayLike, "time object variable"]
    ) -> tuple[Float[Array, "time variable object"], Float[Array, "time variable object"]]:
        """The data less the mean (zero where missing) and the 0/1 mask of what is observed, objects last."""
        shape = jnp.shape(value)
        if len(shape) != 3 or shape[:2] != self.event_shape[:2] or self.event_shape[2] not in (1, shape[2]):
            raise ValueError(f"Expected y[time, object, variable] of shape {self.event_shape}, not {shape}.")
        # Data often arrive as constants, which XLA would spend minutes folding.
        data = self._working(jax.lax.optimization_barrier(jnp.asarray(value, float)))
        observed = ~jnp.isnan(data)
        return (jnp.where(observed, data, 0) - self._working(self.loc)) * observed, observed.astype(float)

    def noise(self, observed: Float[Array, "time variable object"]) -> PanelNoise:
        """The precision of everything that the features do not explain."""
        weight = observed * self._working(self.noise_scale) ** -2
        running_weight = running_sum(weight)
        prior_variance = self._working(self.level_scale)[0] ** 2
        return PanelNoise(weight, running_weight, prior_variance / (1 + prior_variance * running_weight[-1]))

    def loading_scales(self, num_variables: int) -> Float[Array, " variable"]:
        """`loading_scale` for each variable."""
        return jnp.broadcast_to(jnp.asarray(self.loading_scale, float), (num_variables,))

    def joint_terms(
        self, value: Float[ArrayLike, "time object variable"], loadings: Float[Array, "slot variable"]
    ) -> Float[Array, " term"]:
        """Terms that sum to the log density of the data and the filled slots' loadings.

        The sums over time come before the scales wherever they can, so that they can be hoisted out of NUTS.
        """
        centred, observed = self.centre(value)
        residual = (centred - objects_last(self.features.combine(loadings))) * observed
        variance = self._working(self.noise_scale) ** 2

        def over_time(array: Array, factor: Array) -> Array:
            return leading_sum(array) * factor[0] if len(factor) == 1 else leading_sum(array * factor)

        # Squares are taken about each series' mean: about zero, a large level would swamp them.
        offset = leading_sum(residual) / jnp.maximum(leading_sum(observed), 1)
        deviation = (residual - offset) * observed
        weight, drift = over_time(observed, 1 / variance), over_time(deviation, 1 / variance)
        level_variance = self._working(self.level_scale)[0] ** 2
        inflation = 1 + level_variance * weight
        squares = over_time(deviation**2, 1 / variance)
        squares += (offset * (offset * weight + 2 * drift) - level_variance * drift**2) / inflation
        data_terms = squares + jnp.log(inflation) + over_time(observed, jnp.log(variance) + LOG_2PI)

        scale = self.loading_scales(loadings.shape[1])
        squares = (self.features.filled[:, None] * loadings**2).sum(0)
        loading_terms = squares / scale**2 + self.features.num_features * (2 * jnp.log(scale) + LOG_2PI)
        return -0.5 * jnp.concatenate([data_terms.ravel(), loading_terms])

    def _solve(self, value: Float[ArrayLike, "time object variable"], key: PRNGKeyArray | None) -> tuple[Array, Array]:
        centred, observed = self.centre(value)
        shape = centred.shape[1], self.features.capacity
        normals = jnp.zeros(shape) if key is None else jax.random.normal(key, shape)
        return solve_loadings(self.features, self.noise(observed), centred, self.loading_scales(shape[0]), normals)

    @partial(jax.jit, inline=True)
    def log_prob(self, value: Float[ArrayLike, "*batch time object variable"]) -> Float[Array, "*batch"]:
        """The exact log density of the observed entries."""
        if jnp.ndim(value) > 3:
            return jax.vmap(self.log_prob)(value)
        # The joint density at the loadings' mode, over their posterior density there.
        mode, log_shrinkage = self._solve(value, None)
        log_volume = self.features.num_features * (jnp.log(self.loading_scales(mode.shape[1])) + LOG_2PI / 2).sum()
        return self.joint_terms(value, mode).sum() + log_volume - log_shrinkage

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "..."]:
        """Panels with loadings and levels from their priors. To condition on data, use `sample_posterior`."""
        loading_key, level_key, noise_key = jax.random.split(key, 3)
        _, num_objects, num_variables = self.event_shape
        loadings = jax.random.normal(loading_key, (*sample_shape, self.features.capacity, num_variables))
        levels = jax.random.normal(level_key, (*sample_shape, 1, num_objects, num_variables))
        noise = jax.random.normal(noise_key, (*sample_shape, *self.event_shape))
        signal = self.features.combine(self.loading_scales(num_variables) * loadings)
        return self.loc + signal + self.level_scale * levels + self.noise_scale * noise

    def sample_posterior(
        self, key: PRNGKeyArray, value: Float[ArrayLike, "time object variable"]
    ) -> tuple[Float[Array, "slot variable"], Float[Array, "time object variable"]]:
        """Given data, a draw of the loadings and of the noise-free panel, missing entries included."""
        loading_key, level_key = jax.random.split(key)
        loadings, _ = self._solve(value, loading_key)
        signal = self.features.combine(loadings)
        centred, observed = self.centre(value)
        noise = self.noise(observed)
        levels = jnp.sqrt(noise.level_variance) * jax.random.normal(level_key, centred.shape[1:])
        levels += noise.level_mean(centred - objects_last(signal))
        return loadings, self.loc + signal + levels.T

    def pointwise(
        self, key: PRNGKeyArray, value: Float[ArrayLike, "time object variable"]
    ) -> tuple[Float[Array, "time object variable"], Float[Array, "time object variable"]]:
        """Each entry's log density given all the others, or NaN if it is missing; and a fresh measurement of it.

        The loadings and levels stay integrated out, so this is exact leave-one-out given the allocation.
        """
        centred, observed = self.centre(value)
        noise, scale = self.noise(observed), self.loading_scales(centred.shape[1])
        members, alive = self.features.members.T.astype(float), self.features.alive.T.astype(float)

        def signal_variance(each: tuple[Array, ...]) -> Float[Array, "time object"]:
            gram, scale, weight, level_variance = each
            # What a loading adds to an entry, less what the entry's level gives back.
            returned = level_variance[:, None] * jnp.matmul(weight.T, alive, precision="highest")
            design = (scale * members * (alive[:, None] - returned)).reshape(-1, len(gram))
            whitened = solve_triangular(jnp.linalg.cholesky(jnp.eye(len(gram)) + scale**2 * gram), design.T, lower=True)
            return level_variance + (whitened**2).sum(0).reshape(weight.shape)

        by_variable = noise.gram(self.features), scale, noise.weight.swapaxes(0, 1), noise.level_variance
        leverage = noise.weight * jax.lax.map(signal_variance, by_variable).swapaxes(0, 1)
        precision = noise.weight * jnp.maximum(1 - leverage, rounding_share(leverage))
        slope = noise.weigh(centred - objects_last(self.features.combine(self._solve(value, None)[0])))
        terms = jnp.where(observed > 0, (jnp.log(precision) - slope**2 / precision - LOG_2PI) / 2, jnp.nan)
        signal_key, noise_key = jax.random.split(key)
        fresh = self.noise_scale * jax.random.normal(noise_key, jnp.shape(value))
        return objects_last(terms), fresh + self.sample_posterior(signal_key, value)[1]
