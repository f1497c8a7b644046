"""The tests, and the timings against 2 CPU cores and dynamax, on Linux with a GPU: `python -m benchmarks.gpu`.

Each case has a process of its own. They compile and warm up side by side, and are then timed one at a time.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pkgutil import resolve_name

from benchmarks.fresh import compare, fresh, header, row

# Sizes and numbers of chains. They rise, so that the table shows from where a GPU pays.
CASES = {
    "chain": [((1_000_000, 100), 4), ((1_000_000, 100), 64)],
    "hmm": [((10_000, 8), 4), ((100_000, 8), 4), ((1_000_000, 8), 4), ((10_000, 8), 64)],
    "features": [((24, 500, 4, 10), 4), ((200, 2000, 20, 100), 4), ((24, 500, 4, 10), 64)],
    "network": [((10, 100, 6), 4), ((10, 300, 6), 4), ((10, 100, 6), 64)],
}
DYNAMAX = [(100_000, False), (100_000, True), (1_000_000, True)]
TIMED_SECONDS = 2


def backend():
    import jax

    return {"backend": jax.default_backend()}


def sweeps(kind, size, num_chains):
    """Warms up, and returns the function that times one more draw in every chain, without the closing verdict."""
    from benchmarks.scaling import warm_fit

    run = warm_fit(kind, size, num_chains)._run
    # A Markov fit works through several sweeps in each compiled call.
    count = getattr(run.job.model, "chunk_sweeps", 2)

    def timed():
        nonlocal count
        run.wanted, began = run.wanted + count, time.perf_counter()
        with run.scope():
            run._sample()
        if (elapsed := time.perf_counter() - began) > TIMED_SECONDS / 2:
            return elapsed / count
        count *= int(TIMED_SECONDS / elapsed)
        return timed()

    return timed


def _child(name, arguments, cores, everyone, turn):
    warnings.simplefilter("ignore")
    if cores:
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.sched_setaffinity(0, cores)
    try:
        timed = resolve_name(f"benchmarks.{name}")(*arguments)
    finally:
        everyone.wait()
    with turn:
        return timed()


def side_by_side(jobs):
    """Each job with its result, as they come. A job is a function's name, its arguments, and any CPU cores to use."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(jobs), spawn, max_tasks_per_child=1) as pool:
        shared = manager.Barrier(len(jobs)), manager.Lock()
        futures = {pool.submit(_child, *job, *shared): job for job in jobs}
        yield from ((futures[each], each.result()) for each in as_completed(futures))


def time_fits(kinds):
    cases = [(kind, *case) for kind in kinds for case in CASES[kind]]
    cores = sorted(os.sched_getaffinity(0))
    pairs = [tuple(cores[(2 * number + each) % len(cores)] for each in (0, 1)) for number in range(len(cases))]
    jobs = [("gpu:sweeps", case, each) for case, pair in zip(cases, pairs, strict=True) for each in (pair, None)]
    times = {job[1:]: 1e3 * elapsed for job, elapsed in side_by_side(jobs)}
    header("Data", "Chains", "2 CPU cores (ms)", "GPU (ms)", "Ratio")
    for case, pair in zip(cases, pairs, strict=True):
        cpu, gpu = times[case, pair], times[case, None]
        row(f"{case[0]} {' x '.join(map(str, case[1]))}", case[2], cpu, gpu, cpu / gpu)


def time_dynamax():
    header("Problem", "Peer", "Ours", "Theirs", "Ratio")
    for _, races in side_by_side([("markov_speed:against_dynamax", case, None) for case in DYNAMAX]):
        for race in races:
            compare(*race)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tests", "dynamax", *CASES], help="default: %(default)s")
    parts = parser.parse_args().parts
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if fresh("gpu:backend")["backend"] == "cpu":
        sys.exit('JAX sees no GPU. Install it with: pip install ".[benchmark,cuda]"')
    if "tests" in parts:
        subprocess.run([sys.executable, "-m", "pytest", "-n", "auto", "-m", "not end_to_end"], check=True)
    if "dynamax" in parts:
        time_dynamax()
    if kinds := [kind for kind in CASES if kind in parts]:
        time_fits(kinds)


if __name__ == "__main__":
    main()
