"""The tests, and the timings against 2 CPU cores and dynamax, on a machine with a GPU: `python -m benchmarks.gpu`."""

import argparse
import subprocess
import sys

from benchmarks.fresh import fresh, header, row

# Each kind's sizes rise, so that the table shows from where a GPU pays.
SIZES = {
    "chain": [(200_000, 30), (1_000_000, 300)],
    "hmm": [(10_000, 8), (100_000, 8), (1_000_000, 8)],
    "features": [(24, 500, 4, 10), (48, 1000, 10, 30), (200, 2000, 20, 100)],
    "network": [(10, 100, 6), (10, 1000, 6)],
}
MANY_CHAINS = 64


def backend():
    import jax

    return {"backend": jax.default_backend()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tests", "dynamax", *SIZES], help="default: %(default)s")
    parts = parser.parse_args().parts
    if fresh("gpu:backend")["backend"] == "cpu":
        sys.exit('JAX sees no GPU. Install it with: pip install ".[benchmark,cuda]"')
    if "tests" in parts:
        subprocess.run([sys.executable, "-m", "pytest", "-m", "not end_to_end"], check=True)
    if "dynamax" in parts:
        header("Problem", "Peer", "Ours", "Theirs", "Ratio")
        for parallel in (False, True):
            fresh("markov_speed:messages_and_paths", 1_000_000, parallel)
    header("Data", "Chains", "2 CPU cores (ms)", "GPU (ms)", "Ratio")
    for kind in filter(parts.count, SIZES):
        for size, num_chains in [*((size, 2) for size in SIZES[kind]), (SIZES[kind][0], MANY_CHAINS)]:
            cpu, gpu = (
                fresh("scaling:sweep", kind, size, num_chains, on_two_cpu_cores=each)["sweep"] for each in (True, False)
            )
            row(f"{kind} {' x '.join(map(str, size))}", num_chains, 1e3 * cpu, 1e3 * gpu, cpu / gpu)


if __name__ == "__main__":
    main()
