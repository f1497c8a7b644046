"""Whether a panel needs trends, and when they should join, from short runs scored on held-back entries.

Trends and features can stand in for each other, and whichever is fitted first tends to keep what it
explains. A chain would take far too long to hand a pattern from one to the other, so the order is chosen here.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from bdfpjax.fit.panel_chain import PanelChain
from bdfpjax.fit.panel_model import PanelData, PanelModel
from bdfpjax.infer.threads import Task, run_side_by_side

HELD_BACK_SHARE = 0.1
# The features' head start, as a share of `num_warmup`. A pilot run lasts twice that, and its last quarter is scored.
HEAD_START_SHARE = 0.2
# How far residuals may exceed pure noise's, in size and in their strongest pattern, and still count as noise.
NOISE_MARGIN = 1.05


class _Outcome(NamedTuple):
    log_densities: Float[np.ndarray, " entry"]
    """Of the held-back entries, up to a constant."""
    residual: Float[np.ndarray, "time variable object"]
    """In multiples of the noise; NaN where missing."""

    def beats(self, other: "_Outcome") -> bool:
        """By more than two standard errors."""
        gain = self.log_densities - other.log_densities
        return bool(gain.sum() > 2 * np.sqrt(np.sum((gain - gain.sum() / max(len(gain), 1)) ** 2)))

    def leaves_only_noise(self, held_back: tuple[np.ndarray, ...]) -> bool:
        """Whether held-back entries fit as well as the rest, and no pattern runs across times, variables or objects."""
        residual = np.nan_to_num(self.residual)
        energy, unseen = np.sum(residual**2), residual[held_back] ** 2
        patterned = np.sum(residual[1:] * residual[:-1]) > (NOISE_MARGIN - 1) * energy
        for axis in (1, 2):
            table = np.moveaxis(residual, axis, 0).reshape(residual.shape[axis], -1)
            largest_by_chance = np.sqrt(energy / table.size) * np.sqrt(table.shape).sum()
            patterned |= np.linalg.norm(table, 2) > NOISE_MARGIN * largest_by_chance
        return not patterned and unseen.sum() <= NOISE_MARGIN**2 * unseen.size


def choose_trend_start(
    key: PRNGKeyArray, model: PanelModel, data: PanelData, required: bool, progress_bar: bool, shard_length: int | None
) -> int | None:
    """The sweep at which trends should join: 0, after the features have had a head start, or None for never."""
    y = np.asarray(data.y)
    head_start = max(int(HEAD_START_SHARE * model.num_warmup), 2)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    held_back = np.nonzero(~np.isnan(y) & (rng.random(y.shape) < HELD_BACK_SHARE))
    training = y.copy()
    training[held_back] = np.nan
    data = data._replace(y=jax.device_put(training))

    def run(trend_start: int | None) -> Task[_Outcome]:
        chain = PanelChain.start(key, model, data, trend_start)
        log_total, mean_residual = np.full(len(held_back[0]), -np.inf), np.zeros(y.shape)
        for remaining in range(2 * head_start, 0, -1):
            values = yield from chain.sweep()
            yield 1
            if remaining <= head_start // 2:
                scale = chain.noise_scale(values)
                residual = (y - np.asarray(chain.fitted())) / scale
                mean_residual += residual / (head_start // 2)
                # Student's t with 8 degrees of freedom, so that no single outlier decides.
                log_density = -4.5 * np.log1p(residual[held_back] ** 2 / 8) - np.log(scale[held_back[1:]])
                log_total = np.logaddexp(log_total, log_density)
        return _Outcome(log_total, mean_residual)

    def run_all(description: str, *trend_starts: int | None) -> list[_Outcome]:
        jobs = [run(trend_start) for trend_start in trend_starts]
        return run_side_by_side(jobs, description, 2 * head_start * len(jobs), progress_bar, shard_length)

    (never,) = run_all("compiling, pilot", None)
    if not required and never.leaves_only_noise(held_back):
        return None
    early, late = run_all("pilot with trends", 0, head_start)
    if early.beats(never) and not late.beats(early):
        return 0
    return head_start if required or late.beats(never) else None
