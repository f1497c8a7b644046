"""Chains on threads. Compiled steps release the interpreter, so each chain gets a core."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from typing import TypeVar

import jax
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

Result = TypeVar("Result")
Tick = Callable[[int], None]
# Compiler options for steps that run this way: sharing small loops among busy cores only adds hand-overs.
ONE_CORE_EACH = {
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


class _Abandoned(Exception):
    pass


def run_side_by_side(
    jobs: Sequence[Callable[[Tick], Result]], description: str, num_ticks: int, progress_bar: bool
) -> list[Result]:
    """Each job calls `tick` as it finishes sweeps. If one fails or the user interrupts, the others stop there."""
    stop, x64 = threading.Event(), jax.enable_x64.value

    def tick(num_sweeps: int) -> None:
        if stop.is_set():
            raise _Abandoned
        with bar.get_lock():
            bar.update(num_sweeps)

    def run(job: Callable[[Tick], Result]) -> Result:
        with jax.enable_x64(x64):  # the setting belongs to a thread
            return job(tick)

    with (
        tqdm(total=num_ticks, desc=description, unit="sweep", disable=not progress_bar) as bar,
        threadpool_limits(1, "blas") if len(jobs) > 1 else nullcontext(),
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        futures = [pool.submit(run, job) for job in jobs]
        try:
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()
    return [future.result() for future in futures]
