"""Checks on the arguments that several fits share."""

from numbers import Integral
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, ArrayLike
from numpyro.distributions import Distribution, Gamma, LogNormal

from bdfpjax.inputs.numbers import as_numbers

Hyperparameter: TypeAlias = Distribution | ArrayLike | None
MAY_BE_ZERO, MAY_BE_NEGATIVE = ("level_scale", "stickiness"), ("weight_loc", "bias")


def as_count(name: str, count: Any, least: int) -> int:
    """An integer argument, checked."""
    if not isinstance(count, Integral) or int(count) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")
    return int(count)


def as_array(value: Any) -> Array:
    """On the device, in the current precision, without compiling anything."""
    return jax.device_put(np.asarray(value, jnp.result_type(float)))


def as_hyperparameter(name: str, value: Distribution | ArrayLike, shape: tuple[int, ...] = ()) -> Distribution | Array:
    """A value or its prior, checked."""
    own_shape = value.shape() if isinstance(value, Distribution) else np.shape(value)
    if own_shape not in ((), shape):
        allowed = "one value" + (f", or one for each of the {shape[0]} variables" if shape else "")
        raise ValueError(f"{name} must be {allowed}, not of shape {own_shape}.")
    if isinstance(value, Distribution):
        if value.support.is_discrete:
            raise ValueError(f"The prior for {name} must be continuous.")
        if name not in MAY_BE_NEGATIVE and np.any(value.support(np.full(own_shape, -1e-30))):
            raise ValueError(f"The prior for {name} must be on the positive numbers, such as a Gamma or LogNormal.")
        return value
    numbers = as_numbers(name, value, allow_missing=False)
    if name not in MAY_BE_NEGATIVE and (numbers < 0 if name in MAY_BE_ZERO else numbers <= 0).any():
        raise ValueError(f"{name} must be positive, not {value}.")
    return as_array(numbers)


def gamma_prior(shape: float, rate: float) -> Distribution:
    return Gamma(as_array(shape), as_array(rate), validate_args=False)


def log_normal_prior(median: ArrayLike, log_sd: float) -> Distribution:
    return LogNormal(as_array(np.log(median)), as_array(np.full(np.shape(median), log_sd)), validate_args=False)


def sample_hyperparameters(given: dict[str, Distribution | Array]) -> dict[str, Any]:
    """A site for each prior or fixed value."""
    return {
        name: numpyro.sample(name, each) if isinstance(each, Distribution) else numpyro.deterministic(name, each)
        for name, each in given.items()
    }


def check_choice(name: str, value: Any, *choices: Any) -> None:
    """Refuse a value that is not one of the choices."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
