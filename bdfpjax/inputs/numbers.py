"""Arrays of numbers, checked."""

from typing import Any

import numpy as np
import pandas as pd
import psutil

# The interpreter, JAX and a compiled sampler.
BASE_BYTES = 1e9


def refuse_entries(place: str, values: np.ndarray, wrong: np.ndarray, reason: str) -> None:
    """Name the first wrong entry, if there is one."""
    for index in np.argwhere(wrong)[:1]:
        raise ValueError(f"{place}{index.tolist()} is {values[*index]}, {reason}")


def as_floats(name: str, array: Any) -> np.ndarray:
    """A float64 copy, with masked and null entries as NaN."""
    try:
        values: Any = np.ma.asarray(
            np.asarray(array) if hasattr(array, "__array__") and not np.ma.isMA(array) else array
        )
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length. Fill them up with NaN.") from error
    if values.dtype.kind == "O":
        values = np.ma.masked_where(pd.isna(values), values).filled(np.nan)
        is_text = np.frompyfunc(lambda each: not np.can_cast(type(each), float), 1, 1)(values)
        refuse_entries(name, values, np.asarray(is_text, bool), "which is not a number. Use NaN for a missing value.")
    elif values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {values.dtype}. Convert it first.")
    return np.ma.filled(np.ma.array(values, np.float64, copy=True), np.nan)


def as_numbers(name: str, array: Any, allow_missing: bool) -> np.ndarray:
    """The same, but an impossible entry is an error that gives its index."""
    numbers = as_floats(name, array)
    advice = "but it must be finite. Use NaN for a missing value." if allow_missing else "but it must be finite."
    refuse_entries(name, numbers, np.isinf(numbers) if allow_missing else ~np.isfinite(numbers), advice)
    return numbers


def shape_of(array: Any) -> tuple[int, ...]:
    """Of an array or of nested lists, going by their first entries, without copying anything."""
    return (len(array), *shape_of(array[0])) if isinstance(array, list | tuple) and array else np.shape(array)


def check_memory(what: str, num_bytes: float, remedy: str) -> None:
    """Refuse what cannot fit in this machine's memory."""
    needed, total = num_bytes + BASE_BYTES, psutil.virtual_memory().total
    if needed > total:
        raise MemoryError(
            f"{what} would need about {needed / 1e9:,.1f} GB, and there are {total / 1e9:.1f} GB. {remedy}"
        )
