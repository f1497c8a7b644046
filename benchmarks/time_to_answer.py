"""Time and memory through each interface, in fresh processes: `python -m benchmarks.time_to_answer [CASE ...]`."""

import os
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
import numpyro
from numpyro import distributions as dist

import bdfpjax as bd
from bdfpjax.cli import main
from benchmarks import networks, sequences


def fit(shape, num_features=10):
    bd.fit_features(bd.planted_panel(7, shape, num_features).y, progress_bar=False).predict()


def run_model(likelihood, y):
    def model():
        alpha, birth_rate = (numpyro.sample(name, dist.Gamma(1, 1)) for name in ("alpha", "birth_rate"))
        prior = bd.BDFP(alpha, birth_rate, np.arange(len(y)), y.shape[1], capacity=32)
        numpyro.sample("y", likelihood(prior.unpack(numpyro.sample("features", prior))), obs=y)

    mcmc = numpyro.infer.MCMC(bd.GibbsNUTS(model), num_warmup=500, num_samples=500, progress_bar=False)
    mcmc.run(jax.random.key(0))
    jax.block_until_ready(mcmc.get_samples())


def gaussian(features):
    return bd.LinearGaussian(features, numpyro.sample("noise_scale", dist.HalfNormal(1)))


def poisson(features):
    with features.plate():
        effect = numpyro.sample("effect", dist.Gamma(3, 0.5))
    return dist.Poisson(0.3 + features.allocation() @ effect)


def counts():
    panel = bd.planted_panel(7, (24, 200, 1))
    return np.random.default_rng(0).poisson(
        0.3 + np.einsum("kt,kn,k->tn", panel.alive, panel.members, np.arange(3, 13))
    )


def hmm(emission, num_states, num_steps, **settings):
    y, options, _ = sequences.planted_hmm(7, emission, num_states, num_steps)
    fit = bd.fit_hmm(y, **options, **settings, progress_bar=False)
    print(fit, file=sys.stderr)
    fit.states()


def chain(size):
    rng = np.random.default_rng(7)
    path = sequences.simulate(rng, sequences.metastable(rng, "sparse", size), 200_000)
    bd.fit_chain(path, progress_bar=False).timescales()


def network(y, times=None, **settings):
    fit = bd.fit_network(y, times, **settings, progress_bar=False)
    print(fit, file=sys.stderr)
    fit.predict()


def demo():
    with tempfile.TemporaryDirectory() as folder:
        main(["demo", "--figure", f"{folder}/demo.png"])


CASES = {
    "fit-small": lambda: fit((8, 30, 2), 3),
    "fit": lambda: fit((24, 500, 4)),
    "fit-large": lambda: fit((48, 1000, 10), 20),
    "model-gaussian": lambda: run_model(gaussian, bd.planted_panel(7, (24, 500, 4)).y),
    "model-poisson": lambda: run_model(poisson, counts()),
    "chain": lambda: chain(30),
    "hmm-small": lambda: hmm("poisson", 3, 500),
    "hmm": lambda: hmm("gaussian", 6, 10_000),
    "hmm-million": lambda: hmm("gaussian", 30, 1_000_000, truncation=32, num_chains=2, num_warmup=200, num_samples=100),
    "network": lambda: network(bd.planted_network(7).y),
    "vandebunt": lambda: network(*networks.vandebunt()),
    "enron": lambda: network(*networks.enron()),
    "network-1000": lambda: network(bd.planted_network(7, num_nodes=1000).y, num_warmup=60, num_samples=22),
    "demo": demo,
}

if __name__ == "__main__" and sys.argv[1:2] == ["--child"]:
    CASES[sys.argv[2]]()
elif __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        began = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", __spec__.name, "--child", case], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        outcome = "FAILED" if status else f"{time.perf_counter() - began:.0f} s, {usage.ru_maxrss / 1e6:.2f} GB"
        print(f"{case}: {outcome}", flush=True)
