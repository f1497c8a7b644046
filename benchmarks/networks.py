"""The real networks, their hold-out split, and a logistic regression to compare with."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks import FOLDER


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


def regression(y, causal=False):
    """Logistic regression on a pair's links at other times, its nodes' degrees and their shared neighbours.

    If `causal`, it sees only earlier times.
    """
    seen, links, index = ~np.isnan(y), np.nan_to_num(y), np.arange(len(y))
    lag = index[:, None] - index
    columns = []
    for times in [lag == 1, lag > 0] if causal else [lag == 1, lag == -1, lag != 0]:
        count = np.tensordot(times * 1.0, seen, 1)
        columns += [np.tensordot(times * 1.0, links, 1) / np.maximum(count, 1), count > 0]
    known = np.roll(links, 1, 0) if causal else links
    # A pair's own link is taken out of the degrees.
    degrees = np.log1p(known.sum(2, keepdims=True) - known) + np.log1p(known.sum(1, keepdims=True) - known)
    x = np.stack([*columns, degrees, np.log1p(known @ known)], -1)
    training = seen & ~np.eye(y.shape[1], dtype=bool) & (index >= causal)[:, None, None]
    model = LogisticRegression(max_iter=1000).fit(x[training], y[training])
    return model.predict_proba(x.reshape(-1, x.shape[-1]))[:, 1].reshape(y.shape)
