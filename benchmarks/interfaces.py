"""Every model through each interface, small and large, beside its peers."""

import tempfile
from pathlib import Path

from benchmarks.fresh import fresh, header, row

OURS = {"Fit": "ours:fit", "Model": "ours:model", "Command": "ours:command"}
PEERS = {
    "chain": {"deeptime": "peers:bayesian_msm"},
    "hmm": {
        "deeptime": "peers:bayesian_hmm",
        "NUTS": "peers:nuts",
        "hmmlearn EM": "peers:hmmlearn",
        "dynamax EM": "peers:dynamax",
    },
    "features": {"DiscreteHMCGibbs": "peers:discrete_gibbs"},
    "network": {"DiscreteHMCGibbs": "peers:discrete_gibbs"},
}
# Steps and states; times, objects, variables and features; times, nodes and groups.
SIZES = {
    "chain": [(5000, 9), (500_000, 100)],
    "hmm": [(1000, 3), (50_000, 8)],
    "features": [(8, 40, 3, 3), (32, 600, 5, 12)],
    "network": [(5, 30, 2), (8, 90, 5)],
}


def main(kinds=SIZES):
    header(
        "Data",
        "Through",
        "Compiling (s)",
        "Sweep (ms)",
        "Effective draws/s",
        "Found",
        "Answer (s)",
        "Over the fit's",
        "Memory (GB)",
    )
    for kind, size in [(name, size) for name in kinds for size in SIZES[name]]:
        with tempfile.TemporaryDirectory() as folder:
            fresh("problems:write", kind, size, Path(folder))
            for number, (name, function) in enumerate((OURS | PEERS[kind]).items()):
                result = fresh(function, kind, size, Path(folder))
                seconds, compiling = result["seconds"], result.get("compiling", 0.0)
                reference = seconds if number == 0 else reference
                rates = ["", ""]
                if "sweeps" in result:
                    sampling = result.get("sampling", seconds - compiling)
                    rates = [1e3 * sampling / result["sweeps"], result["effective"] / sampling]
                mark = "" if result.get("converged", True) else "> "
                answer = f"{mark}{seconds:.1f}", f"{mark}{seconds / reference:.2f}"
                label = f"{kind} {' x '.join(map(str, size))}" * (number == 0)
                row(label, name, compiling, *rates, result.get("found", ""), *answer, result["gigabytes"])
