"""Markov samplers against their peers, compilation excluded."""

import time
from functools import cache, partial

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
from deeptime.markov import TransitionCountEstimator
from deeptime.markov.hmm import BayesianHMM, DiscreteOutputModel, HiddenMarkovModel
from deeptime.markov.msm import MarkovStateModel
from dynamax.hidden_markov_model import inference, parallel_inference

import bdfpjax as bd
from bdfpjax.markov import messages, paths
from bdfpjax.numerics.keys import fast_key
from benchmarks import models
from benchmarks.coverage import bayesian_msm
from benchmarks.fresh import compare, seconds
from benchmarks.problems import SEED
from benchmarks.sequences import metastable, simulate

KEY = jax.random.key(0)


def sticky_chain(num_steps, size):
    rng = np.random.default_rng(SEED + size)
    weights = rng.random((size, size))
    weights += weights.T + 10 * size * np.eye(size)
    return rng, weights / weights.sum(1, keepdims=True), simulate(rng, weights, num_steps)


def sweeps():
    """Whole sweeps on symbols, which is what `BayesianHMM` takes. Ours include their share of splits and merges."""
    for num_steps, size in [(10_000, 4), (20_000, 30)]:
        rng, matrix, path = sticky_chain(num_steps, size)
        y = np.where(rng.random(num_steps) < 0.8, path, rng.integers(0, size, num_steps))

        kernel = bd.GibbsNUTS(lambda y, size=size: models.hmm(y, size, size))
        hundred = jax.jit(
            lambda state, y, step=kernel.sample: jax.lax.fori_loop(0, 100, lambda _, now: step(now, (y,), {}), state)
        )
        state = kernel.init(KEY, 500, None, (y,), {})
        for _ in range(5):
            state = hundred(state, y)
        start = HiddenMarkovModel(
            MarkovStateModel(matrix, count_model=TransitionCountEstimator(1, "sliding").fit_fetch(path)),
            DiscreteOutputModel(0.8 * np.eye(size) + 0.2 / size),
            initial_count=np.ones(size),
            observation_symbols=np.arange(size),
            observation_symbols_full=np.arange(size),
        )
        theirs = seconds(lambda y, start=start: BayesianHMM(start, n_samples=30).fit([y]), y, repeats=3) / 30
        ours = seconds(hundred, state, y, repeats=7) / 100
        compare(f"A sweep, {num_steps:,} steps x {size} states", "deeptime's `BayesianHMM`", ours, theirs)


def against_dynamax(num_steps, parallel):
    """Compiles, and returns the function that times. There are 30 states, and Poisson emissions are included."""
    rng, matrix, path = sticky_chain(num_steps, 30)
    module, name = (parallel_inference, "dynamax in parallel") if parallel else (inference, "dynamax")
    family, log_rates = bd.PoissonEmissions(30), jnp.linspace(0, 4, 30)[:, None]
    data = family.prepare(jnp.asarray(rng.poisson(np.exp(log_rates)[path]).T, float), None)
    law, starts = messages.LogLaw(jnp.log(matrix), jnp.log(jnp.full(30, 1 / 30))), jnp.arange(len(path)) == 0

    def peer(law, log_rates, data):
        return jnp.exp(law.initial), jnp.exp(law.matrix), family.table(log_rates, data).T

    def our_path(law, log_rates, data, path):
        return paths.update_path(fast_key(KEY), law, lambda part: family.table(log_rates, part), data, starts, path)

    def our_likelihood(law, log_rates, data):
        return messages.log_likelihood(law, family.table(log_rates, data).T, starts)

    def whole_path(law, log_rates, data):
        return paths.draw_path(fast_key(KEY), law, lambda part: family.table(log_rates, part), data, starts)

    def compiled(function, *more):
        inputs = law, log_rates, data, *more
        return partial(jax.jit(function).lower(*inputs).compile(), *inputs)

    their_path = compiled(lambda *each: module.hmm_posterior_sample(KEY, *peer(*each))[1])
    both = our_likelihood, lambda *each: module.hmm_filter(*peer(*each)).marginal_loglik
    races = {
        f"A path in blocks, {num_steps:,} x 30": (compiled(our_path, jnp.asarray(path, jnp.int32)), their_path),
        "An independent path": (compiled(whole_path), their_path),
        "The likelihood and its gradient": [compiled(jax.value_and_grad(each, (0, 1))) for each in both],
    }
    timed = cache(seconds)
    return lambda: [(problem, name, *map(timed, pair)) for problem, pair in races.items()]


def messages_and_paths():
    for race in against_dynamax(20_000, parallel=False)():
        compare(*race)


def effective_draws():
    """One chain each on 200,000 steps, for the worse of the slowest timescale and one stationary probability.

    Ours is a whole second call of `fit_chain`: counting, warm-up and every draw's eigenvalues are included.
    """
    for shape, size in [("basins", 30), ("sparse", 30), ("basins", 100)]:
        rng = np.random.default_rng(SEED + size)
        path = simulate(rng, metastable(rng, shape, size), 200_000)
        for count in (1, 2000):
            began = time.perf_counter()
            fit = bd.fit_chain(path, num_chains=1, num_samples=count, progress_bar=False)
        elapsed = time.perf_counter() - began
        ours = (
            min(float(az.ess(each.values[..., 0])) for each in (fit.timescales(1), fit.stationary_distribution()))
            / elapsed
        )
        counts, began = TransitionCountEstimator(1, "sample").fit_fetch(path).submodel_largest(), time.perf_counter()
        draws = bayesian_msm(counts, 1000)
        elapsed = time.perf_counter() - began
        columns = np.transpose([[draw.timescales(1)[0], draw.stationary_distribution[0]] for draw in draws])
        theirs = min(float(az.ess(column[None])) for column in columns) / elapsed
        problem = f"Effective draws a second: 200,000 observed steps, {size} states, {shape}"
        compare(problem, "deeptime's `BayesianMSM`", ours, theirs, is_rate=True)
