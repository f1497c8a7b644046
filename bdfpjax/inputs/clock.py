"""Dates and durations as numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bdfpjax.inputs.numbers import as_numbers, refuse_entries

MICROSECONDS = {"days": 86_400e6, "seconds": 1e6}
# Any further from the origin, a date would overflow.
MAX_MICROSECONDS = 1e18


def as_dates(name: str, times: Any) -> np.ndarray | None:
    """`datetime64` in UTC or `timedelta64`, or None if the times are neither. Text must be in ISO 8601 form."""
    flat = np.ravel(times)
    kind = pd.api.types.infer_dtype(flat) if flat.dtype.kind in "OUMm" else ""
    if kind.startswith("timedelta"):
        dates = pd.to_timedelta(flat).to_numpy()
    elif kind.startswith("date") or kind == "string":
        dates = pd.to_datetime(flat, utc=True, format="ISO8601", errors="coerce").tz_localize(None).to_numpy()
    else:
        return None
    refuse_entries(name, flat, np.isnat(dates), "but a time must be a number, or a date such as 2024-03-31.")
    return dates.reshape(np.shape(times))


@dataclass(frozen=True)
class Clock:
    unit: str = ""
    """Its name, if that is known."""
    origin: np.datetime64 | None = None
    """The date of time 0, if the times were dates."""

    @classmethod
    def of(cls, name: str, times: Any, unit_of_dates: str, unit: str = "") -> "Clock":
        dates = as_dates(name, times)
        if dates is None or dates.size == 0:
            return cls(unit)
        return cls(unit_of_dates, dates.min() if dates.dtype.kind == "M" else None)

    def to_numbers(self, name: str, times: Any) -> np.ndarray:
        dates = as_dates(name, times)
        if dates is None:
            return as_numbers(name, times, allow_missing=False)
        if self.unit not in MICROSECONDS or (dates.dtype.kind == "M" and self.origin is None):
            raise ValueError(f"{name} holds dates, but the fit's times were not dates. Give numbers.")
        durations = dates - self.origin if dates.dtype.kind == "M" else dates
        return durations / np.timedelta64(1, "us") / MICROSECONDS[self.unit]

    def to_user(self, numbers: np.ndarray) -> np.ndarray:
        """Dates if the times were, else the same numbers."""
        if self.origin is None:
            return numbers
        elapsed = np.clip(np.round(numbers * MICROSECONDS[self.unit]), -MAX_MICROSECONDS, MAX_MICROSECONDS)
        return self.origin + elapsed.astype("timedelta64[us]")
