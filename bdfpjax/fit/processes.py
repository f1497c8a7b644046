"""Chains shared among the processes of `jax.distributed`. Each runs its own, and all keep copies of the others."""

import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from bdfpjax.fit import storage
from bdfpjax.infer.distributed import PENDING, num_processes

Result = TypeVar("Result")
# Every process must work out the same pause between exchanges, or one would stand waiting for another.
EXCHANGE_SECONDS, BYTES_PER_SECOND = 10.0, 5e6
RUNNING, DONE, RESTART = "running", "done", "restart"


class Restart(Exception):
    """The chains must start again, under `Job.revised`."""


def from_each_process(value: Any) -> list[Any]:
    """Every process's value, of any kind that a saved fit can hold."""
    if num_processes() == 1:
        return [value]
    parts = storage.pack(value)
    sizes = process_allgather(np.array([len(part) for part in parts]))
    padded = [np.pad(part, (0, most + 1 - len(part))) for part, most in zip(parts, sizes.max(0), strict=True)]
    gathered = process_allgather(padded)
    return [storage.unpack(index[: size[0]], content) for size, index, content in zip(sizes, *gathered, strict=True)]


def check_same_fit(y: Any, settings: Any) -> None:
    if num_processes() > 1:
        each = from_each_process((zlib.crc32(np.ascontiguousarray(y).data), settings))
        if any(other != each[0] for other in each):
            raise ValueError(
                "Every process must have the same whole data, seed and numbers of draws, or resume from the same file."
            )


class Exchange:
    """Keeps a list of chains up to date, and makes every process stop if one does."""

    def __init__(self, chains: list[Any], shared: bool) -> None:
        self._chains, self._is_over = chains, not shared or num_processes() == 1
        self._due = time.monotonic() + EXCHANGE_SECONDS
        self.own = range(len(chains)) if self._is_over else range(jax.process_index(), len(chains), num_processes())

    def _swap(self, status: str) -> None:
        own = [(number, replace(self._chains[number], data=None)) for number in self.own]
        statuses, interrupts, parts = zip(*from_each_process((status, PENDING.is_set(), own)), strict=True)
        for number, chain in (pair for part in parts for pair in part if pair[0] not in self.own):
            self._chains[number] = replace(chain, data=self._chains[number].data)
        leaves = jax.tree.leaves([vars(chain) for part in parts for _, chain in part])
        num_bytes = sum(each.nbytes for each in leaves if isinstance(each, np.ndarray))
        self._due = time.monotonic() + max(EXCHANGE_SECONDS, num_bytes / BYTES_PER_SECOND)
        failures = set(statuses) - {RUNNING, DONE, RESTART}
        self._is_over = bool(failures) or any(interrupts) or RESTART in statuses or RUNNING not in statuses
        if status in failures:
            return
        for failure in failures:
            raise RuntimeError(f"Another process failed: {failure}")
        if any(interrupts):
            raise KeyboardInterrupt
        if RESTART in statuses:
            raise Restart

    def if_due(self) -> None:
        if not self._is_over and (time.monotonic() >= self._due or PENDING.is_set()):
            self._swap(RUNNING)

    def around(self, work: Callable[[], Result]) -> Result:
        """Do this process's share, and wait for the others."""
        try:
            result = work()
        except Exception as error:
            if not self._is_over:
                self._swap(RESTART if isinstance(error, Restart) else repr(error))
            raise
        while not self._is_over:
            self._swap(DONE)
        return result


def together(work: Callable[[], Result]) -> Result:
    """Work that every process does for itself. If it fails on one, it fails on all."""
    return Exchange([], True).around(work)
