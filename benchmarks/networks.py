"""The real networks, their hold-out split, and a logistic regression to compare with."""

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.panels import FOLDER


def _square(times, senders, receivers, values, fill):
    size = max(senders.max(), receivers.max()) + 1
    y = np.full((times.max() + 1, size, size), fill)
    y[times, senders, receivers] = values
    return y


def vandebunt():
    """A link if either student names the other at least a friendly relation."""
    table = pd.read_csv(FOLDER / "vandebunt/ratings.csv")
    named = table.code.between(1, 3).astype(float).mask(table.code.isin([6, 9]))
    y = _square(table.wave, table.sender, table.receiver, named, np.nan)
    return np.fmax(y, y.swapaxes(1, 2)), np.unique(table.week)


def enron():
    table = pd.read_csv(FOLDER / "enron/edges.csv")
    y = _square(table.snapshot, table.i, table.j, 1, 0.0)
    return np.fmax(y, y.swapaxes(1, 2)), np.arange(len(y))


def s50():
    table = pd.read_csv(FOLDER / "s50/nominations.csv")
    return _square(table.wave, table.sender, table.receiver, table.tie, np.nan), np.arange(3)


def hospital_contacts():
    """Any contact in each window of 12 hours."""
    table = pd.read_csv(FOLDER / "hospital_contacts/contacts.csv")
    y = _square(table.start_s // (12 * 3600), table.i, table.j, 1, 0.0)
    return np.fmax(y, y.swapaxes(1, 2)), 12 * np.arange(len(y))


NETWORKS = {load.__name__: load for load in (vandebunt, enron, s50, hospital_contacts)}


def hidden_pairs(y):
    """A tenth of the upper triangle, mirrored."""
    upper = np.triu(np.random.default_rng(0).random(y.shape) < 0.1, 1)
    return upper | upper.swapaxes(1, 2)


def assess(probabilities, y, scored):
    """Log loss and AUC over the scored pairs that were observed."""
    scored = scored & ~np.isnan(y) & ~np.eye(y.shape[-1], dtype=bool)
    return log_loss(y[scored], probabilities[scored]), roc_auc_score(y[scored], probabilities[scored])
