"""Running a fit's chains for as long as they need."""

import warnings
from functools import partial

import numpy as np
from numpyro.diagnostics import split_gelman_rubin

from bdfpjax.fit.panel_chain import ChainDraws, PanelChain
from bdfpjax.infer.threads import run_side_by_side

SNAPSHOT_BYTES = 200e6
DRAWS_BY_ROUND = (600, 900, 1200, 1600, 2000)
MONITORED = ("alpha", "birth_rate", "num_features")
# Sampling goes on until R-hat is safely below the limit, unless it is too high for more draws to help.
TARGET_R_HAT, MAX_R_HAT, HOPELESS_R_HAT = 1.025, 1.05, 1.25


class ConvergenceWarning(UserWarning):
    """A fit's chains disagree."""


def _worst_r_hat(chains: list[ChainDraws]) -> tuple[float, str]:
    each = [(1.0, "")]
    for name in set(MONITORED) & set(chains[0].values):
        draws = np.array([chain.values[name] for chain in chains], float)
        if draws.shape[1] >= 4 and np.ptp(draws) > 0:
            each.append((float(split_gelman_rubin(draws / draws.max())), name))
    return max(each)


def sample_chains(chains: list[PanelChain], num_samples: int | None, progress_bar: bool) -> list[ChainDraws]:
    """Exactly `num_samples` draws each, or if that is None, rounds of draws until the chains agree."""
    done = -chains[0].model.num_warmup
    for wanted in DRAWS_BY_ROUND if num_samples is None else [num_samples]:
        jobs = [partial(chain.run, wanted, SNAPSHOT_BYTES / len(chains)) for chain in chains]
        draws, done = run_side_by_side(jobs, "sampling", len(chains) * (wanted - done), progress_bar), wanted
        r_hat, name = _worst_r_hat(draws)
        if not TARGET_R_HAT < r_hat < HOPELESS_R_HAT:
            break
    if r_hat > MAX_R_HAT:
        warnings.warn(
            f"The chains disagree: R-hat for {name} is {r_hat:.2f} after {done} draws each. Rely only on "
            "features whose probability is near 1, and try larger num_warmup and num_samples.",
            ConvergenceWarning,
            stacklevel=4,
        )
    return draws
