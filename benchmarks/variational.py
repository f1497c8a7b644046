"""`method="svi"` against MCMC on held-out data. MCMC gets one chain, to keep the run affordable."""

import time

from benchmarks import FOLDER
from benchmarks.fresh import fresh, header, row

LARGE_PANEL = (200, 2000, 20, 100)


def _chromhmm():
    import pandas as pd

    from benchmarks.sequences import split

    paths = sorted(FOLDER.glob("chromhmm_binarized/*_binary.txt.gz"))
    train, test = map(
        list, zip(*(split(pd.read_csv(path, sep="\t", skiprows=1).to_numpy()) for path in paths), strict=True)
    )
    return "hmm", train, {"emission": "bernoulli"}, test, sum(map(len, test))


def _large_panel():
    import numpy as np

    import bdfpjax as bd
    from benchmarks.panels import hide
    from benchmarks.problems import SEED

    y = bd.planted_panel(SEED, LARGE_PANEL[:3], LARGE_PANEL[3], missing=0).y
    hidden = np.isnan(hide(y))
    return "features", hide(y), {}, np.where(hidden, y, np.nan), hidden.sum()


PROBLEMS = {"ChromHMM's calls": _chromhmm, "The large panel": _large_panel}


def run(name, method):
    import bdfpjax as bd

    kind, train, options, test, count = PROBLEMS[name]()
    options |= {"method": "svi"} if method == "svi" else {"num_chains": 1, "num_samples": 200}
    began, fit = time.perf_counter(), getattr(bd, f"fit_{kind}")(train, **options, progress_bar=False)
    result = {
        "fitting": time.perf_counter() - began,
        "found": f"{fit.summary().filter(like='num_', axis=0)['mean'].item():.0f}",
    }
    return lambda: result | {"score": fit.score(test) / count}


def main(names=PROBLEMS):
    header("Data", "Method", "Held-out score", "States or features", "Time (s)", "Memory (GB)")
    for name in names:
        for method in ("svi", "mcmc"):
            result = fresh("variational:run", name, method)
            row(name, method, f"{result['score']:.4f}", result["found"], result["fitting"], result["gigabytes"])
