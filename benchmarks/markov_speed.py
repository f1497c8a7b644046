"""Markov samplers against their peers, compilation excluded: `python -m benchmarks.markov_speed [PART ...]`."""

import sys
import time

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
from deeptime.markov import TransitionCountEstimator
from deeptime.markov.hmm import BayesianHMM, DiscreteOutputModel, HiddenMarkovModel
from deeptime.markov.msm import MarkovStateModel
from dynamax.hidden_markov_model.inference import hmm_filter, hmm_posterior_sample
from numpyro import distributions as dist
from numpyro import sample

import bdfpjax as bd
from bdfpjax.markov import messages, paths
from bdfpjax.numerics.keys import fast_key
from benchmarks.coverage import bayesian_msm
from benchmarks.sequences import metastable, simulate

KEY = jax.random.key(0)


def seconds(function, *arguments, repeats=15):
    """The median, after one call to compile."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - began)
    return np.median(times[1:])


def report(name, ours, theirs):
    print(f"{name}: {1e3 * ours:.2f} ms against {1e3 * theirs:.2f} ms, {theirs / ours:.1f} times faster", flush=True)


def sticky_chain(num_steps, size):
    rng = np.random.default_rng(size)
    weights = rng.random((size, size))
    weights += weights.T + 10 * size * np.eye(size)
    return rng, weights / weights.sum(1, keepdims=True), simulate(rng, weights, num_steps)


def sweeps():
    """Whole sweeps on symbols, which is what `BayesianHMM` takes. Ours include their share of splits and merges."""
    for num_steps, size in [(10_000, 4), (20_000, 30)]:
        rng, matrix, path = sticky_chain(num_steps, size)
        y = np.where(rng.random(num_steps) < 0.8, path, rng.integers(0, size, num_steps))

        def model(y, size=size):
            prior = bd.SHGP(
                sample("alpha0", dist.Gamma(2, 1)), sample("alpha", dist.Gamma(1, 1)), size, normalised=True
            )
            family = bd.CategoricalEmissions(size, size, concentration=0.2)
            parts = prior.unpack(sample("weights", prior)), family.unpack(sample("emissions", family))
            sample("y", bd.HiddenMarkov(*parts, len(y)), obs=y)

        kernel = bd.GibbsNUTS(model)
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
        report(
            f"sweep, {num_steps} x {size} ({state.num_states} in use)",
            seconds(hundred, state, y, repeats=7) / 100,
            theirs,
        )


def messages_and_paths():
    """20,000 steps x 30 states, Poisson emissions included."""
    rng, matrix, path = sticky_chain(20_000, 30)
    family, log_rates = bd.PoissonEmissions(30), jnp.linspace(0, 4, 30)[:, None]
    data = family.prepare(jnp.asarray(rng.poisson(np.exp(log_rates)[path]).T, float), None)
    law, starts = messages.LogLaw(jnp.log(matrix), jnp.log(jnp.full(30, 1 / 30))), jnp.arange(len(path)) == 0

    def peer(law, log_rates, data):
        return jnp.exp(law.initial), jnp.exp(law.matrix), family.table(log_rates, data).T

    def our_path(law, log_rates, data, path):
        return paths.update_path(fast_key(KEY), law, lambda part: family.table(log_rates, part), data, starts, path)

    def our_likelihood(law, log_rates, data):
        return messages.log_likelihood(law, family.table(log_rates, data).T, starts)

    inputs = law, log_rates, data
    theirs = seconds(jax.jit(lambda *each: hmm_posterior_sample(KEY, *peer(*each))[1]), *inputs)
    report("path draw", seconds(jax.jit(our_path), *inputs, jnp.asarray(path, jnp.int32)), theirs)
    both = our_likelihood, lambda *each: hmm_filter(*peer(*each)).marginal_loglik
    report("likelihood and gradient", *(seconds(jax.jit(jax.value_and_grad(each, (0, 1))), *inputs) for each in both))


def effective_draws():
    """One chain each on 200,000 steps, for the worse of the slowest timescale and one stationary probability.

    Ours is a whole second call of `fit_chain`: counting, warm-up and every draw's eigenvalues are included.
    """
    for shape, size in [("basins", 30), ("sparse", 30), ("basins", 100)]:
        rng = np.random.default_rng(size)
        path = simulate(rng, metastable(rng, shape, size), 200_000)
        for count in (1, 3000):
            began = time.perf_counter()
            fit = bd.fit_chain(path, num_chains=1, num_samples=count, progress_bar=False)
        elapsed = time.perf_counter() - began
        ours = (
            min(float(az.ess(each.values[..., 0])) for each in (fit.timescales(1), fit.stationary_distribution()))
            / elapsed
        )
        counts, began = TransitionCountEstimator(1, "sample").fit_fetch(path).submodel_largest(), time.perf_counter()
        draws = bayesian_msm(counts, 3000)
        elapsed = time.perf_counter() - began
        columns = np.transpose([[draw.timescales(1)[0], draw.stationary_distribution[0]] for draw in draws])
        theirs = min(float(az.ess(column[None])) for column in columns) / elapsed
        print(
            f"{shape}, {size} states: {ours:.0f} effective draws/s against {theirs:.3g}, {ours / theirs:.0f} times",
            flush=True,
        )


PARTS = {"sweeps": sweeps, "paths": messages_and_paths, "chains": effective_draws}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
