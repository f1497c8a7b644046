"""Whether a panel needs trends, and when they should join, from short runs scored on held-back entries.

Trends and features can stand in for each other, and whichever is fitted first tends to keep what it
explains. A chain would take far too long to hand a pattern from one to the other, so the order is chosen here.
"""

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from bdfpjax.fit.panel_chain import PanelChain
from bdfpjax.fit.panel_model import PanelData, PanelModel
from bdfpjax.infer.threads import Tick, run_side_by_side

HELD_BACK_SHARE = 0.1
# Each stage of a pilot run takes this share of `num_warmup`, and is scored on its last third.
STAGE_SHARE = 0.3

Scores = Float[np.ndarray, " entry"]


def _clearly_better(scores: Scores, others: Scores) -> bool:
    """By more than a standard error."""
    gain = scores - others
    return bool(gain.sum() > np.sqrt(np.sum(gain**2)))


def choose_trend_start(
    key: PRNGKeyArray, model: PanelModel, data: PanelData, required: bool, progress_bar: bool
) -> int | None:
    """The sweep at which trends should join: 0, after the features have had a head start, or None for never."""
    y, unit = np.asarray(data.y), np.asarray(data.unit)
    stage = max(int(STAGE_SHARE * model.num_warmup), 1)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    held_back = ~np.isnan(y) & (rng.random(y.shape) < HELD_BACK_SHARE)
    training = data._replace(y=jax.device_put(np.where(held_back, np.nan, y)))

    def run_stage(chain: PanelChain) -> Scores:
        log_total = np.full(held_back.sum(), -np.inf)
        for remaining in range(stage, 0, -1):
            values = chain.sweep()
            if remaining <= max(stage // 3, 1):
                by_series = (values["noise_scale"] / unit)[:, None] / np.sqrt(chain.noise_precision())
                noise_scale = by_series[np.nonzero(held_back)[1:]]
                error = (y - chain.fitted())[held_back] / noise_scale
                # Student's t, so that no single outlier decides.
                log_total = np.logaddexp(log_total, -4.5 * np.log1p(error**2 / 8) - np.log(noise_scale))
        return log_total

    def features_first(tick: Tick) -> list[Scores]:
        chain = PanelChain(key, model, training, stage, tick)
        return [run_stage(chain), run_stage(chain)]

    def trends_first(tick: Tick) -> list[Scores]:
        return [run_stage(PanelChain(key, model, training, 0, tick))]

    (never, late), (early,) = run_side_by_side([features_first, trends_first], "pilot", 3 * stage, progress_bar)
    if _clearly_better(early, never) and not _clearly_better(late, early):
        return 0
    return stage if required or _clearly_better(late, never) else None
