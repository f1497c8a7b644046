"""Whether a fit's chains agree, judged on quantities that do not depend on labels."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

# Sampling goes on until R-hat is safely below the limit.
TARGET_R_HAT, MAX_R_HAT, MIN_EFFECTIVE_DRAWS = 1.03, 1.05, 100
MIN_DRAWS = 8
# A chain is stranded if its mean log density lies below all others' by this many nats plus this many times their range.
STRANDED_NATS, STRANDED_RANGES = 10, 3
# Chains are stuck if one has something in this share of its draws, and another lacks it as surely.
SURE = 0.95

Values = Mapping[str, np.ndarray]


class ConvergenceWarning(UserWarning):
    """A fit has not converged."""


def _diagnose(draws: Float[np.ndarray, "chain draw ..."]) -> tuple[float, float]:
    """The worst rank-normalised R-hat and bulk effective sample size among the entries that vary."""
    import arviz  # slow to import, and not needed until now

    if len(draws) == 1:
        draws = draws[0, len(draws[0]) % 2 :].reshape(2, -1, *draws.shape[2:])
    columns = [each for each in np.moveaxis(draws.reshape(*draws.shape[:2], -1), 2, 0) if np.ptp(each) > 0]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        each = [(np.ravel(arviz.rhat(column))[0], np.ravel(arviz.ess(column))[0]) for column in columns]
    r_hats, sizes = np.transpose([(1, np.inf), *each])
    return float(np.nanmax(r_hats)), float(np.nanmin(sizes))


@dataclass(frozen=True)
class Convergence:
    """A fit's verdict. It is true if the fit has converged, and prints as a few sentences."""

    r_hat: dict[str, float]
    effective_draws: dict[str, float]
    stuck: str | None
    """How the allocation or the hidden path is stuck, if it is."""
    num_draws: int
    remarks: list[str]

    @classmethod
    def of(
        cls, chains: Sequence[Values], judged: Sequence[str], others: Sequence[str], stuck: str | None
    ) -> "Convergence":
        num_draws, remarks = len(next(iter(chains[0].values()))), []
        found = {
            name: _diagnose(np.array([chain[name] for chain in chains], float))
            for name in dict.fromkeys([*judged, *others])
            if name in chains[0] and num_draws >= MIN_DRAWS
        }
        if slow := [f"{name} ({r:.2f})" for name, (r, _) in found.items() if name not in judged and r > MAX_R_HAT]:
            remarks.append(f"R-hat is high for {', '.join(slow)}, on which the verdict does not rest.")
        if (diverging := np.mean([chain.get("diverging", 0) for chain in chains])) > 0.01:
            remarks.append(f"NUTS diverged in {diverging:.0%} of the sweeps.")
        if len(chains) == 1:
            remarks.append("A single chain cannot reveal other modes.")
        r_hat, sizes = ({name: found[name][side] for name in judged if name in found} for side in (0, 1))
        return cls(r_hat, sizes, stuck, num_draws, remarks)

    def _problems(self, max_r_hat: float) -> list[str]:
        if self.num_draws < MIN_DRAWS:
            return ["there are too few draws to judge"]
        high = [f"R-hat for {name} is {value:.2f}" for name, value in self.r_hat.items() if value > max_r_hat]
        few = [
            f"{name} has {size:.0f} effective draws"
            for name, size in self.effective_draws.items()
            if size < MIN_EFFECTIVE_DRAWS and self.r_hat[name] <= max_r_hat
        ]
        return [*([self.stuck] if self.stuck else []), *high, *few]

    def __bool__(self) -> bool:
        return not self._problems(MAX_R_HAT)

    @property
    def is_safe(self) -> bool:
        """Converged, with a margin for having been checked more than once."""
        return not self._problems(TARGET_R_HAT)

    def __repr__(self) -> str:
        if self:
            worst = max(self.r_hat.values(), default=1)
            verdict = (
                f"Converged after {self.num_draws} draws a chain: R-hat is at most {worst:.2f} "
                f"for {', '.join(self.r_hat)}, each with {MIN_EFFECTIVE_DRAWS} effective draws or more."
            )
        else:
            verdict = (
                f"Not converged after {self.num_draws} draws a chain: {'; '.join(self._problems(MAX_R_HAT))}. "
                "Rely only on what the chains share. Resume the fit for more draws, or fit again with more warm-up."
            )
        return " ".join([verdict, *self.remarks])


class _NoVerdict(Convergence):
    def __repr__(self) -> str:
        return (
            "Approximate: these are draws from a variational fit, so R-hat and effective sizes say nothing. Its "
            "intervals are too narrow, and it keeps the features or states that it found in a part of the data. "
            "Resume the fit to run MCMC from it."
        )


APPROXIMATE = _NoVerdict({}, {}, None, 0, [])


def disagree(shares: Float[np.ndarray, "chain item"]) -> np.ndarray:
    """The items that one chain always has and another never does."""
    return (shares.max(0) >= SURE) & (shares.min(0) <= 1 - SURE)


def stranded_chain(chains: Sequence[Values]) -> int | None:
    """A chain that warm-up left in a mode of negligible density."""
    if len(chains) < 3 or "log_density" not in chains[0]:
        return None
    means = [chain["log_density"].mean(dtype=float) for chain in chains]
    lowest, *others = sorted(means)
    return means.index(lowest) if others[0] - lowest > STRANDED_NATS + STRANDED_RANGES * np.ptp(others) else None
