"""Running a measurement in a process of its own, and printing the results."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from pkgutil import resolve_name

ENOUGH_SECONDS = 3


def _child(name, arguments):
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    warnings.simplefilter("ignore")
    began = time.perf_counter()
    result = resolve_name(f"benchmarks.{name}")(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "gigabytes": peak} | ((result() if callable(result) else result) or {})


def fresh(name, *arguments):
    """The time and peak memory of `module:function`, imports included, with the dictionary that it returns.

    It can instead return a function for that dictionary, which is not timed.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_child, name, arguments).result()


def seconds(function, *arguments, repeats=15):
    """The median, after one call to compile. A slow function is called fewer times."""
    from jax import block_until_ready

    times = []
    while len(times) <= repeats and sum(times[1:]) < ENOUGH_SECONDS:
        times.append(timeit.timeit(lambda: block_until_ready(function(*arguments)), number=1))
    return statistics.median(times[1:])


def row(*cells):
    """A line of a Markdown table."""
    shown = [
        (f"{each:,.0f}" if each >= 100 else f"{each:.2g}" if each < 10 else f"{each:.0f}")
        if isinstance(each, float)
        else each
        for each in cells
    ]
    print("|", " | ".join(map(str, shown)), "|", flush=True)


def compare(problem, peer, ours, theirs, is_rate=False):
    """A line for two times in seconds, or two rates. The ratio is above 1 where we are faster."""
    scale, unit = (1, "") if is_rate else (1e3, " ms")
    cells = [f"{float(f'{scale * each:.3g}'):,g}{unit}" for each in (ours, theirs)]
    row(problem, peer, *cells, float(ours / theirs if is_rate else theirs / ours))


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))
