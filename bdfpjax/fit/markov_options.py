"""The options that `fit_chain` and `fit_hmm` share."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Bool
from numpyro.distributions import Distribution

from bdfpjax.fit.arguments import Hyperparameter, as_hyperparameter, check_choice, gamma_prior
from bdfpjax.fit.markov_model import MarkovModel
from bdfpjax.markov.transitions import Edges


class MarkovOptions(NamedTuple):
    prior: str
    preset: str | None
    initial: str
    alpha0: Hyperparameter
    alpha: Hyperparameter
    stickiness: Hyperparameter
    time_step: float | None

    def checked(self) -> "MarkovOptions":
        check_choice("prior", self.prior, "shgp", "hgp", "hdp")
        check_choice("preset", self.preset, None, "paper")
        check_choice("initial", self.initial, "weights", "stationary")
        if self.initial == "stationary" and self.prior != "shgp":
            raise ValueError("initial='stationary' needs the reversible prior='shgp'.")
        if self.time_step is not None and not 0 < self.time_step < np.inf:
            raise ValueError(f"time_step must be a positive number, not {self.time_step}.")
        return self

    @property
    def paper(self) -> bool:
        return self.preset == "paper"

    def model(
        self, num_states: int, num_warmup: int, allowed: Bool[ArrayLike, "state state"] | None = None
    ) -> MarkovModel:
        """The model of an observed chain."""
        edges = Edges.of(num_states, self.prior == "shgp", allowed)
        return MarkovModel(self.prior, edges, self.initial, not self.paper, num_warmup)

    def hyperparameters(self, alpha0: Distribution, alpha: Distribution) -> dict[str, Distribution | Array]:
        """What the user gave; else these priors, or the preset's."""
        defaults = {"alpha0": alpha0, "alpha": alpha}
        values = {name: gamma_prior(1, 1) for name in defaults} if self.paper else defaults
        given = {name: getattr(self, name) for name in ("alpha0", "alpha", "stickiness")}
        return values | {name: as_hyperparameter(name, value) for name, value in given.items() if value is not None}
