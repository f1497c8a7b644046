"""Default fits of real sequences: `python -m benchmarks.real_sequences [NAME ...] [--no-peer]`."""

import argparse
import logging
import time

import numpy as np
from deeptime.markov import TransitionCountEstimator
from deeptime.markov.msm import MaximumLikelihoodMSM
from hmmlearn.hmm import GaussianHMM, PoissonHMM

import bdfpjax as bd
from benchmarks.sequences import REAL, hp35, split

HP35 = {"hp35-12": "macrostate", "hp35-547": "microstate"}


def maximum_likelihood_timescale(states, lag):
    counts = TransitionCountEstimator(lag, "sample").fit_fetch(states).submodel_largest()
    return MaximumLikelihoodMSM().fit_fetch(counts).timescales(1)[0]


def hmmlearn_by_bic(train, test, emission):
    """The test score for each step of the best by BIC, among 2 to 16 states with two starts each."""
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    train, test = train.reshape(len(train), -1), test.reshape(len(test), -1)
    model = GaussianHMM if emission == "gaussian" else PoissonHMM
    fits = [model(size, n_iter=100, random_state=seed).fit(train) for size in range(2, 17) for seed in range(2)]
    return min(fits, key=lambda fit: fit.bic(train)).score(test) / len(test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*HP35, *REAL])
    parser.add_argument("--no-peer", action="store_true", help="skip hmmlearn, which takes minutes")
    options = parser.parse_args()
    for name in options.names:
        if name in HP35:
            states, began = hp35(HP35[name]), time.perf_counter()
            fit = bd.fit_chain(states, lag=50, progress_bar=False)
            interval, seconds = np.quantile(fit.timescales(1), [0.5, 0.025, 0.975]), time.perf_counter() - began
            result = (
                "{:.0f} ({:.0f} to {:.0f}), ".format(*interval)
                + f"deeptime {maximum_likelihood_timescale(states, 50):.0f}"
            )
        else:
            (y, emission), began = REAL[name](), time.perf_counter()
            train, test = split(y)
            fit = bd.fit_hmm(train, emission, progress_bar=False)
            result, seconds = f"{fit.score(test) / len(test):.3f} a step", time.perf_counter() - began
            result += "" if options.no_peer else f", hmmlearn {hmmlearn_by_bic(train, test, emission):.3f}"
        print(f"{name}: {result}, {seconds:.0f} s, {fit}", flush=True)
