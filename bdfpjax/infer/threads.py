"""Chains on threads. Compiled steps release the interpreter, so each chain gets a core."""

import os
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import nullcontext
from typing import Any, TypeVar

import jax
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

Result = TypeVar("Result")
Task = Generator[int, None, Result]
"""It yields the number of sweeps in each small piece of work."""

# Compiler options for steps that run this way: sharing small loops among busy cores only adds hand-overs.
ONE_CORE_EACH = {
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
TURN_SECONDS = 0.3


def run_side_by_side(
    tasks: Sequence[Task[Result]],
    description: str,
    num_sweeps: int,
    progress_bar: bool,
    between_turns: Callable[[], None] = lambda: None,
) -> list[Result]:
    """The tasks take short turns, so they keep abreast. If one fails or the user interrupts, all stop there."""
    x64, results = jax.enable_x64.value, {}

    def take_turn(number: int) -> tuple[int, int]:
        count, deadline = 0, time.monotonic() + TURN_SECONDS
        with jax.enable_x64(x64):  # the setting belongs to a thread
            try:
                while time.monotonic() < deadline:
                    count += next(tasks[number])
            except StopIteration as stop:
                results[number] = stop.value
        return number, count

    pool = ThreadPoolExecutor(os.cpu_count())
    with (
        tqdm(total=num_sweeps, desc=description, unit="sweep", disable=not progress_bar) as bar,
        threadpool_limits(1, "blas") if len(tasks) > 1 else nullcontext(),
    ):
        try:
            running: set[Any] = {pool.submit(take_turn, number) for number in range(len(tasks))}
            while running:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for number, count in (future.result() for future in done):
                    bar.update(count)
                    running |= set() if number in results else {pool.submit(take_turn, number)}
                between_turns()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return [results[number] for number in range(len(tasks))]
