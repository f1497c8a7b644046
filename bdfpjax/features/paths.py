"""The birth-death feature process in continuous time, in the paper's two constructions.

These run in NumPy, since the number of events is not known in advance. They share no
code with the priors, which makes them an independent check on those.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float
from scipy.special import betaln, gammaln

Seed = int | np.random.Generator


class FeaturePath(NamedTuple):
    """Features over the interval from 0 to `duration`."""

    duration: float
    births: Float[np.ndarray, " feature"]
    """Negative for features alive at time 0. The jump process does not know when those were born, and says -inf."""
    deaths: Float[np.ndarray, " feature"]
    """Beyond `duration` for features alive at the end; inf in the jump process."""
    members: Bool[np.ndarray, "feature object"]
    weights: Float[np.ndarray, " feature"] | None = None
    """Each object's chance of holding the feature. Only the beta process has them."""

    @property
    def lifetimes(self) -> Float[np.ndarray, " feature"]:
        return self.deaths - self.births

    def alive(self, times: Float[ArrayLike, " time"]) -> Bool[np.ndarray, "feature time"]:
        """Which features are alive at each of `times`."""
        times = np.asarray(times, float)
        if not ((times >= 0) & (times <= self.duration)).all():
            raise ValueError(f"times must lie between 0 and the path's duration, {self.duration}.")
        return (self.births[:, None] <= times) & (times < self.deaths[:, None])

    def allocation(self, times: Float[ArrayLike, " time"]) -> Bool[np.ndarray, "time object feature"]:
        """The paper's Z at each of `times`."""
        return self.alive(times).T[:, None, :] & self.members.T


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < np.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}.")


def _birth_rates_by_size(num_objects: int) -> Float[np.ndarray, " size"]:
    """Per unit of `birth_rate`, for sizes from 1. They sum to the harmonic number."""
    return 1 / np.arange(1, num_objects + 1)


def _draw_member_sets(rng: np.random.Generator, count: int, num_objects: int) -> Bool[np.ndarray, "feature object"]:
    cumulative = np.cumsum(_birth_rates_by_size(num_objects))
    sizes = 1 + np.searchsorted(cumulative, rng.uniform(0, cumulative[-1], (count, 1)))
    return rng.permuted(np.arange(num_objects) < sizes, axis=1)


def simulate_jump_process(
    seed: Seed, alpha: float, birth_rate: float, num_objects: int, duration: float
) -> FeaturePath:
    """Run the BDFP as a Markov jump process (the paper's section 4), from its stationary law."""
    _check_positive(alpha=alpha, birth_rate=birth_rate, num_objects=num_objects, duration=duration)
    rng, harmonic = np.random.default_rng(seed), _birth_rates_by_size(num_objects).sum()
    living = list(range(rng.poisson(alpha * harmonic)))
    births, deaths, now = [-np.inf] * len(living), [np.inf] * len(living), 0.0
    while True:
        total_rate = birth_rate * (harmonic + len(living) / alpha)
        now += rng.exponential(1 / total_rate)
        if now > duration:
            members = _draw_member_sets(rng, len(births), num_objects)
            return FeaturePath(duration, np.array(births), np.array(deaths), members)
        if rng.random() * total_rate < birth_rate * harmonic:
            living.append(len(births))
            births.append(now)
            deaths.append(np.inf)
        else:
            deaths[living.pop(rng.integers(len(living)))] = now


def jump_process_log_density(path: FeaturePath, alpha: float, birth_rate: float) -> float:
    """The log density of the path's allocations and jump times (the paper's Proposition 1).

    Features with the same members are interchangeable, and those with none are ignored.
    """
    _check_positive(alpha=alpha, birth_rate=birth_rate)
    seen = path.members.any(1) & (path.deaths > 0) & (path.births <= path.duration)
    births, deaths, members = path.births[seen], path.deaths[seen], path.members[seen]
    sizes, num_objects, death_rate = members.sum(1), members.shape[1], birth_rate / alpha
    at_start, dying = births <= 0, np.flatnonzero(deaths <= path.duration)

    log_density = betaln(sizes, num_objects - sizes + 1).sum() + np.log(np.where(at_start, alpha, birth_rate)).sum()
    log_density -= sum(gammaln(count + 1) for count in Counter(map(bytes, members[at_start])).values())
    for feature in dying:
        twins = (members == members[feature]).all(1) & (births < deaths[feature]) & (deaths >= deaths[feature])
        log_density += np.log(death_rate * twins.sum())
    exposure = np.sum(np.minimum(deaths, path.duration) - np.maximum(births, 0))
    harmonic = _birth_rates_by_size(num_objects).sum()
    return float(log_density - harmonic * (alpha + birth_rate * path.duration) - death_rate * exposure)


def simulate_beta_process(
    seed: Seed,
    alpha: float,
    birth_rate: float,
    num_objects: int,
    duration: float,
    truncation: float | None = None,
    stationary: bool = True,
) -> FeaturePath:
    """Draw weights, birth times and lifetimes from the dependent beta process (the paper's section 4.1).

    Of its infinitely many atoms, this returns exactly those that have a member. With `truncation` it returns
    all atoms of the finite BEP (section 5). `stationary=False` leaves out those born before time 0, as the paper does.
    """
    _check_positive(alpha=alpha, birth_rate=birth_rate, num_objects=num_objects, duration=duration)
    rng, lifetime = np.random.default_rng(seed), alpha / birth_rate
    rates = birth_rate * _birth_rates_by_size(num_objects)
    atom_rate = rates.sum() if truncation is None else truncation
    _check_positive(truncation=atom_rate)
    # An atom alive at time 0 has an exponential age, and as long again to live.
    early = -rng.exponential(lifetime, rng.poisson(atom_rate * lifetime * stationary))
    births = np.sort(np.append(early, rng.uniform(0, duration, rng.poisson(atom_rate * duration))))
    deaths = np.maximum(births, 0) + rng.exponential(lifetime, len(births))
    uniforms, index = rng.random((len(births), num_objects)), np.arange(num_objects)
    if truncation is not None:
        weights = rng.power(birth_rate / truncation, len(births))
        return FeaturePath(duration, births, deaths, uniforms < weights[:, None], weights)
    # Under the Levy density R/w, atoms whose first member is object n come at rate R/n, with Beta(1, n) weights.
    first = rng.choice(num_objects, (len(births), 1), p=rates / rates.sum())
    weights = rng.beta(1, first + 1)
    return FeaturePath(
        duration, births, deaths, (index == first) | ((index > first) & (uniforms < weights)), weights[:, 0]
    )
