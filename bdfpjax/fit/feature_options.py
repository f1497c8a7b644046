"""The options that `fit_features` and `fit_network` share."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array
from numpyro.distributions import Distribution

from bdfpjax.fit.arguments import Hyperparameter, as_hyperparameter, check_choice, gamma_prior, log_normal_prior
from bdfpjax.fit.timeline import Timeline


class FeatureOptions(NamedTuple):
    prior: str
    truncation: float | None
    stationary: bool
    preset: str | None
    alpha: Hyperparameter
    birth_rate: Hyperparameter

    def checked(self) -> "FeatureOptions":
        check_choice("prior", self.prior, "bdfp", "bep", "ibp")
        check_choice("preset", self.preset, None, "paper")
        if self.prior == "bep" and self.truncation is None:
            raise ValueError("prior='bep' needs truncation, its births per unit of time.")
        if self.prior != "bep" and (self.truncation is not None or not self.stationary):
            raise ValueError("truncation and stationary need prior='bep'.")
        if self.prior == "ibp" and self.birth_rate is not None:
            raise ValueError("prior='ibp' has no birth_rate.")
        return self

    @property
    def paper(self) -> bool:
        return self.preset == "paper"

    def hyperparameters(self, timeline: Timeline) -> tuple[dict[str, Distribution | Array], dict[str, np.ndarray]]:
        """The feature prior's: what the user gave, or else the default priors; and where they start."""
        guesses = {"alpha": np.ones(()), "birth_rate": np.array(0.2 / timeline.typical_gap)}
        values: dict[str, Distribution | Array] = {"alpha": gamma_prior(1, 1)}
        if self.prior != "ibp":
            values["birth_rate"] = gamma_prior(1, 1) if self.paper else log_normal_prior(guesses["birth_rate"], 2)
        given = {name: getattr(self, name) for name in ("alpha", "birth_rate", "truncation")}
        values |= {name: as_hyperparameter(name, value) for name, value in given.items() if value is not None}
        return values, guesses | {"truncation": np.ones(())}
