"""What ten times the data cost, with the number of features or states held fixed."""

import time

from benchmarks.fresh import fresh, header, row

PAIRS = {
    "Steps": ("hmm", (30_000, 8), (300_000, 8)),
    "Objects": ("features", (24, 400, 4, 10), (24, 4000, 4, 10)),
    "Times": ("features", (24, 400, 4, 10), (240, 400, 4, 10)),
    "Pairs of nodes": ("network", (10, 70, 6), (10, 221, 6)),
}
FIXED = {"hmm": {"truncation": 12}, "features": {"trends": False}}


def warm_fit(kind, size, num_chains):
    import bdfpjax as bd
    from benchmarks.problems import simulated

    y, options, _ = simulated(kind, size)
    options |= FIXED.get(kind, {}) | {"num_warmup": 150, "num_chains": num_chains, "progress_bar": False}
    return getattr(bd, f"fit_{kind}")(y, num_samples=8, **options)


def sweep(kind, size, count=100):
    """The seconds in which a warm fit takes one more draw."""
    fit = warm_fit(kind, size, 1)
    began = time.perf_counter()
    fit.resume(count, progress_bar=False)
    return {"sweep": (time.perf_counter() - began) / count}


def main():
    header("Ten times the", "Sizes", "Sweep (ms)", "Ratio", "Memory (GB)", "Ratio")
    results = {}
    for name, (kind, *sizes) in PAIRS.items():
        results |= {size: fresh("scaling:sweep", kind, size) for size in sizes if size not in results}
        small, large = (results[size] for size in sizes)
        times = f"{1e3 * small['sweep']:.1f}, {1e3 * large['sweep']:.1f}", large["sweep"] / small["sweep"]
        memory = f"{small['gigabytes']:.1f}, {large['gigabytes']:.1f}", large["gigabytes"] / small["gigabytes"]
        row(name, ", ".join(" x ".join(map(str, size)) for size in sizes), *times, *memory)
