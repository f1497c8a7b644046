"""Sweeps on networks, compilation excluded: `python -m benchmarks.network_speed [peer] [scaling]`."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.infer import NUTS, DiscreteHMCGibbs

import bdfpjax as bd
from benchmarks import networks
from benchmarks.sweep_speed import measure

NUM_SLOTS = 96
MONITORED = ("alpha", "birth_rate", "sociability_scale")


def shared_sites(num_times, num_nodes):
    """The hyperparameters and the offset: a bias for each time, and a lasting effect of each node and each pair."""
    alpha, birth_rate = numpyro.sample("alpha", dist.Gamma(1, 1)), numpyro.sample("birth_rate", dist.Gamma(1, 5))
    bias = numpyro.sample("bias", dist.Normal(-3, 3).expand([num_times, 1, 1]).to_event())
    scale = numpyro.sample("sociability_scale", dist.HalfNormal(1))
    nodes = scale * numpyro.sample("sociability", dist.Normal().expand([num_nodes]).to_event())
    ties = 2 * numpyro.sample("ties", dist.Normal().expand([num_nodes, num_nodes]).to_event())
    return alpha, birth_rate, bias + nodes + nodes[:, None] + ties


def our_model(y):
    alpha, birth_rate, offset = shared_sites(*y.shape[:2])
    prior = bd.BDFP(alpha, birth_rate, np.arange(len(y)), y.shape[1], capacity=NUM_SLOTS)
    features = prior.unpack(numpyro.sample("features", prior))
    with features.plate():
        weights = numpyro.sample("weights", dist.Normal(3, 1.5))
    numpyro.sample("y", bd.SigmoidNetwork(features, weights, offset), obs=y)


def peer_model(y):
    """A BEP with a fixed number of features, in NumPyro's own distributions."""
    (alpha, birth_rate, offset), index = shared_sites(*y.shape[:2]), jnp.arange(len(y))
    with numpyro.plate("slot", NUM_SLOTS):
        share = numpyro.sample("share", dist.Beta((alpha + birth_rate * len(y)) / NUM_SLOTS, 1))
        start = numpyro.sample("start", dist.Categorical(logits=jnp.zeros(len(y))))
        life = numpyro.sample("life", dist.Categorical(logits=-index * birth_rate / alpha))
        weights = numpyro.sample("weights", dist.Normal(3, 1.5))
        with numpyro.plate("node", y.shape[1]):
            members = numpyro.sample("members", dist.Bernoulli(share)).astype(float)
    alive = (start <= index[:, None]) & (index[:, None] <= start + life)
    logits = ((alive * weights)[:, None] * members) @ members.T + offset
    seen = ~jnp.isnan(y) & ~np.tri(y.shape[1], dtype=bool)
    numpyro.sample("y", dist.Bernoulli(logits=logits).mask(seen), obs=jnp.nan_to_num(y))


def peer():
    y, key = networks.vandebunt()[0], jax.random.key(0)
    ours, theirs = bd.GibbsNUTS(our_model), DiscreteHMCGibbs(NUTS(peer_model))
    fast, _ = measure("GibbsNUTS", ours, ours.init(key, 400, None, (y,), {}), y, MONITORED, 400, 4000)
    slow, _ = measure("DiscreteHMCGibbs", theirs, theirs.init(key, 100, None, (y,), {}), y, MONITORED, 100, 150)
    print(f"A sweep on vandebunt is {slow / fast:.0f} times faster.")


def scaling():
    """The default model on six planted groups and 10 waves, after warm-up."""
    for num_nodes, count in [(100, 200), (316, 60), (1000, 15)]:
        y = bd.planted_network(7, num_nodes=num_nodes).y
        fit = bd.fit_network(y, num_chains=1, num_warmup=100, num_samples=1, progress_bar=False)
        began = time.perf_counter()
        fit = fit.resume(count, progress_bar=False)
        seconds = (time.perf_counter() - began) / count
        print(
            f"{num_nodes} nodes: {1e3 * seconds:.0f} ms a sweep, {1e9 * seconds / (y.size / 2):.0f} ns a pair; {fit}",
            flush=True,
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["peer", "scaling"]:
        {"peer": peer, "scaling": scaling}[part]()
