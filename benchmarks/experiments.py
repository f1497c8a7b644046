"""The papers' five experiments: `python -m benchmarks.experiments [NAME ...]`. See docs/experiments.md."""

import argparse
import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import logsumexp

import bdfpjax as bd
from benchmarks import beam, networks, panels, sequences

MEASURES = ("Train error", "Test error", "Train log likelihood", "Test log likelihood")
SCORED_DRAWS, HIDDEN_BLOCK = 30, 200


class Experiment(NamedTuple):
    split: Callable
    """From a random generator to the times, the training data and the test data, each NaN where the other is not."""
    repeats: int
    models: dict
    """Each goes from the split and a seed to predictions, and a function that sums the log likelihood of some data."""


def _apart(y, hidden):
    return np.where(hidden, np.nan, y), np.where(hidden, y, np.nan)


def _spanning(times, length):
    return length * (times - times[0]) / np.ptp(times)


def _standardised(train, test, axes):
    centre = np.nanmean(train, axes, keepdims=True)
    return ((each - centre) / np.nanstd(train - centre) for each in (train, test))


def split_expression(rng):
    y, times = panels.circadian_liver()
    return _spanning(times, 24 / 10), *_standardised(*_apart(y, rng.random(y.shape) < 0.2), (0, 2))


def split_marks(rng):
    y, times = panels.chipseq_five_cells()
    return _spanning(times, 21 / 3), *_apart(y, rng.random(y.shape) < 0.2)


def split_friendships(rng):
    y, times = networks.vandebunt()
    hidden = np.triu(rng.random(y.shape) < 0.1, 1)
    return _spanning(times, 20 / 4), *_apart(y, hidden | hidden.swapaxes(1, 2))


def split_counts(rng):
    y = sequences.REAL["chipseq_chr21"]()[0][:20_000]
    return None, *_apart(y, rng.random(y.shape) < 0.2)


def split_current(rng):
    y = sequences.REAL["ion_channel"]()[0][:10_000, None]
    hidden = np.repeat(rng.permutation(len(y) // HIDDEN_BLOCK) % 5 == 0, HIDDEN_BLOCK)
    return None, *_standardised(*_apart(y, hidden[:, None]), 0)


def feature_models(fit, independent, truncation, num_warmup, num_samples):
    def run(times, train, _, seed, **options):
        length = {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": 1}
        result = fit(train, times, seed=seed, progress_bar=False, **length, **options)
        # A network's score counts each pair once, and its arrays hold each twice.
        return result.predict(), lambda y: result.score(y) * (2 if fit is bd.fit_network else 1)

    def separately(times, train, test, seed, **options):
        """One network of all the waves would need a weight between every two of all their features."""
        each = [run(times[:1], wave[None], None, seed, **options) for wave in train]
        means, scores = zip(*each, strict=True)
        return np.concatenate(means), lambda y: sum(score(wave[None]) for score, wave in zip(scores, y, strict=True))

    baseline = separately if fit is bd.fit_network else run
    return {
        "BEP, paper's preset": partial(run, prior="bep", truncation=truncation, preset="paper"),
        f"Independent {independent}, paper's preset": partial(baseline, prior="ibp", preset="paper"),
        "Default": run,
    }


@jax.jit(static_argnums=0)
def _by_entry(family, draw, train, y):
    """Given one draw and the training data: each entry's mean, and the log density of that entry of `y`."""

    def predictions(matrix, start, likelihoods, reverse):
        def step(law, likelihood):
            following = (law * likelihood) @ matrix
            return following / following.sum(), law

        return jax.lax.scan(step, start, likelihoods, reverse=reverse)[1]

    likelihoods, matrix = jax.nn.softmax(family.table(train, **draw.emissions)), draw.matrix + 1e-100
    weights = predictions(matrix, draw.initial + 1e-100, likelihoods, False) * likelihoods
    weights *= predictions(matrix.T, jnp.ones(len(matrix)), likelihoods, True)
    weights /= weights.sum(1, keepdims=True)
    log_densities = family.log_density(y[:, None], **draw.emissions)
    means = draw.emissions["rate" if family is beam.Poisson else "mean"]
    return weights @ means, jax.nn.logsumexp(log_densities + jnp.log(weights)[..., None], 1)


def _averaged(family, draws, train, test):
    """All the hidden Markov models are scored by this one function, from the states that each draw uses."""

    def padded(draw):
        spare = -len(draw.initial) % beam.GRAIN
        emissions = {name: np.pad(each, ((0, spare), (0, 0)), "edge") for name, each in draw.emissions.items()}
        matrix = draw.matrix / np.maximum(draw.matrix.sum(1, keepdims=True), 1e-300)
        return beam.Draw(np.pad(draw.initial, (0, spare)), np.pad(matrix, (0, spare)), emissions)

    kept, whole = draws[:: max(len(draws) // SCORED_DRAWS, 1)], np.fmax(train, test)
    with jax.enable_x64():
        means, terms = zip(
            *(jax.device_get(_by_entry(family, padded(each), train, whole)) for each in kept), strict=True
        )
    return np.mean(means, 0), lambda y: (logsumexp(terms, 0) - np.log(len(kept)))[~np.isnan(y)].sum()


def hidden_models(emission, family, truncation, num_warmup=700, num_samples=300):
    def ours(_, train, test, seed, **options):
        length = {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": 1}
        fit = bd.fit_hmm(train, emission, seed=seed, progress_bar=False, **length, **options)
        emissions, draws = fit.emissions(), []
        for number, (used, matrix) in enumerate(zip(fit.used().values[0], fit.transition_matrix()[0], strict=True)):
            own = {name: each.values[0, number, used] for name, each in emissions.items()}
            draws.append(beam.Draw(np.full(used.sum(), 1 / used.sum()), matrix.values[used][:, used], own))
        return _averaged(family, draws, train, test)

    def infinite(_, train, test, seed):
        return _averaged(family, beam.sample(family, train, truncation, num_warmup, num_samples, seed), train, test)

    return {
        "SHGP, paper's preset": partial(ours, preset="paper", truncation=truncation),
        "Non-reversible, paper's preset": partial(ours, prior="hgp", preset="paper", truncation=truncation),
        "Infinite HMM, beam sampler": infinite,
        "Default": ours,
    }


EXPERIMENTS = {
    "expression": Experiment(split_expression, 7, feature_models(bd.fit_features, "IBPs", 10, 500, 200)),
    "marks": Experiment(split_marks, 7, feature_models(bd.fit_features, "IBPs", 3, 500, 200)),
    "friendships": Experiment(split_friendships, 7, feature_models(bd.fit_network, "LFRMs", 4, 200, 800)),
    "counts": Experiment(split_counts, 10, hidden_models("poisson", beam.Poisson, 30)),
    "current": Experiment(split_current, 10, hidden_models("gaussian", beam.Gaussian, 15)),
}


def measure(experiment, model, repeat):
    """The `MEASURES` of one run. Every model sees the same split in the same repeat."""
    times, *parts = experiment.split(np.random.default_rng(repeat))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        predicted, log_likelihood = experiment.models[model](times, *parts, repeat)
    errors = [np.sqrt(np.nanmean((predicted - each) ** 2)) for each in parts]
    return [*map(float, errors), *(float(log_likelihood(each) / np.isfinite(each).sum()) for each in parts)]


def table(results):
    """Means and standard deviations over the repeats; and the gain over the first model, repeat by repeat."""
    rows, first = {}, next(iter(results.values()))
    for model, each in results.items():
        cells = [f"{mean:.4f} ± {sd:.4f}" for mean, sd in zip(each.mean(0), each.std(0, ddof=1), strict=True)]
        wins = f"{(each[:, 1] < first[:, 1]).sum()}, {(each[:, 3] > first[:, 3]).sum()}"
        rows[model] = [*cells, "" if each is first else wins]
    return pd.DataFrame.from_dict(rows, "index", columns=[*MEASURES, "Wins"]).rename_axis("Model").to_markdown()


def run(name, folder):
    """Finished runs are kept in the folder, so that an interrupted experiment goes on where it stopped."""
    experiment, results = EXPERIMENTS[name], {}
    for number, model in enumerate(experiment.models):
        paths = [folder / f"{name}-{number}-{repeat}.json" for repeat in range(experiment.repeats)]
        for repeat, path in enumerate(paths):
            if not path.exists():
                path.write_text(json.dumps(measure(experiment, model, repeat)))
        results[model] = np.array([json.loads(path.read_text()) for path in paths])
    return table(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(EXPERIMENTS), help=f"any of {', '.join(EXPERIMENTS)}")
    parser.add_argument("--out", type=Path, default=Path("build/experiments"), help="default: %(default)s")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        print(f"{name}\n\n{run(name, options.out)}\n", flush=True)
