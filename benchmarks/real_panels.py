"""Held-out RMSE on real panels: `python -m benchmarks.real_panels [PANEL ...] [--fits FIT ...] [--short]`."""

import argparse
import time

import bdfpjax as bd
from benchmarks.panels import PANELS, held_out_rmse, hide, other_tools

FITS = {
    "default": {},
    "ibp": {"prior": "ibp"},
    "no-trends": {"trends": False},
    "ibp-trends": {"prior": "ibp", "trends": True},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("panels", nargs="*", default=list(PANELS))
    parser.add_argument("--fits", nargs="+", choices=FITS, default=list(FITS))
    parser.add_argument("--short", action="store_true", help="2 chains of 300 draws, as in the tests")
    options = parser.parse_args()
    length = {"num_chains": 2, "num_samples": 300} if options.short else {}
    for name in options.panels:
        y, times = PANELS[name]()
        for tool, predicted in other_tools(hide(y), times).items():
            print(f"{name:22} {tool:17} {held_out_rmse(predicted, y):.3f}", flush=True)
        for label in options.fits:
            began = time.perf_counter()
            fit = bd.fit_features(hide(y), times, progress_bar=False, **FITS[label], **length)
            seconds = time.perf_counter() - began
            print(f"{name:22} {label:17} {held_out_rmse(fit.predict(), y):.3f} {seconds:4.0f} s {fit}", flush=True)
