"""Whether a panel needs trends, and when they should join, from short runs scored on held-back entries.

Trends and features can stand in for each other, and whichever is fitted first tends to keep what it
explains. A chain would take far too long to hand a pattern from one to the other, so the order is chosen here.
"""

from functools import partial

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from bdfpjax.fit.panel_chain import PanelChain
from bdfpjax.fit.panel_model import PanelData, PanelModel
from bdfpjax.infer.threads import Tick, run_side_by_side

HELD_BACK_SHARE = 0.1
# The features' head start, as a share of `num_warmup`. A pilot run lasts twice that, and its last quarter is scored.
HEAD_START_SHARE = 0.2

Scores = Float[np.ndarray, " entry"]


def _clearly_better(scores: Scores, others: Scores) -> bool:
    """By more than two standard errors."""
    gain = scores - others
    return bool(gain.sum() > 2 * np.sqrt(np.sum((gain - gain.sum() / max(len(gain), 1)) ** 2)))


def choose_trend_start(
    key: PRNGKeyArray, model: PanelModel, data: PanelData, required: bool, progress_bar: bool
) -> int | None:
    """The sweep at which trends should join: 0, after the features have had a head start, or None for never."""
    y = np.asarray(data.y)
    head_start = max(int(HEAD_START_SHARE * model.num_warmup), 2)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    held_back = np.nonzero(~np.isnan(y) & (rng.random(y.shape) < HELD_BACK_SHARE))
    training = y.copy()
    training[held_back] = np.nan

    def score(trend_start: int | None, tick: Tick) -> Scores:
        chain = PanelChain(key, model, data._replace(y=jax.device_put(training)), trend_start, tick)
        log_total = np.full(len(held_back[0]), -np.inf)
        for remaining in range(2 * head_start, 0, -1):
            values = chain.sweep()
            if remaining <= head_start // 2:
                scale = chain.noise_scale(values)[held_back[1:]]
                error = (y[held_back] - chain.fitted()[held_back]) / scale
                # Student's t with 8 degrees of freedom, so that no single outlier decides.
                log_total = np.logaddexp(log_total, -4.5 * np.log1p(error**2 / 8) - np.log(scale))
        return log_total

    jobs = [partial(score, trend_start) for trend_start in (0, head_start, None)]
    early, late, never = run_side_by_side(jobs, "pilot", 6 * head_start, progress_bar)
    if _clearly_better(early, never) and not _clearly_better(late, early):
        return 0
    return head_start if required or _clearly_better(late, never) else None
