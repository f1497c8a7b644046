"""Chains side by side. Compiled steps release the interpreter, so each lane's thread gets a core or a device."""

import os
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import nullcontext
from typing import Any, TypeVar

import jax
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from bdfpjax.infer.lanes import Lane, Step, assign_lanes, on_a_core

Result = TypeVar("Result")
Task = Generator[Step | int, Any, Result]
"""It yields steps and is sent their results. After each small piece of work it yields the number of sweeps in it."""

TURN_SECONDS = 0.3
# By then a first step has been traced, and the compiler leaves the interpreter free.
PATIENCE_SECONDS = 2.5


class _Crew:
    """The tasks of one lane."""

    def __init__(self, lane: Lane, tasks: dict[int, Task[Any]], results: dict[int, Any]) -> None:
        self._lane, self._tasks, self._results = lane, tasks, results
        self._replies: dict[int, Any] = dict.fromkeys(tasks)
        self._waiting: dict[int, Step] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._replies or self._waiting)

    def work(self) -> int:
        """Take the tasks on to their next requests, or else serve those that are furthest behind. Count the sweeps."""
        count = 0
        if not self._replies:
            first = min(self._waiting.values(), key=lambda step: step.clock)
            numbers = [number for number, step in self._waiting.items() if step.matches(first)]
            self._replies = dict(zip(numbers, self._lane([self._waiting.pop(each) for each in numbers]), strict=True))
        for number in list(self._replies):
            try:
                request = self._tasks[number].send(self._replies.pop(number))
            except StopIteration as stop:
                self._results[number] = stop.value
                continue
            if isinstance(request, Step):
                self._waiting[number] = request
            else:
                count, self._replies[number] = count + request, None
        return count


def _num_cores() -> int:
    """Those that a scheduler lets this process use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_side_by_side(
    tasks: Sequence[Task[Result]],
    description: str,
    num_sweeps: int,
    progress_bar: bool,
    shard_length: int | None = None,
    between_turns: Callable[[], None] = lambda: None,
) -> list[Result]:
    """The lanes take short turns, so they keep abreast. If one fails or the user interrupts, all stop there."""
    x64, home, lanes = jax.enable_x64.value, jax.default_device.value, assign_lanes(len(tasks), shard_length)
    results: dict[int, Result] = {}

    def take_turn(crew: _Crew) -> tuple[_Crew, int]:
        count, deadline = 0, time.monotonic() + TURN_SECONDS
        with jax.enable_x64(x64), jax.default_device(home):  # the settings belong to a thread
            while crew.is_busy and time.monotonic() < deadline:
                count += crew.work()
        return crew, count

    crews = [_Crew(lane, {number: tasks[number] for number in share}, results) for lane, share in lanes]
    # On CPU, batched LAPACK calls from two threads can deadlock.
    batches_on_cpu = jax.default_backend() == "cpu" and any(lane is not on_a_core for lane, _ in lanes)
    pool = ThreadPoolExecutor(1 if batches_on_cpu else max(_num_cores(), jax.local_device_count()))
    with (
        tqdm(total=num_sweeps, desc=description, unit="sweep", disable=not progress_bar) as bar,
        threadpool_limits(1, "blas") if len(tasks) > 1 else nullcontext(),
    ):
        try:
            running: set[Any] = {pool.submit(take_turn, crew) for crew in crews}
            while running:
                done, running = wait(running, PATIENCE_SECONDS, FIRST_COMPLETED)
                for crew, count in (future.result() for future in done):
                    bar.update(count)
                    running |= {pool.submit(take_turn, crew)} if crew.is_busy else set()
                between_turns()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return [results[number] for number in range(len(tasks))]
