"""Observation times, and which features are alive between and beyond them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from bdfpjax.inputs.clock import Clock
from bdfpjax.numerics.drift import MAX_CORRELATION


class Neighbours(NamedTuple):
    """For each new time, the observations on either side and how far away they are: infinitely, if there is none."""

    position: Int[np.ndarray, "2 new_time"]
    distance: Float[np.ndarray, "2 new_time"]

    def bridge(
        self, series: Float[np.ndarray, "rank time item"], timescale: Float[np.ndarray, " rank"]
    ) -> tuple[Float[np.ndarray, "rank new_time item"], Float[np.ndarray, "rank new_time"]]:
        """The mean of Ornstein-Uhlenbeck series at the new times, and the share of their variance that is left."""
        observed = self.distance[0] == 0
        # Each side takes half of the cap on the correlation across a whole gap.
        each = np.sqrt(MAX_CORRELATION) * np.exp(-self.distance / np.asarray(timescale, float)[:, None, None])
        before, after = np.moveaxis(np.where(observed, 0, each), 1, 0)
        joint = 1 - (before * after) ** 2
        weights = observed + before * (1 - after**2) / joint, after * (1 - before**2) / joint
        mean = weights[0][..., None] * series[:, self.position[0]] + weights[1][..., None] * series[:, self.position[1]]
        return mean, ~observed * (1 - before**2) * (1 - after**2) / joint


class Turnover(NamedTuple):
    alive: Float[np.ndarray, "feature new_time"]
    """The chance that each known feature is alive."""
    unseen: Float[np.ndarray, " new_time"]
    """The `alpha` of the buffet of features that are alive and cover no observation."""
    weight_shape: float


@dataclass(frozen=True)
class Timeline:
    times: Float[np.ndarray, " time"]
    """Sorted."""
    order: Int[np.ndarray, " time"]
    """Where each time stood in the user's arrays."""
    stationary: bool
    clock: Clock

    @classmethod
    def read(cls, times: ArrayLike | None, num_times: int, stationary: bool, unit: str = "") -> "Timeline":
        clock = Clock.of("times", times, "days", unit)
        times = clock.to_numbers("times", np.arange(num_times) if times is None else times)
        if times.shape != (num_times,):
            raise ValueError(f"times has shape {times.shape}, but y has {num_times} times on its first axis.")
        if not stationary and times.min() < 0:
            raise ValueError("With stationary=False births begin at time 0, so times must not be negative.")
        order = np.argsort(times, kind="stable")
        for repeat in np.flatnonzero(np.diff(times[order]) == 0):
            raise ValueError(
                f"times[{order[repeat + 1]}] repeats times[{order[repeat]}]. "
                "Combine replicates, or in a panel give them as further variables."
            )
        return cls(times[order], order, stationary, clock)

    @property
    def as_given(self) -> Float[np.ndarray, " time"]:
        return self.times[np.argsort(self.order)]

    @property
    def typical_gap(self) -> float:
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 1.0

    @property
    def elapsed(self) -> Float[np.ndarray, " time"]:
        """The times as the model counts them."""
        return self.times - (self.times[0] if self.stationary else 0.0)

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would round away the gaps between times."""
        fine_gaps = self.elapsed[-1] > 1e4 * np.diff(self.times).min(initial=np.inf)
        return bool(fine_gaps or abs(np.log10(self.typical_gap)) > 12)

    def read_new(self, times: ArrayLike | None) -> Float[np.ndarray, " new_time"]:
        """Times to predict at; by default those observed."""
        numbers = self.as_given if times is None else np.atleast_1d(self.clock.to_numbers("times", times))
        if numbers.ndim != 1 or numbers.size == 0:
            raise ValueError(f"times must be a non-empty vector, not of shape {numbers.shape}.")
        return numbers

    def neighbours(self, new_times: Float[np.ndarray, " new_time"]) -> Neighbours:
        index = np.stack([np.searchsorted(self.times, new_times, "right") - 1, np.searchsorted(self.times, new_times)])
        distance = np.abs(np.concatenate([[-np.inf], self.times, [np.inf]])[index + 1] - new_times)
        return Neighbours(np.clip(index, 0, len(self.times) - 1), distance)

    def turnover(
        self,
        values: Mapping[str, np.ndarray],
        alive: Bool[np.ndarray, "feature time"],
        new_times: Float[np.ndarray, " new_time"],
    ) -> Turnover:
        """The law of the features at new times, given a draw's hyperparameters and spans."""
        near = self.neighbours(new_times)
        alpha, birth_rate = float(values["alpha"]), float(values.get("birth_rate", np.inf))
        distance, exists = near.distance.copy(), np.isfinite(near.distance)
        if not self.stationary:
            distance[0] = np.where(exists[0], distance[0], np.maximum(new_times, 0))
        # The chance that a feature's life does not reach from the new time to each neighbour.
        falls_short = -np.expm1(-np.where(distance > 0, birth_rate / alpha, 0) * distance)
        across = 1 - np.prod(1 - falls_short, axis=0)
        reaches = (1 - falls_short) * falls_short[::-1] / np.where(across > 0, across, 1)
        before, after = np.moveaxis(alive[:, near.position] & exists, 1, 0)
        chance = np.where(before & after, 1, before * reaches[0] + after * reaches[1])
        weight_shape = birth_rate / float(values["truncation"]) if "truncation" in values else 0
        return Turnover(chance, alpha * np.prod(falls_short, axis=0), weight_shape)

    def exact_ends(
        self, rng: np.random.Generator, values: Mapping[str, np.ndarray], start: np.ndarray, stop: np.ndarray
    ) -> Float[np.ndarray, "2 feature"]:
        """Births and deaths given spans: each reaches an exponential way into its gap."""
        rate = float(values["birth_rate"]) / float(values["alpha"])
        gaps = np.diff(self.times, prepend=-np.inf if self.stationary else 0, append=np.inf)[[start, stop]]
        reach = -np.log1p(rng.random(gaps.shape) * np.expm1(-rate * gaps)) / rate
        return np.stack([self.times[start] - reach[0], self.times[stop - 1] + reach[1]])
