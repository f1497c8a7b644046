"""`bdfpjax demo`."""

from pathlib import Path

import numpy as np

from bdfpjax.fit.features import fit_features
from bdfpjax.simulate import planted_panel


def demo(figure: Path, seed: int) -> None:
    """Simulate a panel, fit it, print what was recovered and write a figure."""
    if seed < 0:
        raise ValueError("--seed must not be negative.")
    if figure.suffix.lower() not in (".png", ".pdf", ".svg") or not figure.parent.is_dir():
        raise ValueError("--figure must be a .png, .pdf or .svg file in a folder that exists.")
    panel = planted_panel(seed)
    print("Simulated 24 times x 200 objects x 4 variables, with 10 features and 20% missing. Compiling and fitting...")
    fit = fit_features(panel.y, num_chains=2, seed=seed)
    found = fit.features()
    members, alive = found.membership.values > 0.5, found.alive.values > 0.5
    overlap = panel.jaccard(members, alive)

    def describe(members: np.ndarray, alive: np.ndarray) -> str:
        times = np.flatnonzero(alive)
        return f"{members.sum():3d} objects, times {times[0]:2d}-{times[-1]:2d}"

    print(f"\n{'planted':^24}   {'found':^24}   overlap")
    for planted in np.argsort(panel.alive.argmax(1), kind="stable"):
        row = describe(panel.members[planted], panel.alive[planted])
        for best in np.flatnonzero(overlap[planted] > 0.5):
            row += f"   {describe(members[best], alive[best])}   {overlap[planted, best]:7.2f}"
        print(row)
    error = np.sqrt(np.mean((fit.predict() - panel.signal)[np.isnan(panel.y)] ** 2))
    print(f"\nRecovered {(overlap >= 0.9).any(1).sum()} of {len(overlap)} features with an overlap of 0.9 or more.")
    print(f"Missing entries were filled in to within {error:.2f} (RMSE), under noise of 0.5.")
    fit.plot().savefig(figure, dpi=150)
    print(f"Wrote {figure}")
