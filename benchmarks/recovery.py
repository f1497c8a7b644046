"""Default fits of planted panels: `python -m benchmarks.recovery [FIRST_SEED [NUM_PANELS]]`."""

import argparse

import arviz as az
import numpy as np

import bdfpjax as bd

LARGE_CELLS = 20
MONITORED = ["alpha", "birth_rate", "num_features"]


def assess(panel, fit):
    """How many features have a match of Jaccard 0.9, how many large ones match nothing, and the worst R-hat."""
    found = fit.features()
    members, alive = found.membership.values > 0.5, found.alive.values > 0.5
    overlap = panel.jaccard(members, alive)
    surplus = (members.sum(1) * alive.sum(1) >= LARGE_CELLS) & (overlap.max(0) < 0.5)
    r_hat = az.rhat(fit.idata, var_names=MONITORED)
    return (int((overlap >= 0.9).any(1).sum()), int(surplus.sum()), max(float(r_hat[name]) for name in MONITORED))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int, nargs="?", default=1000)
    parser.add_argument("num_panels", type=int, nargs="?", default=20)
    options = parser.parse_args()
    results = []
    for seed in range(options.first_seed, options.first_seed + options.num_panels):
        panel = bd.planted_panel(seed)
        results.append(assess(panel, bd.fit_features(panel.y, seed=seed, progress_bar=False)))
        print("seed {}: {} recovered, {} surplus, R-hat {:.3f}".format(seed, *results[-1]), flush=True)
    recovered, surplus, r_hat = np.transpose(results)
    print(f"recovered {recovered.mean() / 10:.1%}, most surplus {surplus.max():.0f}, worst R-hat {r_hat.max():.3f}")
