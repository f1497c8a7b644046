"""What a `Run` needs to know of a fit: its model and data, its chains, and how long they run."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from bdfpjax.fit.arguments import as_count, check_choice
from bdfpjax.fit.convergence import Convergence
from bdfpjax.infer.threads import Task


class Chain(Protocol):
    """`advance` rebinds attributes and changes nothing in place, so a shallow copy is a snapshot."""

    @property
    def num_draws(self) -> int: ...

    def sweeps_until(self, num_samples: int) -> int:
        """How many more sweeps that many draws will take."""

    def advance(self, num_samples: int) -> Task[int]:
        """Do a small piece of that work, and say how many sweeps it was."""

    def result(self, num_samples: int) -> Any:
        """The first draws. Its `values` maps names to arrays of them."""


class Job:
    """A model with its data."""

    options: Any
    data: Any
    x64: bool

    def budget(self) -> tuple[int, int]:
        """The draws that each chain takes at first, and at most, unless `num_samples` is given."""
        raise NotImplementedError

    def shard_length(self) -> int:
        """The length of the axis along which the data can be shared among devices."""
        raise NotImplementedError

    def prepared(self, schedule: "Schedule") -> "Job":
        """With anything settled that takes sampling to decide."""
        return self

    def new_chain(self, key: PRNGKeyArray, schedule: "Schedule") -> Chain:
        raise NotImplementedError

    def approximated(self, schedule: "Schedule", num_draws: int) -> tuple["Job", list[Any]]:
        """The same job with a start for its chains, and each chain's `result` from a variational fit."""
        raise NotImplementedError

    def revised(self) -> "Job":
        raise NotImplementedError

    def judge(self, draws: Sequence[Any]) -> Convergence:
        raise NotImplementedError

    def fit(self, run: Any) -> Any:
        """The result of a `Run` of this job."""
        raise NotImplementedError

    def fit_at_lags(self, trajectories: list[np.ndarray], lags: Sequence[int], **options: Any) -> list[Any]:
        """`chain.fit_at_lags`, for the results of Markov fits, which that module imports."""
        raise NotImplementedError


class Schedule(NamedTuple):
    """The arguments that every fit takes."""

    num_warmup: int
    num_samples: int | None
    num_chains: int
    seed: int
    progress_bar: bool
    max_samples: int | None = None
    shard: bool = False
    method: str = "mcmc"

    def checked(self) -> "Schedule":
        """The same, in Python's own integers."""
        check_choice("method", self.method, "mcmc", "svi")
        least = {"num_warmup": 0, "num_chains": 1, "seed": 0}
        least |= {name: 1 for name in ("num_samples", "max_samples") if getattr(self, name) is not None}
        return self._replace(**{name: as_count(name, getattr(self, name), least[name]) for name in least})  # type: ignore[arg-type]

    def key(self, number: int) -> PRNGKeyArray:
        """One of the independent keys that follow from the seed."""
        return jax.random.key(np.random.SeedSequence(self.seed).generate_state(number + 1)[-1])
