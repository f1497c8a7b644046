"""NumPyro models on our priors, and their nearest equivalents in NumPyro's own distributions."""

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import plate, sample

import bdfpjax as bd


def _rates():
    return sample("alpha", dist.Gamma(1, 1)), sample("birth_rate", dist.Gamma(1, 5))


def _features(y, num_slots):
    prior = bd.BDFP(*_rates(), np.arange(len(y)), y.shape[1], capacity=num_slots)
    return prior.unpack(sample("features", prior))


def _plain_features(y, num_slots):
    """A BEP with a fixed number of features: `members[object, slot]` and `alive[time, slot]`."""
    (alpha, birth_rate), index = _rates(), jnp.arange(len(y))
    with plate("slot", num_slots):
        share = sample("share", dist.Beta((alpha + birth_rate * len(y)) / num_slots, 1))
        start = sample("start", dist.Categorical(logits=jnp.zeros(len(y))))
        life = sample("life", dist.Categorical(logits=-index * birth_rate / alpha))
        with plate("object", y.shape[1]):
            members = sample("members", dist.Bernoulli(share))
    return members.astype(float), ((start <= index[:, None]) & (index[:, None] <= start + life)).astype(float)


def features(y, num_slots):
    sample("y", bd.LinearGaussian(_features(y, num_slots), sample("noise_scale", dist.HalfNormal(1))), obs=y)


def plain_features(y, num_slots):
    loadings = sample("loadings", dist.Normal().expand([num_slots, y.shape[2]]).to_event())
    mean = jnp.einsum("nk,tk,kd->tnd", *_plain_features(y, num_slots), loadings)
    sample("y", dist.Normal(mean, sample("noise_scale", dist.HalfNormal(1))).mask(~jnp.isnan(y)), obs=jnp.nan_to_num(y))


def _offset(y, background):
    """A bias for each time, and perhaps a lasting effect of each node and each pair."""
    bias = sample("bias", dist.Normal(-3, 3).expand([len(y), 1, 1]).to_event())
    if not background:
        return bias
    nodes = sample("sociability_scale", dist.HalfNormal(1)) * sample(
        "sociability", dist.Normal().expand(y.shape[2:]).to_event()
    )
    return bias + nodes + nodes[:, None] + 2 * sample("ties", dist.Normal().expand(y.shape[1:]).to_event())


def network(y, num_slots, background=False):
    groups = _features(y, num_slots)
    with groups.plate():
        weights = sample("weights", dist.Normal(3, 1.5))
    sample("y", bd.SigmoidNetwork(groups, weights, _offset(y, background)), obs=y)


def plain_network(y, num_slots, background=False):
    members, alive = _plain_features(y, num_slots)
    weights = sample("weights", dist.Normal(3, 1.5).expand([num_slots]).to_event())
    logits = ((alive * weights)[:, None] * members) @ members.T + _offset(y, background)
    seen = ~jnp.isnan(y) & ~np.tri(y.shape[1], dtype=bool)
    sample("y", dist.Bernoulli(logits=logits).mask(seen), obs=jnp.nan_to_num(y))


def _transitions(size):
    prior = bd.SHGP(sample("alpha0", dist.Gamma(2, 1)), sample("alpha", dist.Gamma(1, 1)), size, normalised=True)
    return prior.unpack(sample("weights", prior))


def chain(y, size):
    sample("y", bd.MarkovChain(_transitions(size), len(y)), obs=y)


def hmm(y, size, num_symbols):
    family = bd.CategoricalEmissions(size, num_symbols, concentration=0.2)
    sample("y", bd.HiddenMarkov(_transitions(size), family.unpack(sample("emissions", family)), len(y)), obs=y)
