"""A run as JSON and a list of arrays. Only the classes that are named here can be rebuilt, and no code is stored."""

import dataclasses
import inspect
from importlib import import_module
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms
from scipy import sparse

from bdfpjax.numerics.keys import UNROLLED

# These names, and the names of their fields, are part of the file format.
_BY_MODULE = {
    "bdfpjax.features.baselines": "Baselines",
    "bdfpjax.features.factors": "Factors",
    "bdfpjax.features.trends": "Trends",
    "bdfpjax.fit.chain": "ChainJob",
    "bdfpjax.fit.chain_fit": "Observed",
    "bdfpjax.fit.encoding": "Unsaved",
    "bdfpjax.fit.feature_chain": "ChainDraws",
    "bdfpjax.fit.feature_options": "FeatureOptions",
    "bdfpjax.fit.features": "PanelJob",
    "bdfpjax.fit.hmm": "HMMJob",
    "bdfpjax.fit.hmm_input": "SequenceInput",
    "bdfpjax.fit.job": "Schedule",
    "bdfpjax.fit.markov_model": "MarkovData MarkovModel",
    "bdfpjax.fit.markov_options": "MarkovOptions",
    "bdfpjax.fit.markov_run": "MarkovDraws MarkovRun",
    "bdfpjax.fit.network": "NetworkJob",
    "bdfpjax.fit.network_chain": "Background NetworkChain NetworkSnapshot",
    "bdfpjax.fit.network_input": "NetworkInput",
    "bdfpjax.fit.network_model": "NetworkData NetworkModel NetworkState",
    "bdfpjax.fit.panel_chain": "PanelChain PanelStart Snapshot",
    "bdfpjax.fit.panel_input": "PanelInput",
    "bdfpjax.fit.panel_model": "PanelData PanelModel PanelState",
    "bdfpjax.fit.sampling": "Run",
    "bdfpjax.fit.timeline": "Timeline",
    "bdfpjax.infer.allocation_block": "BlockState",
    "bdfpjax.infer.kernel": "GibbsNUTSState",
    "bdfpjax.infer.markov_block": "MarkovState",
    "bdfpjax.infer.slot_sites": "Curvature",
    "bdfpjax.inputs.clock": "Clock",
    "bdfpjax.inputs.labels": "Labels",
    "bdfpjax.inputs.sequences": "SequenceLabels Track",
    "bdfpjax.markov.emissions.correlated": "CorrelatedGaussianEmissions",
    "bdfpjax.markov.emissions.gaussian": "GaussianEmissions",
    "bdfpjax.markov.emissions.rates": "NegativeBinomialEmissions PoissonEmissions",
    "bdfpjax.markov.emissions.symbols": "BernoulliEmissions CategoricalEmissions MultinomialEmissions",
    "bdfpjax.markov.occupied": "Occupied",
    "bdfpjax.markov.transitions": "Edges",
    "bdfpjax.markov.whitening": "Typical",
    "bdfpjax.network.ties": "Ties",
    "numpyro.infer.hmc_util": "HMCAdaptState",
}
MODULES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}
NUMPYRO_KINDS = {"distribution": (dist, dist.Distribution), "transform": (transforms, transforms.Transform)}
CONSTRAINTS = {name: getattr(constraints, name) for name in ("real", "positive", "nonnegative", "unit_interval")}


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands for a prior that is not one of NumPyro's own. A fit's results do not need it, but resuming does."""

    name: str


def _constructor_arguments(value: Any) -> dict[str, Any]:
    names = [name for name in inspect.signature(type(value)).parameters if name != "validate_args"]
    return {name: getattr(value, "base_dist" if name == "base_distribution" else name) for name in names}


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.unsaved: list[str] = []
        self._numbers: dict[int, tuple[int, Any]] = {}

    def _array(self, value: Any) -> int:
        """An array that several chains share is stored once."""
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.arrays), value
            self.arrays.append(np.asarray(value))
        return self._numbers[id(value)][0]

    def _numpyro(self, value: Any) -> Any:
        for name in (name for name, constraint in CONSTRAINTS.items() if type(value) is type(constraint)):
            return ["constraint", name]
        for kind, (module, _) in NUMPYRO_KINDS.items():
            if getattr(module, type(value).__name__, None) is type(value):
                try:
                    return [kind, type(value).__name__, self(_constructor_arguments(value))]
                except AttributeError:
                    break
        self.unsaved.append(type(value).__name__)
        return self(Unsaved(type(value).__name__))

    def __call__(self, value: Any) -> Any:
        """A JSON scalar, or a list that starts with the kind of thing that it holds."""
        if isinstance(value, np.generic) and not isinstance(value, str):
            return ["scalar", self._array(value)]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            impl = jax.random.key_impl(value)
            return ["key", self._array(jax.random.key_data(value)), impl if isinstance(impl, str) else None]
        if isinstance(value, np.ndarray) and value.dtype.kind == "O":
            return ["labels", [self(each) for each in value.ravel()], value.shape]
        if isinstance(value, np.ndarray | jax.Array):
            return ["array" if isinstance(value, np.ndarray) else "device", self._array(value)]
        if isinstance(value, sparse.csr_array):
            return ["sparse", self((value.data, value.indices, value.indptr)), value.shape]
        if isinstance(value, bytes):
            return ["bytes", self._array(np.frombuffer(value, np.uint8))]
        if isinstance(value, type):
            return ["class", value.__name__]
        if isinstance(value, dist.Distribution | transforms.Transform | constraints.Constraint):
            return self._numpyro(value)
        if MODULES.get(type(value).__name__) == type(value).__module__:
            names = getattr(value, "_fields", None) or [each.name for each in dataclasses.fields(value)]
            state = dict(zip(names, value, strict=True)) if isinstance(value, tuple) else value.__getstate__()
            return ["record", type(value).__name__, self({name: state[name] for name in names})]
        if isinstance(value, dict):
            return ["dict", {name: self(each) for name, each in value.items()}]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", [self(each) for each in value]]
        return str(value)  # a user's label, of any type


class Decoder:
    def __init__(self, arrays: list[np.ndarray]) -> None:
        self.arrays, self._on_device = arrays, dict[int, jax.Array]()

    def __call__(self, item: Any) -> Any:
        match item:
            case ["scalar", number]:
                return self.arrays[number][()]
            case ["array", number]:
                return self.arrays[number]
            case ["device", number]:
                if number not in self._on_device:
                    with jax.enable_x64():
                        self._on_device[number] = jax.device_put(self.arrays[number].copy())
                return self._on_device[number]
            case ["key", number, impl]:
                return jax.random.wrap_key_data(self.arrays[number], impl=impl or UNROLLED)
            case ["labels", entries, shape]:
                return np.fromiter(map(self, entries), object).reshape(shape)
            case ["sparse", parts, shape]:
                return sparse.csr_array(self(parts), shape)
            case ["bytes", number]:
                return self.arrays[number].tobytes()
            case ["constraint", name]:
                return CONSTRAINTS[name]
            case ["distribution" | "transform" as kind, name, arguments]:
                return self._numpyro(kind, name, self(arguments))
            case ["class", name]:
                return getattr(import_module(MODULES[name]), name)
            case ["record", name, fields]:
                return self(["class", name])(**self(fields))
            case ["dict", entries]:
                return {name: self(each) for name, each in entries.items()}
            case ["list" | "tuple" as kind, entries]:
                return (list if kind == "list" else tuple)(map(self, entries))
            case list() | dict():
                raise ValueError(f"Unknown entry {item!r:.40}")
        return item

    def _numpyro(self, kind: str, name: str, arguments: dict[str, Any]) -> Any:
        module, base = NUMPYRO_KINDS[kind]
        if not issubclass(cls := getattr(module, name), base):
            raise ValueError(f"{name} is not a {kind}")
        if any(isinstance(each, Unsaved) for each in jax.tree.leaves(arguments)):
            return Unsaved(name)
        with jax.enable_x64(any(getattr(each, "dtype", None) == np.float64 for each in jax.tree.leaves(arguments))):
            return cls(
                **arguments,
                **({"validate_args": False} if "validate_args" in inspect.signature(cls).parameters else {}),
            )
