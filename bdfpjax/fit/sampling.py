"""Running a fit's chains for as long as they need."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpyro.diagnostics import split_gelman_rubin

from bdfpjax.fit.arguments import as_count
from bdfpjax.infer.threads import Tick, run_side_by_side

# Sampling goes on until R-hat is safely below the limit, unless it is too high for more draws to help.
TARGET_R_HAT, MAX_R_HAT, HOPELESS_R_HAT = 1.025, 1.05, 1.25
# A chain is stuck if its mean log density lies below all others' by this many nats plus this many times their range.
STUCK_NATS, STUCK_RANGES = 10, 3


class ConvergenceWarning(UserWarning):
    """A fit's chains disagree."""


class Chain(Protocol):
    def run(self, num_samples: int, tick: Tick) -> Any:
        """Go on until there are that many draws. The result's `values` maps names to arrays of draws."""

    def sweeps_until(self, num_samples: int) -> int:
        """How many sweeps that will take."""


class Schedule(NamedTuple):
    """The arguments that every fit takes."""

    num_warmup: int
    num_samples: int | None
    num_chains: int
    seed: int
    progress_bar: bool

    def checked(self) -> "Schedule":
        """The same, in Python's own integers."""
        least = {"num_warmup": 0, "num_chains": 1, "seed": 0} | ({} if self.num_samples is None else {"num_samples": 1})
        return self._replace(**{name: as_count(name, getattr(self, name), least[name]) for name in least})  # type: ignore[arg-type]

    def key(self, number: int) -> PRNGKeyArray:
        """One of the independent keys that follow from the seed."""
        return jax.random.key(np.random.SeedSequence(self.seed).generate_state(number + 1)[-1])


def _worst_r_hat(chains: Sequence[Mapping[str, np.ndarray]], monitored: Sequence[str]) -> tuple[float, str]:
    each = [(1.0, "")]
    for name in set(monitored) & set(chains[0]):
        draws = np.array([chain[name] for chain in chains], float)
        if draws.shape[1] >= 4 and np.ptp(draws) > 0:
            with np.errstate(divide="ignore"):
                each.append((float(split_gelman_rubin(draws / np.abs(draws).max())), name))
    return max(each)


def _stuck_chain(chains: Sequence[Mapping[str, np.ndarray]]) -> int | None:
    if len(chains) < 3 or "log_density" not in chains[0]:
        return None
    means = [chain["log_density"].mean(dtype=float) for chain in chains]
    lowest, *others = sorted(means)
    return means.index(lowest) if others[0] - lowest > STUCK_NATS + STUCK_RANGES * np.ptp(others) else None


def sample_chains(
    new_chain: Callable[[PRNGKeyArray], Chain], schedule: Schedule, rounds: Sequence[int], monitored: Sequence[str]
) -> list[Any]:
    """Exactly `num_samples` draws each, or if that is None, as many of `rounds` as it takes the chains to agree.

    A chain that warm-up left in a mode of negligible density is replaced by a new, independent one.
    """
    chains = [new_chain(schedule.key(1 + number)) for number in range(schedule.num_chains)]
    spare_keys = list(range(len(chains) + 1, len(chains) + 1 + len(chains) // 2))
    pending = list(rounds) if schedule.num_samples is None else [schedule.num_samples]
    while pending:
        wanted = pending.pop(0)
        jobs, num_sweeps = [partial(each.run, wanted) for each in chains], sum(c.sweeps_until(wanted) for c in chains)
        draws = run_side_by_side(jobs, "sampling", num_sweeps, schedule.progress_bar)
        values = [each.values for each in draws]
        (r_hat, name), stuck = _worst_r_hat(values, monitored), _stuck_chain(values)
        if stuck is not None and spare_keys:
            chains[stuck] = new_chain(schedule.key(spare_keys.pop()))
            pending.insert(0, wanted)
        elif not TARGET_R_HAT < r_hat < HOPELESS_R_HAT:
            break
    if r_hat > MAX_R_HAT:
        warnings.warn(
            f"The chains disagree: R-hat for {name} is {r_hat:.2f} after {wanted} draws each. Rely only on "
            "what they share, and try larger num_warmup and num_samples.",
            ConvergenceWarning,
            stacklevel=4,
        )
    return draws
