"""The general path, real networks, and the largest inputs."""

import jax
import numpy as np
import numpyro
from numpyro import distributions as dist

import bdfpjax as bd
from benchmarks import networks, sequences


def counts_model():
    panel = bd.planted_panel(7, (24, 200, 1))
    y = np.random.default_rng(0).poisson(0.3 + np.einsum("kt,kn,k->tn", panel.alive, panel.members, np.arange(3, 13)))

    def model():
        alpha, birth_rate = (numpyro.sample(name, dist.Gamma(1, 1)) for name in ("alpha", "birth_rate"))
        prior = bd.BDFP(alpha, birth_rate, np.arange(len(y)), y.shape[1], capacity=32)
        features = prior.unpack(numpyro.sample("features", prior))
        with features.plate():
            effect = numpyro.sample("effect", dist.Gamma(3, 0.5))
        numpyro.sample("y", dist.Poisson(0.3 + features.allocation() @ effect), obs=y)

    mcmc = numpyro.infer.MCMC(bd.GibbsNUTS(model), num_warmup=500, num_samples=500, progress_bar=False)
    mcmc.run(jax.random.key(0))
    jax.block_until_ready(mcmc.get_samples())


def vandebunt():
    bd.fit_network(*networks.vandebunt(), progress_bar=False).predict()


def thousand_nodes():
    bd.fit_network(bd.planted_network(7, num_nodes=1000).y, num_warmup=60, num_samples=22, progress_bar=False).predict()


def million_steps():
    y = sequences.planted_hmm(7, "gaussian", 30, 1_000_000)[0]
    bd.fit_hmm(y, truncation=32, num_chains=2, num_warmup=200, num_samples=100, progress_bar=False).states()
