"""What the results of all four fits share."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from bdfpjax.fit.arguments import as_count, check_choice
from bdfpjax.fit.convergence import APPROXIMATE, Convergence
from bdfpjax.fit.idata import to_groups, to_idata
from bdfpjax.fit.pointwise import OneDraw, pointwise_groups
from bdfpjax.fit.sampling import Path, Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Fit:
    """The posterior from one of the one-call fits."""

    plot_kinds: ClassVar[tuple[str, ...]]

    def __init__(self, run: Run) -> None:
        self._run, self._seed, self.prior = run, run.schedule.seed, run.job.options.prior
        self.cautions: list[str] = []
        """What the data say against the model's assumptions."""

    def _describe(self) -> str:
        """The data, and what was found."""
        raise NotImplementedError

    def __repr__(self) -> str:
        verdict = "APPROXIMATE" if self.approximate else "converged" if self.convergence else "NOT converged"
        draws = f"{self._run.schedule.num_chains} chains x {self._run.num_draws} draws"
        return f"<{type(self).__name__}: {self._describe()}; {self.prior} prior, {draws}, {verdict}>"

    @property
    def approximate(self) -> bool:
        """Whether the draws come from `method="svi"`."""
        return self._run.method == "svi"

    @property
    def finished(self) -> bool:
        """False if the run was interrupted or killed."""
        return self._run.finished

    @cached_property
    def convergence(self) -> Convergence:
        """The verdict: true if the chains agree. Print it for the reasons."""
        return APPROXIMATE if self.approximate else self._run.job.judge(self._run.draws())

    def _groups(self, draws: dict[str, np.ndarray] | None = None) -> dict[str, xr.Dataset]:
        """The posterior and the statistics, of all the draws or of the given ones."""
        raise NotImplementedError

    def _labelled_groups(self, draws: dict[str, np.ndarray], names: np.ndarray) -> dict[str, xr.Dataset]:
        groups = to_groups(draws, self._run.method).items()
        return {name: each.assign_coords(channel=names) if "channel" in each.dims else each for name, each in groups}

    @cached_property
    def idata(self) -> Any:
        """The draws of everything that does not depend on labels, for ArviZ."""
        return to_idata(self._groups())

    def summary(self) -> pd.DataFrame:
        """ArviZ's table of `idata`."""
        import arviz

        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a constant has no R-hat
            return arviz.summary(self.idata, round_to="none")

    def _observations(self) -> xr.DataArray:
        """Along a first axis called observation, with coordinates that say where each lies."""
        raise NotImplementedError

    def _available_draws(self) -> int:
        """How many whole draws each chain has."""
        raise NotImplementedError

    def _pointwise(self, count: int) -> tuple[dict[str, np.ndarray], Iterator[OneDraw]]:
        """For that many evenly spaced draws of each chain in turn: their values, and their pointwise terms."""
        raise NotImplementedError

    def to_arviz(self, num_draws: int = 1000) -> Any:
        """`idata` on at most that many draws in all, with what `az.loo`, `az.compare` and predictive checks need.

        It holds two numbers for each draw and observation. Missing entries are left out.
        """
        num_chains = self._run.schedule.num_chains
        count = min(max(as_count("num_draws", num_draws, 1) // num_chains, 1), self._available_draws())
        with self._run.scope():
            values, each = self._pointwise(count)
            return to_idata(self._groups(values) | pointwise_groups("y", self._observations(), each, num_chains, count))

    def save(self, path: Path) -> None:
        """Write a netCDF file for `bdfpjax.load`. Any file at `path` is replaced only once the new one is whole."""
        self._run.save(path)

    def resume(
        self, num_samples: int | None = None, *, checkpoint: Path | None = None, progress_bar: bool = True
    ) -> Any:
        """A new fit with `num_samples` more draws in each chain. They are those that one longer run would have had.

        By default an unfinished fit is finished, and a finished one goes on until it converges or doubles its draws.
        An approximate fit instead starts MCMC from its solution, warm-up first.
        """
        return self._run.resume(num_samples, checkpoint=checkpoint, progress_bar=progress_bar)

    def plot(self, kind: str | None = None) -> "Figure":
        """A matplotlib figure: one of `plot_kinds`, by default the first."""
        from bdfpjax.output.figures import FIGURES  # matplotlib is slow to import

        check_choice("kind", kind, None, *self.plot_kinds)
        return FIGURES[kind or self.plot_kinds[0]].draw(self)

    def _tables(self) -> dict[str, pd.DataFrame]:
        raise NotImplementedError

    def tables(self) -> dict[str, pd.DataFrame]:
        """The results as tidy tables, by name. Intervals are central and hold 95%."""
        return {"summary": self.summary().rename_axis("quantity").reset_index()} | self._tables()

    def export(self, folder: Path, title: str = "") -> None:
        """Write the tables as CSV, an HTML report and, for states on a genome, BED files."""
        from bdfpjax.output.export import export

        export(self, folder, title)
