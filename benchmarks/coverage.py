"""How often 95% intervals hold the slowest timescale of metastable chains: `python -m benchmarks.coverage [SEED]`."""

import sys

import numpy as np
from deeptime.markov import TransitionCountEstimator
from deeptime.markov.msm import BayesianMSM, MaximumLikelihoodMSM

import bdfpjax as bd
from benchmarks.sequences import SHAPES, metastable, simulate, slowest_timescale

SIZES = (9, 30)


def chains(first_seed, count=100):
    """Trajectories that last 30 to 300 of their slowest timescale, and that timescale."""
    for number in range(count):
        rng = np.random.default_rng(first_seed + number)
        weights = metastable(rng, SHAPES[number % len(SHAPES)], SIZES[number % len(SIZES)])
        truth = slowest_timescale(weights)
        yield simulate(rng, weights, int(min(30 * 10 ** rng.random() * truth, 300_000))), len(weights), truth


def bayesian_msm(counts, num_samples, **options):
    """deeptime's draws. The counts are those of a Markov chain, so they need no correction for correlation."""
    start = MaximumLikelihoodMSM().fit_fetch(counts)
    return BayesianMSM(num_samples, **options).fit_from_msm(start, ignore_counting_mode=True).fetch_model().samples


def deeptime_interval(path):
    counts = TransitionCountEstimator(1, "sample").fit_fetch(path).submodel_largest()
    samples = bayesian_msm(counts, 300, n_steps=50)
    return np.quantile([sample.timescales(1)[0] for sample in samples], [0.025, 0.975])


def assess(first_seed, **options):
    """How many of our intervals and of deeptime's hold the truth, and the ratios of their widths."""
    results = []
    for path, size, truth in chains(first_seed):
        fit = bd.fit_chain(path, states=range(size), progress_bar=False, **options)
        ours, theirs = np.quantile(fit.timescales(1), [0.025, 0.975]), deeptime_interval(path)
        results.append([ours[0] < truth < ours[1], theirs[0] < truth < theirs[1], np.ptp(ours) / np.ptp(theirs)])
    ours, theirs, ratios = np.transpose(results)
    return int(ours.sum()), int(theirs.sum()), ratios


if __name__ == "__main__":
    for label, options in {"default": {}, "paper": {"preset": "paper", "num_chains": 2}}.items():
        ours, theirs, ratios = assess(int(sys.argv[1]) if sys.argv[1:] else 1000, **options)
        widths = "median {:.2f}, 90th percentile {:.2f}, most {:.2f}".format(*np.quantile(ratios, [0.5, 0.9, 1]))
        print(f"{label}: {ours} of 100 (deeptime {theirs}); widths over deeptime's: {widths}", flush=True)
