"""Checks on the arguments that several fits share."""

from numbers import Integral
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike
from numpyro.distributions import Distribution

Hyperparameter: TypeAlias = Distribution | ArrayLike | None
MAY_BE_ZERO = ("level_scale", "stickiness")


def as_count(name: str, count: Any, least: int) -> int:
    """An integer argument, checked."""
    if not isinstance(count, Integral) or int(count) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")
    return int(count)


def as_numbers(name: str, array: ArrayLike, allow_missing: bool) -> np.ndarray:
    """A float64 copy, with masked entries as NaN. An impossible entry is an error that gives its index."""
    if np.ma.asarray(array).dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold real numbers, not {np.asarray(array).dtype}.")
    numbers = np.ma.filled(np.ma.array(array, np.float64, copy=True), np.nan)
    impossible = np.isinf(numbers) if allow_missing else ~np.isfinite(numbers)
    if impossible.any():
        index = np.argwhere(impossible)[0]
        advice = " Use NaN for a missing value." if allow_missing else ""
        raise ValueError(f"{name}{index.tolist()} is {numbers[tuple(index)]}.{advice}")
    return numbers


def as_array(value: Any) -> Array:
    """On the device, in the current precision, without compiling anything."""
    return jax.device_put(np.asarray(value, jnp.result_type(float)))


def as_hyperparameter(name: str, value: Distribution | ArrayLike, shape: tuple[int, ...] = ()) -> Distribution | Array:
    """A positive value or its prior, checked."""
    own_shape = value.shape() if isinstance(value, Distribution) else np.shape(value)
    if own_shape not in ((), shape):
        allowed = "one value" + (f", or one for each of the {shape[0]} variables" if shape else "")
        raise ValueError(f"{name} must be {allowed}, not of shape {own_shape}.")
    if isinstance(value, Distribution):
        if value.support.is_discrete or np.any(value.support(np.full(own_shape, -1e-30))):
            raise ValueError(f"The prior for {name} must be on the positive numbers, such as a Gamma or LogNormal.")
        return value
    numbers = as_numbers(name, value, allow_missing=False)
    if (numbers < 0).any() or (name not in MAY_BE_ZERO and (numbers == 0).any()):
        raise ValueError(f"{name} must be positive, not {value}.")
    return as_array(numbers)


def check_choice(name: str, value: Any, *choices: Any) -> None:
    """Refuse a value that is not one of the choices."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
