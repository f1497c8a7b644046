"""Sweeps at 24 x 500 x 4 against NumPyro's `DiscreteHMCGibbs`: `python -m benchmarks.sweep_speed`.

The peer cannot find the features in any affordable time, so it starts at the planted ones.
"""

import time

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.infer import NUTS, DiscreteHMCGibbs, init_to_value

import bdfpjax as bd

PANEL = bd.planted_panel(2024, (24, 500, 4))
NUM_TIMES, NUM_OBJECTS, NUM_VARIABLES = PANEL.y.shape
NUM_SLOTS = 24
MONITORED = ("alpha", "birth_rate", "noise_scale")


def hyperparameters():
    alpha, birth_rate = (numpyro.sample(name, dist.Gamma(1, 1)) for name in ("alpha", "birth_rate"))
    return alpha, birth_rate, numpyro.sample("noise_scale", dist.HalfNormal(1))


def our_model(y):
    alpha, birth_rate, noise_scale = hyperparameters()
    prior = bd.BDFP(alpha, birth_rate, np.arange(NUM_TIMES), NUM_OBJECTS, capacity=NUM_SLOTS)
    features = prior.unpack(numpyro.sample("features", prior))
    numpyro.sample("y", bd.LinearGaussian(features, noise_scale), obs=y)


def peer_model(y):
    """A BEP with a fixed number of features, in NumPyro's own distributions."""
    alpha, birth_rate, noise_scale = hyperparameters()
    index = jnp.arange(NUM_TIMES)
    with numpyro.plate("slot", NUM_SLOTS):
        weight = numpyro.sample("weight", dist.Beta(birth_rate * NUM_TIMES / NUM_SLOTS, 1))
        start = numpyro.sample("start", dist.Categorical(logits=jnp.zeros(NUM_TIMES)))
        life = numpyro.sample("life", dist.Categorical(logits=-index * birth_rate / alpha))
        loadings = numpyro.sample("loadings", dist.Normal().expand([NUM_VARIABLES]).to_event(1))
        with numpyro.plate("object", NUM_OBJECTS):
            members = numpyro.sample("members", dist.Bernoulli(weight))
    alive = (start <= index[:, None]) & (index[:, None] <= start + life)
    mean = jnp.einsum("nk,tk,kd->tnd", members.astype(float), alive.astype(float), loadings)
    numpyro.sample("y", dist.Normal(mean, noise_scale).mask(~jnp.isnan(y)), obs=jnp.nan_to_num(y))


def measure(name, kernel, state, y, sites, num_warmup, num_samples):
    """Print and return the seconds for a sweep after warm-up, compilation excluded."""
    step, y = jax.jit(lambda state, y: kernel.sample(state, (y,), {})), jnp.asarray(y)
    for _ in range(num_warmup):
        state = jax.block_until_ready(step(state, y))
    began, draws = time.perf_counter(), []
    for _ in range(num_samples):
        state = step(state, y)
        draws.append([float(state.z[site]) for site in sites])
    seconds = time.perf_counter() - began
    worst = min(float(az.ess(column[None])) for column in np.transpose(draws))
    print(f"{name}: {1e3 * seconds / num_samples:.2f} ms a sweep, {worst / seconds:.3g} effective draws a second")
    return seconds / num_samples, state


def padded(array):
    return np.pad(array, [(0, NUM_SLOTS - len(array))] + [(0, 0)] * (array.ndim - 1))


if __name__ == "__main__":
    key, kernel = jax.random.key(0), bd.GibbsNUTS(our_model)
    ours, state = measure(
        "GibbsNUTS", kernel, kernel.init(key, 400, None, (PANEL.y,), {}), PANEL.y, MONITORED, 400, 2000
    )
    found = bd.Features(np.asarray(state.z["features"]), NUM_TIMES, NUM_OBJECTS)
    print(f"  its last draw matches {(PANEL.jaccard(found.members, found.alive).max(1) > 0.8).sum()} of 10 features")

    known = {"loadings": padded(PANEL.loadings), "weight": padded(PANEL.members.mean(1)) + 1e-3, "noise_scale": 0.5}
    kernel = DiscreteHMCGibbs(NUTS(peer_model, init_strategy=init_to_value(values=known)))
    state = kernel.init(key, 15, None, (PANEL.y,), {})
    planted = {
        "members": padded(PANEL.members).T,
        "start": padded(PANEL.alive.argmax(1)),
        "life": padded(PANEL.alive.sum(1) - 1),
    }
    state = state._replace(z=state.z | {name: jnp.asarray(value, int) for name, value in planted.items()})
    peer, _ = measure("DiscreteHMCGibbs", kernel, state, PANEL.y, MONITORED, 15, 25)
    print(f"A sweep is {peer / ours:.0f} times faster.")
