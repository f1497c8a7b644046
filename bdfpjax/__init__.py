"""Birth-death feature priors for NumPyro models, and one-call fits built on them."""

from bdfpjax.features.allocation import Features
from bdfpjax.features.linear_gaussian import LinearGaussian
from bdfpjax.features.priors import BDFP, BEP, IBP, CapacityWarning
from bdfpjax.fit.feature_fit import FeatureFit
from bdfpjax.fit.features import fit_features
from bdfpjax.infer.kernel import CapacityError, GibbsNUTS
from bdfpjax.simulate import planted_panel
