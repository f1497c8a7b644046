"""Simulated data of any size for each kind of fit, and how a run on them is judged."""

import pickle

import numpy as np

from benchmarks.sequences import metastable, planted_hmm, simulate

# No default was chosen on data from this seed.
SEED, ENOUGH_DRAWS = 20270, 100


def simulated(kind, size):
    """The data, the fit's arguments, and any planted features."""
    if kind == "chain":
        rng = np.random.default_rng(SEED)
        return simulate(rng, metastable(rng, "sparse", size[1]), size[0]), {}, None
    if kind == "hmm":
        return *planted_hmm(SEED, "categorical", size[1], size[0])[:2], None
    import bdfpjax as bd

    planted = bd.planted_panel(SEED, size[:3], size[3]) if kind == "features" else bd.planted_network(SEED, *size)
    return planted.y, {}, planted


def write(kind, size, folder):
    y, _, planted = simulated(kind, size)
    np.save(folder / "y.npy", y)
    (folder / "planted").write_bytes(pickle.dumps(planted))


def effective_draws(*quantities):
    """Of the worst of some arrays by chain and draw."""
    import arviz

    return min(float(np.ravel(arviz.ess(np.atleast_2d(each).astype(float)))[0]) for each in quantities)


def found(folder, members, alive):
    """How many planted features have a match whose Jaccard overlap is over 0.7."""
    overlap = pickle.loads((folder / "planted").read_bytes()).jaccard(np.asarray(members), np.asarray(alive))
    return f"{(np.nan_to_num(overlap) > 0.7).any(1).sum()} of {len(overlap)}"
