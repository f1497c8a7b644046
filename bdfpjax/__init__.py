"""Birth-death feature priors and reversible Markov chain priors for NumPyro models, and one-call fits built on them."""

from importlib.metadata import version

from bdfpjax.features.alignment import align_features
from bdfpjax.features.allocation import Features
from bdfpjax.features.linear_gaussian import LinearGaussian
from bdfpjax.features.paths import FeaturePath, jump_process_log_density, simulate_beta_process, simulate_jump_process
from bdfpjax.features.priors import BDFP, BEP, IBP, CapacityWarning
from bdfpjax.fit.chain import fit_chain
from bdfpjax.fit.chain_fit import ChainFit
from bdfpjax.fit.convergence import ConvergenceWarning
from bdfpjax.fit.feature_fit import FeatureFit
from bdfpjax.fit.features import fit_features
from bdfpjax.fit.hmm import fit_hmm
from bdfpjax.fit.hmm_fit import HMMFit
from bdfpjax.fit.network import fit_network
from bdfpjax.fit.network_fit import NetworkFit
from bdfpjax.fit.pointwise import to_arviz
from bdfpjax.fit.sampling import load
from bdfpjax.infer.kernel import CapacityError, GibbsNUTS
from bdfpjax.inputs.networks import as_network
from bdfpjax.inputs.panels import as_panel
from bdfpjax.inputs.sequences import as_sequences
from bdfpjax.markov.checks import EquilibriumWarning
from bdfpjax.markov.emissions.base import Emissions
from bdfpjax.markov.emissions.correlated import CorrelatedGaussianEmissions
from bdfpjax.markov.emissions.gaussian import GaussianEmissions
from bdfpjax.markov.emissions.rates import NegativeBinomialEmissions, PoissonEmissions
from bdfpjax.markov.emissions.symbols import BernoulliEmissions, CategoricalEmissions, MultinomialEmissions
from bdfpjax.markov.hidden import HiddenMarkov
from bdfpjax.markov.kinetics import Kinetics
from bdfpjax.markov.observed import MarkovChain, TransitionCounts
from bdfpjax.markov.priors import HDP, SHGP
from bdfpjax.markov.transitions import Transitions
from bdfpjax.network.laplace import LaplaceSigmoidNetwork
from bdfpjax.network.likelihood import SigmoidNetwork
from bdfpjax.numerics.hardware import gpu_algorithms
from bdfpjax.numerics.polya_gamma import polya_gamma
from bdfpjax.simulate import planted_network, planted_panel

__version__ = version("bdfpjax")
__all__ = [
    "BDFP",
    "BEP",
    "HDP",
    "IBP",
    "SHGP",
    "BernoulliEmissions",
    "CapacityError",
    "CapacityWarning",
    "CategoricalEmissions",
    "ChainFit",
    "ConvergenceWarning",
    "CorrelatedGaussianEmissions",
    "Emissions",
    "EquilibriumWarning",
    "FeatureFit",
    "FeaturePath",
    "Features",
    "GaussianEmissions",
    "GibbsNUTS",
    "HMMFit",
    "HiddenMarkov",
    "Kinetics",
    "LaplaceSigmoidNetwork",
    "LinearGaussian",
    "MarkovChain",
    "MultinomialEmissions",
    "NegativeBinomialEmissions",
    "NetworkFit",
    "PoissonEmissions",
    "SigmoidNetwork",
    "TransitionCounts",
    "Transitions",
    "align_features",
    "as_network",
    "as_panel",
    "as_sequences",
    "fit_chain",
    "fit_features",
    "fit_hmm",
    "fit_network",
    "gpu_algorithms",
    "jump_process_log_density",
    "load",
    "planted_network",
    "planted_panel",
    "polya_gamma",
    "simulate_beta_process",
    "simulate_jump_process",
    "to_arviz",
]
