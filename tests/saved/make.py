"""Writes a small fit of each kind in the current format: `python -m tests.saved.make`. Never replace older ones."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpyro import distributions as dist

import bdfpjax as bd
from bdfpjax.fit.storage import FORMAT_VERSION

if __name__ == "__main__":
    short = {"num_warmup": 60, "num_samples": 8, "num_chains": 2, "progress_bar": False}
    level = np.repeat([0, 1, 0, 2, 1, 0], 15)
    noisy = pd.Series(
        level + 0.1 * np.random.default_rng(0).normal(size=90), pd.date_range("2024", periods=90), name="pA"
    )
    fits = {
        "features": bd.fit_features(bd.planted_panel(0, (6, 12, 2), 2, 0.2).y, trends=True, capacity=32, **short),
        "network": bd.fit_network(bd.planted_network(0, 3, 8, 1, directed=True).y, alpha=dist.Exponential(2), **short),
        "hmm": bd.fit_hmm(noisy, truncation=5, **short),
        "chain": bd.fit_chain(np.array(["a", "b", "c"])[level], **short),
    }
    fits["features-svi"] = bd.fit_features(
        bd.planted_panel(0, (6, 12, 2), 2, 0.2).y, trends=True, capacity=32, method="svi", **short
    )
    fits["hmm-svi"] = bd.fit_hmm(noisy, truncation=5, method="svi", **short)
    folder = Path(__file__).parent / f"format{FORMAT_VERSION}"
    folder.mkdir()
    for name, fit in fits.items():
        fit.save(folder / f"{name}.nc")
    np.savez_compressed(
        folder / "predictions.npz",
        **{name: np.array(np.asarray(fit.predict([1, 95])).tolist()) for name, fit in fits.items()},
    )
