"""Running a fit's chains for as long as they need, in a form that can be saved at any moment."""

import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, TypeAlias

import jax

from bdfpjax.fit import storage
from bdfpjax.fit.arguments import as_count
from bdfpjax.fit.convergence import ConvergenceWarning, stranded_chain
from bdfpjax.fit.job import Job, Schedule
from bdfpjax.fit.processes import Exchange, Restart, check_same_fit, together
from bdfpjax.infer.distributed import deferring_interrupts
from bdfpjax.infer.threads import Task, run_side_by_side
from bdfpjax.numerics.hardware import gpu_algorithms
from bdfpjax.numerics.memory import make_room_for_code

Path: TypeAlias = str | os.PathLike[str]
# Each round of a fit that has not converged takes its draws to this multiple.
GROWTH = 1.5
# Checkpoints are at least this far apart, and take at most this share of the time.
CHECKPOINT_SECONDS, CHECKPOINT_SHARE = 10.0, 0.05


@dataclass(repr=False)
class Run:
    """A fit in progress. `bdfpjax.load` returns one for a checkpoint that has no draws yet."""

    job: Job
    schedule: Schedule
    chains: list[Any] = field(default_factory=list)
    wanted: int = 0
    """The draws of the current round."""
    num_replaced: int = 0
    finished: bool = False
    approximation: list[Any] = field(default_factory=list)
    """A variational fit's draws, which stand in for the chains' until those have some."""

    def __post_init__(self) -> None:
        self._checkpoint: Path | None = None
        self._due = 0.0

    def __repr__(self) -> str:
        return "<A fit with no draws yet. Call resume() to go on.>"

    @property
    def _num_sampled(self) -> int:
        return min((chain.num_draws for chain in self.chains), default=0)

    @property
    def method(self) -> str:
        """Where `draws` come from."""
        return "svi" if self.approximation and not self._num_sampled else "mcmc"

    @property
    def num_draws(self) -> int:
        return len(self.approximation[0].values["alpha"]) if self.method == "svi" else self._num_sampled

    def draws(self) -> list[Any]:
        """As many of each chain's draws as all of them have."""
        return self.approximation if self.method == "svi" else [chain.result(self.num_draws) for chain in self.chains]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The job's precision. Data that need sharding would not fit on one device, so other work is done on CPU."""
        with jax.enable_x64(self.job.x64):
            if not self.schedule.shard:
                yield
                return
            with jax.default_device(jax.local_devices(backend="cpu")[0]), gpu_algorithms(False):
                yield

    def result(self) -> Any:
        with self.scope():
            return self.job.fit(self) if self.num_draws else self

    def save(self, path: Path) -> None:
        frozen = replace(self, chains=list(self.chains))
        storage.write(path, frozen, [each.values for each in frozen.draws()] if frozen.num_draws else [])

    def resume(
        self, num_samples: int | None = None, *, checkpoint: Path | None = None, progress_bar: bool = True
    ) -> Any:
        """See `Fit.resume`."""
        schedule, wanted = self.schedule._replace(progress_bar=progress_bar), self.wanted
        if self.approximation and schedule.method == "svi":
            schedule = schedule._replace(method="mcmc", num_samples=num_samples).checked()
            return replace(self, schedule=schedule, finished=False).go(checkpoint)
        if num_samples is not None:
            wanted = self._num_sampled + as_count("num_samples", num_samples, 1)
            schedule = schedule._replace(num_samples=wanted)
        elif self.finished:
            schedule = schedule._replace(num_samples=None, max_samples=2 * self.num_draws)
        return replace(self, schedule=schedule, chains=list(self.chains), wanted=wanted, finished=False).go(checkpoint)

    def go(self, checkpoint: Path | None) -> Any:
        """Sample, and return the fit. After Ctrl-C that has the draws so far."""
        self._checkpoint = checkpoint if jax.process_index() == 0 else None
        progress = self.wanted, [chain.sweeps_until(0) for chain in self.chains]
        check_same_fit(self.job.data.y, (self.schedule._replace(progress_bar=False), progress))
        storage.check_priors(self.job.data.hyperparameters, checkpoint is not None)
        together(self._save_if_due)
        try:
            with deferring_interrupts():
                self.finish()
        except KeyboardInterrupt:
            if self._num_sampled == 0:
                raise
            warnings.warn(f"Interrupted after {self.num_draws} draws a chain. resume() goes on.", stacklevel=3)
        finally:
            # Threads may still be finishing their turns.
            frozen = replace(self, chains=list(self.chains))
            self._due = 0.0
            self._save_if_due()
        fit = frozen.result()
        if not (self.method == "svi" or fit.convergence):
            warnings.warn(str(fit.convergence), ConvergenceWarning, stacklevel=3)
        return fit

    def finish(self) -> None:
        while not self.finished:
            make_room_for_code()
            with self.scope():
                self._round() if self.schedule.method == "mcmc" else self._approximate()

    def _approximate(self) -> None:
        num_draws = self.schedule.num_samples or self.job.budget()[0]
        self.job, self.approximation = self.job.approximated(self.schedule, num_draws)
        self.finished = True

    def _save_if_due(self) -> None:
        if self._checkpoint is not None and (began := time.monotonic()) >= self._due:
            try:
                self.save(self._checkpoint)
            except OSError as error:
                if not (self.chains or self.finished):
                    raise
                warnings.warn(f"A checkpoint could not be written, and the run goes on: {error}", stacklevel=2)
            self._due = began + max(CHECKPOINT_SECONDS, (time.monotonic() - began) / CHECKPOINT_SHARE)

    def _advance(self, chains: list[Any], number: int) -> Task[None]:
        while chains[number].sweeps_until(self.wanted) > 0:
            chain = replace(chains[number])
            count = yield from chain.advance(self.wanted)
            chains[number] = chain
            yield count

    def _sample(self) -> None:
        """Unless the data are sharded, each process runs its share of the chains."""
        length = self.job.shard_length() if self.schedule.shard else None
        exchange = Exchange(self.chains, length is None)
        tasks = [self._advance(self.chains, number) for number in exchange.own]
        num_sweeps = sum(max(self.chains[number].sweeps_until(self.wanted), 0) for number in exchange.own)
        bar = f"to {self.wanted} draws", num_sweeps, self.schedule.progress_bar and jax.process_index() == 0

        def between_turns() -> None:
            import_module("arviz")  # the verdict needs it, and it takes seconds that compiling can hide
            exchange.if_due()
            self._save_if_due()

        exchange.around(lambda: run_side_by_side(tasks, *bar, length, between_turns))

    def _new_chains(self, *key_numbers: int) -> list[Any]:
        return together(lambda: [self.job.new_chain(self.schedule.key(each), self.schedule) for each in key_numbers])

    def _round(self) -> None:
        """Take the chains to the draws that are wanted, and decide what comes next."""
        schedule, size = self.schedule, self.schedule.num_chains
        first, most = self.job.budget()
        most = schedule.num_samples or schedule.max_samples or most
        self.wanted = self.wanted or schedule.num_samples or min(first, most)
        try:
            if not self.chains:
                self.job = self.job.prepared(schedule)
                self.chains = self._new_chains(*range(1, size + 1))
            self._sample()
        except Restart:
            self.job, self.chains, self.num_replaced = self.job.revised(), [], 0
            return
        draws, self.approximation = self.draws(), []
        stranded = stranded_chain([each.values for each in draws])
        if stranded is not None and self.num_replaced < size // 2:
            (self.chains[stranded],) = self._new_chains(size + size // 2 - self.num_replaced)
            self.num_replaced += 1
        elif self.wanted >= most or self.job.judge(draws).is_safe:
            self.finished = True
        else:
            self.wanted = min(math.ceil(GROWTH * self.wanted), most)


def load(path: Path) -> Any:
    """The fit in a file from `save` or from a checkpoint. If it has no draws yet, all that it can do is `resume`."""
    return storage.read(path).result()
