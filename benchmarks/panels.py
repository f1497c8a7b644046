"""The real panels, read from the folder named by BDFPJAX_DATA, and the tools to compare with."""

import warnings

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

from benchmarks import FOLDER


def circadian_liver(variable="genotype"):
    counts = pd.read_csv(FOLDER / "circadian_liver/counts.csv.gz")
    means = counts.groupby(["hour", "gene", variable])["count"].mean().to_xarray()
    return np.log2(1 + means.values), means.hour.values


def yeast_cell_cycle(experiment):
    table = pd.read_csv(FOLDER / "yeast_cell_cycle/expression.csv.gz")
    ratios = table[table.experiment == experiment].set_index(["minute", "gene"]).log_ratio.to_xarray()
    return ratios.values[..., None], ratios.minute.values


def chipseq_five_cells():
    table = pd.read_csv(FOLDER / "chipseq_five_cells/signal.csv.gz").query("bin < 500")
    signal = table.set_index(["bin", "cell"]).to_xarray().to_dataarray().transpose("bin", "cell", ...)
    return signal.values, signal.bin.values


PANELS = {
    "circadian_liver": circadian_liver,
    "yeast_cdc15": lambda: yeast_cell_cycle("cdc15"),
    "chipseq_five_cells": chipseq_five_cells,
    "circadian_replicates": lambda: circadian_liver("series"),
    "yeast_alpha": lambda: yeast_cell_cycle("alpha"),
    "yeast_cdc28": lambda: yeast_cell_cycle("cdc28"),
    "yeast_elu": lambda: yeast_cell_cycle("elu"),
}


def hide(y):
    """The panel with a fifth of its entries hidden."""
    return np.where(np.random.default_rng(0).random(y.shape) < 0.2, np.nan, y)


def held_out_rmse(predicted, y):
    return np.sqrt(np.nanmean((predicted - y)[np.isnan(hide(y))] ** 2))


def other_tools(y, times):
    """Each tool's filled-in panel. The imputers get the longer of the time and object axes as their rows."""
    rows = 0 if y.shape[0] > y.shape[1] else 1
    table = np.moveaxis(y, rows, 0)
    filled = {}
    for imputer in (KNNImputer(), IterativeImputer(random_state=0)):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            imputed = imputer.fit_transform(table.reshape(len(table), -1))
        filled[type(imputer).__name__] = np.moveaxis(imputed.reshape(table.shape), 0, rows)
    series = pd.DataFrame(y.reshape(len(y), -1), times).interpolate("index", limit_direction="both")
    return filled | {"interpolation": series.fillna(np.nanmean(y)).to_numpy().reshape(y.shape)}
