"""Sweeps of the feature models, compilation excluded."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS, DiscreteHMCGibbs, init_to_value

import bdfpjax as bd
from benchmarks import models, networks
from benchmarks.fresh import compare, seconds
from benchmarks.problems import SEED, effective_draws
from benchmarks.variational import LARGE_PANEL

KEY = jax.random.key(0)


def _measure(kernel, y, sites, num_warmup, num_samples, change=lambda state: state, start=None):
    """The seconds for a sweep after warm-up, and the effective draws a second of the worst site."""
    y = jnp.asarray(y, float)
    step, state = (
        jax.jit(lambda state, y: kernel.sample(state, (y,), {})),
        change(kernel.init(KEY, num_warmup, start, (y,), {})),
    )
    for _ in range(num_warmup):
        state = jax.block_until_ready(step(state, y))
    began, draws = time.perf_counter(), []
    for _ in range(num_samples):
        state = step(state, y)
        draws.append([float(state.z[site]) for site in sites])
    elapsed = time.perf_counter() - began
    return elapsed / num_samples, effective_draws(*np.transpose(draws)) / elapsed


def _report(problem, ours, theirs):
    compare(problem, "`DiscreteHMCGibbs`", ours[0], theirs[0])
    compare("Effective draws a second", "", ours[1], theirs[1], is_rate=True)


def _padded(array, num_slots):
    return np.pad(array, [(0, num_slots - len(array))] + [(0, 0)] * (array.ndim - 1))


def panel(num_slots=24, sites=("alpha", "birth_rate", "noise_scale")):
    """The peer cannot find the features in any affordable time, so it starts at the planted ones."""
    planted = bd.planted_panel(SEED, (24, 500, 4))
    ours = _measure(bd.GibbsNUTS(lambda y: models.features(y, num_slots + 8)), planted.y, sites, 400, 1000)
    members, alive, loadings = (_padded(each, num_slots) for each in planted[2:])
    start = init_to_value(values={"loadings": loadings, "share": members.mean(1) + 1e-3, "noise_scale": 0.5})
    known = {"members": members.T, "start": alive.argmax(1), "life": np.maximum(alive.sum(1) - 1, 0)}

    def plant(state):
        return state._replace(z=state.z | {name: jnp.asarray(value, int) for name, value in known.items()})

    kernel = DiscreteHMCGibbs(NUTS(lambda y: models.plain_features(y, num_slots), init_strategy=start))
    _report("A sweep, 24 x 500 x 4 with 20% missing", ours, _measure(kernel, planted.y, sites, 5, 12, plant))


def network(num_slots=96, sites=("alpha", "birth_rate", "sociability_scale")):
    y = networks.vandebunt()[0]
    ours = _measure(bd.GibbsNUTS(lambda y: models.network(y, num_slots, True)), y, sites, 400, 1500)
    theirs = _measure(DiscreteHMCGibbs(NUTS(lambda y: models.plain_network(y, num_slots, True))), y, sites, 50, 80)
    _report("A sweep on van de Bunt's network", ours, theirs)


def large_panel(num_slots=160):
    """From the planted features, after a warm-up that is too short to search."""
    for missing in (0, 0.2):
        planted = bd.planted_panel(SEED, LARGE_PANEL[:3], LARGE_PANEL[3], missing=missing)
        parts = [jnp.asarray(each, float) for each in planted[2:]]
        reconstruction = seconds(jax.jit(lambda *each: jnp.einsum("kn,kt,kd->tnd", *each)), *parts)
        members, alive, loadings = (_padded(each, num_slots) for each in planted[2:])
        packed = bd.Features.from_spans(alive.argmax(1), alive.argmax(1) + alive.sum(1), members, len(planted.y)).packed
        kernel = bd.GibbsNUTS(lambda y: models.features(y, num_slots))

        def plant(state, loadings=loadings):
            masses = {"inverse_mass_matrix": jnp.array([0.01, 0.01, 1 / planted.y.size], float)}  # noqa: B023
            return state._replace(
                latents={"y": jnp.asarray(loadings, float)}, adapt_state=state.adapt_state._replace(**masses)
            )

        start = {"features": packed, "noise_scale": np.log(0.5), "alpha": 0.0, "birth_rate": -2.0}
        sweep = _measure(kernel, planted.y, ["alpha"], 10, 15, plant, start)[0]
        compare(
            f"A sweep, 200 x 2,000 x 20, 100 features, {missing:.0%} missing", "One `einsum`", sweep, reconstruction
        )
