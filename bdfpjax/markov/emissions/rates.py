"""Poisson and negative binomial emissions, with size factors."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro.distributions import Distribution, NegativeBinomial2, Poisson, constraints

from bdfpjax.markov.emissions.base import (
    Channels,
    EmissionPrior,
    Emissions,
    Parameters,
    Posterior,
    impossible_unless,
    is_count,
    log_factorial,
    observed_part,
    step_shape_of,
    sum_by_state,
    sum_over_channels,
)
from bdfpjax.markov.paths import Data, Path
from bdfpjax.numerics.draws import accepts, log_gamma, open_uniform, to_normal
from bdfpjax.numerics.gammas import log_gamma_density, log_gamma_ratio

# How much wider than the moment estimates' own errors the negative binomial's proposals are, in variance.
PROPOSAL_INFLATION = 1.5


class _Gamma(NamedTuple):
    shape: Float[Array, "state channel"]
    rate: Float[Array, "state channel"]

    def sample(self, key: PRNGKeyArray) -> Parameters:
        return log_gamma(key, self.shape) - jnp.log(self.rate)

    def by_channel(self, log_rate: Parameters) -> Float[Array, "state channel"]:
        return log_gamma_density(log_rate, self.shape, self.rate)

    def log_prob(self, log_rate: Parameters) -> Float[Array, " state"]:
        return self.by_channel(log_rate).sum(1)


class PoissonEmissions(EmissionPrior):
    """Each state has a rate in each channel, `Gamma(concentration, concentration / mean_rate)`.

    Without `num_channels`, each step is one count. Each hyperparameter is one number or one for each channel.
    """

    arg_constraints: ClassVar = {"mean_rate": constraints.positive, "concentration": constraints.positive}
    _parameters_per_channel = 1

    def __init__(
        self,
        num_states: int,
        num_channels: int | None = None,
        *,
        mean_rate: Float[ArrayLike, "*#channel"] = 1.0,
        concentration: Float[ArrayLike, "*#channel"] = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.mean_rate, self.concentration = jnp.asarray(mean_rate, float), jnp.asarray(concentration, float)
        num_parameters = self._parameters_per_channel * (num_channels or 1)
        super().__init__(num_states, num_parameters, step_shape_of(num_channels), validate_args)

    def unpack(
        self, value: Float[ArrayLike, "*batch state parameter"], size_factors: ArrayLike | None = None
    ) -> Emissions:
        """The emissions in a value of this distribution. `size_factors` multiply every state's rate."""
        return self._unpack(value, size_factors)

    def named(self, parameters: Float[Array, "*batch state parameter"]) -> dict[str, Array]:
        return {"rate": jnp.exp(parameters)}

    def signature(self, parameters: Parameters) -> Float[Array, "state channel"]:
        return jnp.exp(parameters[:, : self.num_channels] / 4)

    def prepare(self, y: Channels, covariate: Channels | None) -> Data:
        counts, known = observed_part(y)
        return jnp.concatenate([counts, known if covariate is None else jnp.where(known > 0, covariate, 0)])

    def base(self, y: Channels, covariate: Channels | None) -> Float[Array, " step"]:
        counts, sizes = jnp.split(self.prepare(jnp.where(is_count(y), y, jnp.nan), covariate), 2)
        return impossible_unless(is_count(y), y) + (xlogy(counts, sizes + (counts == 0)) - log_factorial(counts)).sum(0)

    def table(self, parameters: Parameters, data: Data) -> Float[Array, "state step"]:
        return jnp.matmul(jnp.concatenate([parameters, -jnp.exp(parameters)], 1), data, precision="highest")

    def _rate_posterior(self, counts: Array, sizes: Array) -> _Gamma:
        return _Gamma(self.concentration + counts, self.concentration / self.mean_rate + sizes)

    def posterior(self, data: Data, path: Path, num_states: int) -> Posterior:
        return self._rate_posterior(*jnp.split(sum_by_state(data, path, num_states), 2, 1))

    def law(self, parameters: Float[Array, "step parameter"], covariate: Channels | None) -> Distribution:
        return Poisson(jnp.exp(parameters) * (1 if covariate is None else covariate.T), validate_args=False)


class _RateAndDispersion(NamedTuple):
    rate: _Gamma
    loc: Float[Array, "state channel"]
    scale: Float[Array, "state channel"]

    def sample(self, key: PRNGKeyArray) -> Parameters:
        rate_key, other_key = jax.random.split(key)
        log_dispersion = self.loc + self.scale * to_normal(open_uniform(other_key, *self.loc.shape))
        return jnp.concatenate([self.rate.sample(rate_key), log_dispersion], 1)

    def by_channel(self, parameters: Parameters) -> Float[Array, "state channel"]:
        log_rate, log_dispersion = jnp.split(parameters, 2, 1)
        return self.rate.by_channel(log_rate) + norm.logpdf(log_dispersion, self.loc, self.scale)

    def log_prob(self, parameters: Parameters) -> Float[Array, " state"]:
        return self.by_channel(parameters).sum(1)


def _negative_binomial(log_rate: Array, log_dispersion: Array, counts: Array, sizes: Array) -> Array:
    shape = jnp.exp(-log_dispersion)
    spread = (counts + shape) * jnp.log1p(sizes * jnp.exp(log_rate + log_dispersion))
    return log_gamma_ratio(shape, counts) + counts * (log_rate + log_dispersion) - spread


class NegativeBinomialEmissions(PoissonEmissions):
    """Each state has a rate and a dispersion in each channel: the variance is `mean + dispersion · mean²`.

    Rates have the prior of `PoissonEmissions`, and dispersions `LogNormal(log(dispersion), dispersion_spread)`.
    """

    arg_constraints: ClassVar = PoissonEmissions.arg_constraints | {
        "dispersion": constraints.positive,
        "dispersion_spread": constraints.positive,
    }
    _parameters_per_channel = 2

    def __init__(
        self,
        num_states: int,
        num_channels: int | None = None,
        *,
        mean_rate: Float[ArrayLike, "*#channel"] = 1.0,
        concentration: Float[ArrayLike, "*#channel"] = 1.0,
        dispersion: Float[ArrayLike, "*#channel"] = 0.1,
        dispersion_spread: Float[ArrayLike, "*#channel"] = 1.5,
        validate_args: bool | None = None,
    ) -> None:
        self.dispersion, self.dispersion_spread = dispersion, dispersion_spread
        shared = {"mean_rate": mean_rate, "concentration": concentration}
        super().__init__(num_states, num_channels, validate_args=validate_args, **shared)

    def named(self, parameters: Float[Array, "*batch state parameter"]) -> dict[str, Array]:
        return dict(zip(["rate", "dispersion"], jnp.split(jnp.exp(parameters), 2, -1), strict=True))

    def table(self, parameters: Parameters, data: Data) -> Float[Array, "state step"]:
        return sum_over_channels(_negative_binomial, *jnp.split(parameters.T[..., None], 2), *jnp.split(data, 2))

    def posterior(self, data: Data, path: Path, num_states: int) -> _RateAndDispersion:
        """An approximation from the first two moments."""
        counts, sizes = jnp.split(data, 2)
        moments = jnp.concatenate([data, (sizes > 0).astype(data.dtype), counts * (counts - 1), sizes**2])
        total, size, number, pairs, size_squares = jnp.split(sum_by_state(moments, path, num_states), 5, 1)
        rate, typical = (total + 0.5) / jnp.maximum(size, 1e-6), jnp.log(self.dispersion)
        # The excess of the variance over the mean, as a share of the variance, says how much the data can tell.
        expected_pairs, mean = rate**2 * size_squares + 1e-6, total / jnp.maximum(number, 1)
        estimate = jnp.maximum(pairs / expected_pairs - 1, jnp.sqrt(0.5 / expected_pairs))
        information = jnp.maximum(number - 2, 0) / 2 * (estimate * mean / (1 + estimate * mean)) ** 2
        information /= PROPOSAL_INFLATION * (1 + estimate)
        precision = information + 1 / jnp.square(self.dispersion_spread)
        loc = typical + information * (jnp.log(estimate) - typical) / precision
        inflation = PROPOSAL_INFLATION * (1 + jnp.exp(loc) * mean)
        return _RateAndDispersion(self._rate_posterior(total / inflation, size / inflation), loc, precision**-0.5)

    def update(self, key: PRNGKeyArray, parameters: Parameters, data: Data, path: Path) -> Parameters:
        """For every state and channel at once, Metropolis-Hastings from the approximation and then a random walk."""
        (draw_key, key), num_states = jax.random.split(key), len(parameters)
        guide, prior = self.posterior(data, path, num_states), self._prior(1)
        assert isinstance(prior, _RateAndDispersion)
        uniforms = open_uniform(key, 3, *parameters.shape)
        drawn, widths = guide.sample(draw_key), jnp.concatenate([guide.rate.shape**-0.5, guide.scale], 1)

        def by_step(parameters: Parameters) -> Channels:
            return _negative_binomial(*jnp.split(parameters.T[:, path], 2), *jnp.split(data, 2))

        def attempt(carry: tuple[Parameters, Channels], step: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
            (old, old_steps), (independent, uniform) = carry, step
            new = jnp.where(independent, drawn, old + 1.4 * widths * to_normal(uniforms[2]))
            new_steps = by_step(new)
            log_ratio = sum_by_state(new_steps - old_steps, path, num_states)
            log_ratio += prior.by_channel(new) - prior.by_channel(old)
            log_ratio += jnp.where(independent, guide.by_channel(old) - guide.by_channel(new), 0)
            keep = accepts(uniform[:, : self.num_channels], log_ratio)
            return (jnp.where(jnp.tile(keep, 2), new, old), jnp.where(keep.T[:, path], new_steps, old_steps)), None

        moved = jax.lax.scan(attempt, (parameters, by_step(parameters)), (jnp.array([True, False]), uniforms[:2]))[0][0]
        # An unused state's old values may be stale, since other moves integrate them out.
        return jnp.where((jnp.bincount(path, length=num_states) > 0)[:, None], moved, drawn)

    def law(self, parameters: Float[Array, "step parameter"], covariate: Channels | None) -> Distribution:
        rate, dispersion = self.named(parameters).values()
        return NegativeBinomial2(rate * (1 if covariate is None else covariate.T), 1 / dispersion, validate_args=False)
