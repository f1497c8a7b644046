"""One run through each of our interfaces, with default settings."""

import contextlib
import io

import jax
import numpy as np
from numpyro.infer import MCMC

import bdfpjax as bd
from bdfpjax.cli import main
from benchmarks import models
from benchmarks.compiling import compilations
from benchmarks.problems import ENOUGH_DRAWS, effective_draws, found

MONITORED = ("alpha", "birth_rate")


def _assess(kind, fit, folder, compiled):
    posterior, is_markov = fit.idata.posterior, kind in ("chain", "hmm")
    sweeps = posterior.sizes["chain"] * (posterior.sizes["draw"] + fit._run.schedule.num_warmup)
    result = {"compiling": compiled.seconds, "sweeps": sweeps, "converged": bool(fit.convergence)}
    if is_markov:
        return result | {"effective": effective_draws(fit.timescales(1).values[..., 0])}
    features = fit.features()
    result["found"] = found(folder, features.membership > 0.5, features.alive > 0.5)
    return result | {"effective": effective_draws(*(posterior[name] for name in MONITORED))}


def fit(kind, size, folder):
    options = {"emission": "categorical"} if kind == "hmm" else {}
    with compilations() as compiled:
        result = getattr(bd, f"fit_{kind}")(np.load(folder / "y.npy"), **options, progress_bar=False)
    return lambda: _assess(kind, result, folder, compiled)


def command(kind, size, folder):
    """From the file to the tables and the report."""
    options = ["--emission", "categorical"] * (kind == "hmm")
    with compilations() as compiled, contextlib.redirect_stdout(io.StringIO()):
        main([kind, str(folder / "y.npy"), "--out", str(folder / "out"), "--quiet", *options])
    return lambda: _assess(kind, bd.load(folder / "out/fit.nc"), folder, compiled)


def model(kind, size, folder, num_warmup=400, num_samples=1000):
    """One chain. Like the peers, a Markov model is told its number of states."""
    y, is_markov = np.load(folder / "y.npy"), kind in ("chain", "hmm")
    arguments = {"chain": size[1:], "hmm": (size[1], 2 * size[1])}.get(kind, (64,))
    kernel = bd.GibbsNUTS(lambda: getattr(models, kind)(y, *arguments))
    with compilations() as compiled:
        mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=num_samples, progress_bar=False)
        mcmc.run(jax.random.key(0))
        draws = jax.device_get(mcmc.get_samples())

    def assess():
        result = {"compiling": compiled.seconds, "sweeps": num_warmup + num_samples}
        if is_markov:
            kinetics = bd.Kinetics.of(bd.SHGP(1.0, 1.0, size[1]).unpack(draws["weights"]))
            result["effective"] = effective_draws(kinetics.timescales(1).values[..., 0])
        else:
            last = bd.Features(draws["features"][-1], *y.shape[:2])
            result["found"] = found(folder, last.members, last.alive)
            result["effective"] = effective_draws(*(draws[name] for name in MONITORED))
        return result | {"converged": result["effective"] >= ENOUGH_DRAWS}

    return assess
