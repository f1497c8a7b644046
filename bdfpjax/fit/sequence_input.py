"""Reading one or several sequences, of numbers or of labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Int, Shaped

from bdfpjax.inputs.numbers import refuse_entries

MISSING = -1


def split_sequences(name: str, given: Any, max_ndim: int) -> tuple[dict[str, Any], bool]:
    """Each sequence by the name that errors call it, and whether there was a list of them."""
    is_list = isinstance(given, list | tuple) and len(given) > 0 and np.ndim(given[0]) > 0
    several = is_list or np.ndim(given) == max_ndim + 1
    sequences = (
        {f"{name}[{number}]": each for number, each in enumerate(given if is_list else np.asarray(given))}
        if several
        else {name: given}
    )
    step_shapes = [np.shape(each)[1:] for each in sequences.values()]
    for (place, each), step_shape in zip(sequences.items(), step_shapes, strict=True):
        if not 1 <= np.ndim(each) <= max_ndim or np.size(each) == 0:
            axes = "[step]" if max_ndim == 1 else "[step] or [step, channel]"
            raise ValueError(f"{place} must be a non-empty sequence with axes {axes}, not of shape {np.shape(each)}.")
        if step_shape != step_shapes[0]:
            raise ValueError(f"{place} has steps of shape {step_shape}, but the first sequence has {step_shapes[0]}.")
    return sequences, several


def _as_labels(place: str, sequence: Any) -> np.ndarray:
    if np.ma.is_masked(sequence):
        sequence = np.ma.filled(sequence.astype(object), np.nan)
    values = np.asarray(sequence)
    if values.dtype.kind in "SU":  # NumPy would turn a NaN among strings into "nan"
        return np.asarray(sequence, object)
    if values.dtype.kind == "O" and pd.api.types.infer_dtype(values.ravel()) in (
        "integer",
        "floating",
        "integer-na",
        "mixed-integer-float",
    ):
        values = np.where(pd.isna(values), np.nan, values).astype(float)
    if values.dtype.kind in "if":
        valid = np.isnan(values) | (np.isfinite(values) & (values >= 0) & (values == np.floor(values)))
        refuse_entries(
            place, values, ~valid, "but labels are strings or integers from 0 up. Use NaN for a missing one."
        )
    return values


def encode(
    sequences: dict[str, Any], alphabet: Sequence[Any] | np.ndarray | None, argument: str
) -> tuple[list[Int[np.ndarray, "step ..."]], Shaped[np.ndarray, " label"]]:
    """Each label's place in the alphabet, or `MISSING`; and the alphabet, by default the sorted labels that occur."""
    arrays = {place: _as_labels(place, each) for place, each in sequences.items()}
    if alphabet is None:
        seen = pd.Series(np.concatenate([pd.unique(each.ravel()) for each in arrays.values()])).dropna()
        seen = seen.astype(int) if seen.dtype.kind == "f" else seen
        alphabet = pd.factorize(seen, sort=True)[1]
    index = pd.Index(alphabet)
    if len(index) == 0 or not index.is_unique:
        raise ValueError(f"There must be at least one label, and {argument} must not repeat any.")
    codes = [index.get_indexer(each.ravel()).reshape(each.shape) for each in arrays.values()]
    for (place, values), each in zip(arrays.items(), codes, strict=True):
        reason = f"which is not among the labels. Give the fit them all in {argument}."
        refuse_entries(place, values, (each == MISSING) & ~pd.isna(values), reason)
    return codes, np.asarray(index)


def as_steps(times: ArrayLike) -> Int[np.ndarray, " time"]:
    """Step numbers, checked."""
    steps: np.ndarray = np.atleast_1d(times)
    if steps.ndim != 1 or steps.size == 0 or steps.dtype.kind not in "iuf":
        raise ValueError(f"times must be a non-empty vector of step numbers, not {times!r}.")
    whole = np.isfinite(steps) & (steps >= 0) & (steps == np.floor(steps))
    refuse_entries("times", steps, ~whole, "but steps are numbered 0, 1, 2, ...")
    return steps.astype(int)
