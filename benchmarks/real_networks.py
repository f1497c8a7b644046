"""Default fits of real networks: `python -m benchmarks.real_networks [NAME ...] [--fits default paper ibp]`."""

import argparse
import time

import numpy as np

import bdfpjax as bd
from benchmarks.networks import NETWORKS, assess, hidden_pairs, regression

FITS = {"default": {}, "paper": {"preset": "paper"}, "ibp": {"prior": "ibp"}}


def describe(probabilities, y, scored):
    return "{:.4f} (AUC {:.3f})".format(*assess(probabilities, y, scored))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(NETWORKS))
    parser.add_argument("--fits", nargs="+", choices=FITS, default=["default"])
    parser.add_argument("--short", action="store_true", help="2 chains of 300 draws")
    arguments = parser.parse_args()
    for name in arguments.names:
        y, times = NETWORKS[name]()
        hidden, everything = hidden_pairs(y), np.ones(y[-1:].shape, bool)
        training = np.where(hidden, np.nan, y)
        print(f"{name}, regression: hidden pairs {describe(regression(training), y, hidden)}")
        forecast = regression(np.concatenate([y[:-1], np.nan * y[-1:]]), causal=True)[-1:]
        print(f"{name}, regression: forecast {describe(forecast, y[-1:], everything)}")
        for label in arguments.fits:
            options = (
                FITS[label]
                | {"progress_bar": False}
                | ({"num_chains": 2, "num_samples": 300} if arguments.short else {})
            )
            began, fit = time.perf_counter(), bd.fit_network(training, times, **options)
            result = describe(fit.predict(), y, hidden)
            print(f"{name}, {label}: hidden pairs {result}, {time.perf_counter() - began:.0f} s, {fit}")
            forecast = bd.fit_network(y[:-1], times[:-1], **options).predict(times[-1:])
            print(f"{name}, {label}: forecast {describe(forecast, y[-1:], everything)}", flush=True)
