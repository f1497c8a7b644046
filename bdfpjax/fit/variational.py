"""What the variational fits share: the sampler's search of a part of the data, and the loop over minibatches."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from bdfpjax.fit.job import Job, Schedule
from bdfpjax.fit.sampling import Run
from bdfpjax.infer.lanes import Step
from bdfpjax.infer.threads import Task, run_side_by_side

EPOCHS, MIN_STEPS, MAX_STEPS, CHUNK_STEPS = 10, 400, 3000, 10


def search(job: Job, schedule: Schedule) -> Run:
    """One chain's warm-up. No gradient can tell how many features or states there are, but its moves can."""
    run = Run(job, schedule._replace(num_chains=1, num_samples=1, shard=False, method="mcmc"))
    run.finish()
    return run


def count_steps(batches_in_data: float) -> int:
    return int(np.clip(EPOCHS * batches_in_data, MIN_STEPS, MAX_STEPS))


def take_steps(
    function: Callable[..., Any], model: Hashable, data: Any, state: Any, first: int, last: int, *numbers: int
) -> Task[Any]:
    """`function(model, data, state, start, stop, *numbers)` does the steps in that range."""
    for start in range(first, last, CHUNK_STEPS):
        stop = min(start + CHUNK_STEPS, last)
        state = jax.block_until_ready((yield Step(function, model, data, (state,), (start, stop, *numbers), start)))
        yield stop - start
    return state


def run_alone(task: Task[Any], num_steps: int, schedule: Schedule) -> Any:
    return run_side_by_side([task], "variational steps", num_steps, schedule.progress_bar)[0]


def check_finite(values: Any) -> None:
    if not all(np.isfinite(each).all() for each in jax.tree.leaves(values)):
        raise FloatingPointError("The variational fit did not stay finite. Use method='mcmc'.")
