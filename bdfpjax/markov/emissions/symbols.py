"""Categorical, multinomial and Bernoulli emissions, whose probabilities have Dirichlet priors."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro.distributions import CategoricalLogits, Distribution, MultinomialLogits, constraints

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
from bdfpjax.numerics.draws import gamma, log_gamma


def _log_probs(parameters: Float[Array, "*batch parameter"], num_groups: int) -> Float[Array, "*batch group symbol"]:
    """Parameters are the log odds of each symbol against the first."""
    logits = parameters.reshape(*parameters.shape[:-1], num_groups, parameters.shape[-1] // num_groups)
    return log_softmax(jnp.concatenate([jnp.zeros((*logits.shape[:-1], 1)), logits], -1))


class _Dirichlet(NamedTuple):
    shapes: Float[Array, "state group symbol"]

    def sample(self, key: PRNGKeyArray) -> Parameters:
        logs = log_gamma(key, self.shapes)
        return jax.lax.collapse(logs[..., 1:] - logs[..., :1], 1)

    def log_prob(self, parameters: Parameters) -> Float[Array, " state"]:
        each = self.shapes * _log_probs(parameters, self.shapes.shape[1]) - gammaln(self.shapes)
        return (each.sum(2) + gammaln(self.shapes.sum(2))).sum(1)


class CategoricalEmissions(EmissionPrior):
    """Each channel shows one of the symbols `0, ..., num_symbols - 1`, with `Dirichlet(concentration)` probabilities.

    Without `num_channels`, each step is one symbol. `concentration` is one number or one for each symbol.
    """

    arg_constraints: ClassVar = {"concentration": constraints.positive}
    pytree_aux_fields = ("num_symbols",)

    def __init__(
        self,
        num_states: int,
        num_symbols: int,
        num_channels: int | None = None,
        *,
        concentration: Float[ArrayLike, "*#symbol"] = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration, self.num_symbols = jnp.asarray(concentration, float), int(num_symbols)
        num_parameters = (num_channels or 1) * (self.num_symbols - 1)
        super().__init__(num_states, num_parameters, step_shape_of(num_channels), validate_args)

    def _hyperparameter_shape(self) -> tuple[int, ...]:
        return (self.num_symbols,)

    def unpack(self, value: Float[ArrayLike, "*batch state parameter"]) -> Emissions:
        """The emissions in a value of this distribution."""
        return self._unpack(value, None)

    def named(self, parameters: Float[Array, "*batch state parameter"]) -> dict[str, Array]:
        return {"probability": jnp.exp(_log_probs(parameters, self.num_channels))}

    def signature(self, parameters: Parameters) -> Float[Array, "state coordinate"]:
        return jnp.sqrt(jax.lax.collapse(self.named(parameters)["probability"], 1))

    def _is_symbol(self, y: Channels) -> Array:
        return is_count(y) & (y < self.num_symbols)

    def prepare(self, y: Channels, covariate: Channels | None) -> Data:
        return jnp.where(self._is_symbol(y), y + 1, 0)

    def base(self, y: Channels, covariate: Channels | None) -> Float[Array, " step"]:
        return impossible_unless(self._is_symbol(y), y)

    def table(self, parameters: Parameters, data: Data) -> Float[Array, "state step"]:
        by_code = jnp.pad(_log_probs(parameters, self.num_channels), ((0, 0), (0, 0), (1, 0))).swapaxes(0, 1)
        return sum_over_channels(lambda log_probs, codes: log_probs[:, codes], by_code, data.astype(jnp.int32))

    def posterior(self, data: Data, path: Path, num_states: int) -> Posterior:
        counts = jnp.zeros((num_states + 1, self.num_channels, self.num_symbols + 1), jnp.int32)
        counts = counts.at[path, jnp.arange(self.num_channels)[:, None], data.astype(jnp.int32)].add(1)
        return _Dirichlet(self.concentration + counts[:-1, :, 1:].astype(float))

    def law(self, parameters: Float[Array, "step parameter"], covariate: Channels | None) -> Distribution:
        return CategoricalLogits(_log_probs(parameters, self.num_channels), validate_args=False)

    def expected(self, parameters: Parameters, y: Channels, covariate: Channels | None) -> Callable[[Array], Array]:
        """Symbols have no mean, so this gives the probability of each: `[symbol, channel, 1]`."""
        return lambda state: self.named(parameters[state])["probability"].T[..., None]


class BernoulliEmissions(CategoricalEmissions):
    """Each channel is 0 or 1, with a `Beta(concentration, concentration)` probability of 1."""

    def __init__(
        self,
        num_states: int,
        num_channels: int | None = None,
        *,
        concentration: Float[ArrayLike, "*#symbol"] = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(num_states, 2, num_channels, concentration=concentration, validate_args=validate_args)

    def named(self, parameters: Float[Array, "*batch state parameter"]) -> dict[str, Array]:
        return {"probability": jax.nn.sigmoid(parameters)}

    def table(self, parameters: Parameters, data: Data) -> Float[Array, "state step"]:
        log_probs = jax.nn.log_sigmoid(jnp.concatenate([-parameters, parameters], 1))
        return jnp.matmul(log_probs, jnp.concatenate([data == 1, data == 2], dtype=data.dtype), precision="highest")

    def expected(self, parameters: Parameters, y: Channels, covariate: Channels | None) -> Callable[[Array], Channels]:
        return lambda state: jax.nn.sigmoid(parameters[state])[:, None]


class MultinomialEmissions(EmissionPrior):
    """Each step shares a total among the channels, with `Dirichlet(concentration)` probabilities.

    A step with missing cells is scored by how the other cells share their own total.
    """

    arg_constraints: ClassVar = {"concentration": constraints.positive}

    def __init__(
        self,
        num_states: int,
        num_channels: int,
        *,
        concentration: Float[ArrayLike, "*#channel"] = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration = jnp.asarray(concentration, float)
        super().__init__(num_states, num_channels - 1, step_shape_of(num_channels), validate_args)

    def unpack(self, value: Float[ArrayLike, "*batch state parameter"], total_count: ArrayLike = 1) -> Emissions:
        """The emissions in a value of this distribution. `total_count` is used only to draw or predict whole steps."""
        return self._unpack(value, total_count)

    def named(self, parameters: Float[Array, "*batch state parameter"]) -> dict[str, Array]:
        return {"probability": jnp.exp(_log_probs(parameters, 1)[..., 0, :])}

    def signature(self, parameters: Parameters) -> Float[Array, "state channel"]:
        return jnp.sqrt(self.named(parameters)["probability"])

    def prepare(self, y: Channels, covariate: Channels | None) -> Data:
        """The counts, which cells are known, and the total of a step that has missing cells."""
        counts, known = observed_part(y)
        return jnp.concatenate([counts, known, (counts.sum(0) * (1 - known.min(0)))[None]])

    def base(self, y: Channels, covariate: Channels | None) -> Float[Array, " step"]:
        counts = jnp.where(is_count(y), y, 0)
        return impossible_unless(is_count(y), y) + log_factorial(counts.sum(0)) - log_factorial(counts).sum(0)

    def table(self, parameters: Parameters, data: Data) -> Float[Array, "state step"]:
        (counts, known), log_probs = jnp.split(data[:-1], 2), _log_probs(parameters, 1)[:, 0]

        def log_known_share() -> Float[Array, "state step"]:
            return data[-1] * logsumexp(jnp.where((known > 0) | (data[-1] == 0), log_probs[..., None], -jnp.inf), 1)

        whole = jnp.matmul(log_probs, counts, precision="highest")
        return whole - jax.lax.cond((data[-1] > 0).any(), log_known_share, lambda: jnp.zeros_like(whole))

    def complete(self, key: PRNGKeyArray, parameters: Parameters, data: Data, path: Path) -> Data:
        def impute() -> Data:
            # Missing cells gather counts for as long as it takes the known ones to reach their total.
            (counts, known), (gamma_key, count_key) = jnp.split(data[:-1], 2), jax.random.split(key)
            probs = self.named(parameters)["probability"][path].T
            duration = jnp.where(data[-1] > 0, gamma(gamma_key, jnp.maximum(data[-1], 1)) / (probs * known).sum(0), 0)
            count_key = jax.random.wrap_key_data(jax.random.bits(count_key, (2,), jnp.uint32), impl="threefry2x32")
            unseen = jax.random.poisson(count_key, (1 - known) * probs * duration)
            return jnp.concatenate([counts + unseen, jnp.ones_like(known), jnp.zeros_like(data[-1:])])

        return jax.lax.cond((data[-1] > 0).any(), impute, lambda: data)

    def posterior(self, data: Data, path: Path, num_states: int) -> Posterior:
        return _Dirichlet((self.concentration + sum_by_state(data[: self.num_channels], path, num_states))[:, None])

    def law(self, parameters: Float[Array, "step parameter"], covariate: Channels | None) -> Distribution:
        assert covariate is not None
        return _Multinomial(_log_probs(parameters, 1)[:, 0], covariate[0], validate_args=False)

    def expected(self, parameters: Parameters, y: Channels, covariate: Channels | None) -> Callable[[Array], Channels]:
        assert covariate is not None
        counts, known = observed_part(y)

        def in_state(state: Array) -> Channels:
            probs = self.named(parameters[state])["probability"][:, None]
            return probs * jnp.where(known.any(0), counts.sum(0) / (probs * known).sum(0), covariate[0])

        return in_state


class _Multinomial(MultinomialLogits):
    """NumPyro's own draws need a total that is not traced."""

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "step channel"]:
        return jax.random.multinomial(key, self.total_count, self.probs)
