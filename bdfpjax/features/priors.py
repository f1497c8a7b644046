"""The BDFP, BEP and IBP as NumPyro distributions."""

import math
import warnings
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes

from bdfpjax.features.allocation import WORD_BITS, Features, num_words, pack_members, pack_rows
from bdfpjax.features.intensity import Intensity
from bdfpjax.numerics.alarms import call_if
from bdfpjax.numerics.draws import open_uniform

DEFAULT_CAPACITY = 64


class CapacityWarning(UserWarning):
    """A draw from a prior had more features than slots, or a fit used every state that it was given."""


class _PackedFeatures(constraints.Constraint):
    is_discrete = True
    event_dim = 2

    def __init__(self, num_times: int, num_objects: int) -> None:
        self.num_times, self.num_objects = num_times, num_objects

    def __call__(self, value: Int[Array, "*batch slot column"]) -> Bool[Array, "*batch"]:
        features = Features(jnp.asarray(value).astype(jnp.int32), self.num_times, self.num_objects)
        everyone = pack_members(jnp.ones(self.num_objects, bool))
        tidy = pack_rows(
            jnp.maximum(features.start, 0), jnp.minimum(features.stop, self.num_times), features.words & everyone
        )
        return (tidy == value).all((-1, -2))

    def feasible_like(self, prototype: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (), ((), {"num_times": self.num_times, "num_objects": self.num_objects})


class FeaturePrior(Distribution):
    """What the three priors share. A value is one packed integer array: read it with `unpack`."""

    pytree_data_fields: tuple[str, ...] = ("gaps",)
    pytree_aux_fields = ("num_objects", "capacity")

    def __init__(
        self,
        parameters: dict[str, ArrayLike],
        times: Float[ArrayLike, " time"],
        num_objects: int,
        capacity: int,
        validate_args: bool | None,
    ) -> None:
        for name, size in [("num_objects", num_objects), ("capacity", capacity)]:
            if int(size) != size or size < 1:
                raise ValueError(f"{name} must be a positive integer, not {size!r}.")
        self.num_objects, self.capacity = int(num_objects), int(capacity)
        self.gaps = _gaps(times)
        for name, value in zip(parameters, promote_shapes(*parameters.values()), strict=True):
            setattr(self, name, value)
        batch_shape = jnp.broadcast_shapes(*map(jnp.shape, parameters.values()))
        event_shape = (self.capacity, 2 + num_words(self.num_objects))
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    @property
    def num_times(self) -> int:
        """The number of observation times."""
        return self.gaps.shape[-1] + 1

    @constraints.dependent_property(is_discrete=True, event_dim=2)
    def support(self) -> constraints.Constraint:
        return _PackedFeatures(self.num_times, self.num_objects)

    def _intensity(self, *parameters: Float[Array, ""]) -> Intensity:
        raise NotImplementedError

    def _parameters(self) -> list[Float[Array, "*batch"]]:
        return [jnp.asarray(getattr(self, name), float) for name in self.arg_constraints]

    def intensity(self) -> Intensity:
        """The Poisson intensity of an unbatched prior."""
        return self._intensity(*self._parameters())

    @property
    def expected_num_features(self) -> Float[Array, "*batch"]:
        """The mean of the Poisson number of features; `capacity` must be well above it to draw from the prior."""
        return jnp.vectorize(lambda *values: self._intensity(*values).expected_count)(*self._parameters())

    def unpack(self, value: Int[ArrayLike, "*batch slot column"]) -> Features:
        """The features in a value of this distribution, or in an array of draws."""
        if jnp.shape(value)[-2:] != self.event_shape:
            raise ValueError(f"Expected a value that ends in shape {self.event_shape}, not {jnp.shape(value)}.")
        # The kernel recognises an allocation by identity, so a site's value must pass through as it is.
        packed = value if isinstance(value, jax.Array) and value.dtype == jnp.int32 else jnp.asarray(value, jnp.int32)
        return Features(packed, self.num_times, self.num_objects)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Int[Array, "... slot column"]:
        """Exact draws. If one has more features than slots, the excess is lost and a `CapacityWarning` says so."""
        shape = (*sample_shape, *self.batch_shape)
        parameters = [jnp.broadcast_to(value, shape).ravel() for value in self._parameters()]
        packed, counts = _draw_many(self, jax.random.split(key, math.prod(shape)), parameters)
        call_if(counts > self.capacity, self._warn_of_overflow, counts.max(initial=0))
        return packed.reshape(*shape, *self.event_shape)

    def _warn_of_overflow(self, count: Int[Array, ""]) -> None:
        warnings.warn(
            f"A draw from the {type(self).__name__} prior has {count} features but capacity={self.capacity}, "
            "so it was cut short. Raise capacity before you use draws from the prior; "
            "posterior draws are not affected.",
            CapacityWarning,
            stacklevel=2,
        )

    @partial(jax.jit, inline=True)
    def log_prob(self, value: Int[ArrayLike, "*batch slot column"]) -> Float[Array, "*batch"]:
        """The log probability of the features and of the slots that they happen to occupy."""

        def one(packed: Int[Array, "slot column"], *parameters: Float[Array, ""]) -> Float[Array, ""]:
            intensity, features = self._intensity(*parameters), self.unpack(packed)
            return intensity.log_product(features) - intensity.expected_count - features.log_placements

        parameters = self._parameters()
        signature = "(c,w)" + ",()" * len(parameters) + "->()"
        log_prob = jnp.vectorize(one, signature=signature)(jnp.asarray(value), *parameters)
        return jnp.where(self.support(value), log_prob, -jnp.inf)


@jax.jit
def _draw_many(
    prior: FeaturePrior, keys: PRNGKeyArray, parameters: list[Float[Array, " draw"]]
) -> tuple[Int[Array, "draw slot column"], Int[Array, " draw"]]:
    def draw(key: PRNGKeyArray, parameters: list[Array]) -> tuple[Array, Array]:
        intensity = prior._intensity(*parameters)
        count_key, slot_key, span_key, member_key = jax.random.split(key, 4)
        count = jax.random.poisson(count_key, intensity.expected_count)
        uniforms = open_uniform(span_key, prior.capacity, prior.num_times + 1)
        start, stop = jax.vmap(intensity.draw_span)(uniforms[:, 1:], uniforms[:, 0])
        uniforms = open_uniform(member_key, prior.capacity, 3, prior.num_objects)
        filled = jax.random.permutation(slot_key, prior.capacity) < count
        members = jax.vmap(intensity.draw_members)(uniforms) & filled[:, None]
        return pack_rows(start, stop, pack_members(members)), count

    return jax.vmap(draw)(keys, parameters)


def _gaps(times: Float[ArrayLike, " time"]) -> Float[Array, " gap"]:
    if np.ndim(times) != 1 or not 0 < np.size(times) < 2**WORD_BITS:
        raise ValueError(f"times must be a non-empty vector, not of shape {np.shape(times)}.")
    if isinstance(times, jax.core.Tracer):
        return jnp.diff(times).astype(float)
    # Differences come first, in float64: epoch seconds do not survive float32.
    values = np.asarray(times, np.float64)
    if not np.isfinite(values).all():
        raise ValueError(f"times[{np.argmin(np.isfinite(values))}] is not finite.")
    gaps = np.diff(values)
    if (gaps <= 0).any():
        index = np.argmax(gaps <= 0) + 1
        raise ValueError(f"times must increase, but times[{index}] = {values[index]:g} follows {values[index - 1]:g}.")
    return jnp.asarray(gaps, float)


class BDFP(FeaturePrior):
    """The birth-death feature process, exactly, seen at the given times.

    Parameters
    ----------
    alpha
        The mean number of features that an object holds at any time.
    birth_rate
        The paper's R: new features per object and unit of time. A feature lives `alpha / birth_rate` on average.
    times
        Increasing observation times, in any spacing.
    num_objects
        How many objects can hold features.
    capacity
        The number of slots. It is memory, not part of the model, and must exceed the number of features.
    """

    arg_constraints: ClassVar = {"alpha": constraints.positive, "birth_rate": constraints.positive}

    def __init__(
        self,
        alpha: Float[ArrayLike, "*#batch"],
        birth_rate: Float[ArrayLike, "*#batch"],
        times: Float[ArrayLike, " time"],
        num_objects: int,
        *,
        capacity: int = DEFAULT_CAPACITY,
        validate_args: bool | None = None,
    ) -> None:
        parameters = {"alpha": alpha, "birth_rate": birth_rate}
        super().__init__(parameters, times, num_objects, capacity, validate_args)

    def _intensity(self, *parameters: Float[Array, ""]) -> Intensity:
        alpha, birth_rate = parameters
        return Intensity.build(alpha, birth_rate / alpha, jnp.zeros(()), self.gaps, None, self.num_objects)


class BEP(FeaturePrior):
    """The beta event process: the finite form of the `BDFP`, which it approaches as `truncation` grows.

    Features that no object holds leave no trace in any data, so a value omits them.

    Parameters
    ----------
    alpha, birth_rate, times, num_objects, capacity
        As for `BDFP`.
    truncation
        The paper's K: births per unit of time, each with a `Beta(birth_rate / truncation, 1)` weight.
    stationary
        If False, births begin at time 0 as in the paper (equation 13), so nothing is alive then.
    """

    arg_constraints: ClassVar = {
        "alpha": constraints.positive,
        "birth_rate": constraints.positive,
        "truncation": constraints.positive,
    }
    pytree_data_fields = (*arg_constraints, "lead")

    def __init__(
        self,
        alpha: Float[ArrayLike, "*#batch"],
        birth_rate: Float[ArrayLike, "*#batch"],
        times: Float[ArrayLike, " time"],
        num_objects: int,
        truncation: Float[ArrayLike, "*#batch"],
        *,
        capacity: int = DEFAULT_CAPACITY,
        stationary: bool = True,
        validate_args: bool | None = None,
    ) -> None:
        parameters = {"alpha": alpha, "birth_rate": birth_rate, "truncation": truncation}
        super().__init__(parameters, times, num_objects, capacity, validate_args)
        if not stationary and not isinstance(times, jax.core.Tracer) and np.min(times) < 0:
            raise ValueError("With stationary=False births begin at time 0, so times must not be negative.")
        self.lead = None if stationary else jnp.asarray(times, float)[0]

    def _intensity(self, *parameters: Float[Array, ""]) -> Intensity:
        alpha, birth_rate, truncation = parameters
        weight_shape = birth_rate / truncation
        return Intensity.build(alpha, birth_rate / alpha, weight_shape, self.gaps, self.lead, self.num_objects)


class IBP(FeaturePrior):
    """An independent Indian buffet process at each time: every feature lives for one time only.

    The parameters are as for `BDFP`. Only the number of `times` matters, and the default is one.
    """

    arg_constraints: ClassVar = {"alpha": constraints.positive}

    def __init__(
        self,
        alpha: Float[ArrayLike, "*batch"],
        *,
        num_objects: int,
        times: Float[ArrayLike, " time"] | None = None,
        capacity: int = DEFAULT_CAPACITY,
        validate_args: bool | None = None,
    ) -> None:
        times = np.zeros(1) if times is None else times
        super().__init__({"alpha": alpha}, times, num_objects, capacity, validate_args)

    def _intensity(self, *parameters: Float[Array, ""]) -> Intensity:
        (alpha,) = parameters
        return Intensity.build(alpha, jnp.array(jnp.inf), jnp.zeros(()), self.gaps, None, self.num_objects)
