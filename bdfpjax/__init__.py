"""Birth-death feature priors for NumPyro models, and one-call fits built on them."""

from importlib.metadata import version

from bdfpjax.features.allocation import Features
from bdfpjax.features.linear_gaussian import LinearGaussian
from bdfpjax.features.paths import FeaturePath, jump_process_log_density, simulate_beta_process, simulate_jump_process
from bdfpjax.features.priors import BDFP, BEP, IBP, CapacityWarning
from bdfpjax.fit.feature_fit import FeatureFit
from bdfpjax.fit.features import fit_features
from bdfpjax.fit.sampling import ConvergenceWarning
from bdfpjax.infer.kernel import CapacityError, GibbsNUTS
from bdfpjax.simulate import planted_panel

__version__ = version("bdfpjax")
__all__ = [
    "BDFP",
    "BEP",
    "IBP",
    "CapacityError",
    "CapacityWarning",
    "ConvergenceWarning",
    "FeatureFit",
    "FeaturePath",
    "Features",
    "GibbsNUTS",
    "LinearGaussian",
    "fit_features",
    "jump_process_log_density",
    "planted_panel",
    "simulate_beta_process",
    "simulate_jump_process",
]
