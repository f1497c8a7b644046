"""The infinite HMM (Teh et al., 2006) with the beam sampler (Van Gael et al., 2008), as a baseline.

It shares no code with bdfpjax. The emission priors are those of the SHGP paper, and NaN entries are missing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

# The scan is compiled for multiples of this many states.
GRAIN = 16


def _by_state(values, path, num_states):
    return np.stack([np.bincount(path, column, num_states) for column in values.T], 1)


class Poisson:
    """Rates are Gamma(1, 1)."""

    @staticmethod
    def draw(rng, y, path, num_states):
        total, count = (_by_state(each, path, num_states) for each in (np.nan_to_num(y), ~np.isnan(y)))
        return {"rate": rng.gamma(1 + total, 1 / (1 + count))}

    @staticmethod
    def log_density(y, rate):
        return y * jnp.log(rate) - rate - jax.lax.lgamma(y + 1)

    @staticmethod
    def table(y, rate):
        return jnp.nan_to_num(y) @ jnp.log(rate).T - ~jnp.isnan(y) @ rate.T


class Gaussian:
    """Means and variances are normal-inverse-gamma(0, 1, 1, 1)."""

    @staticmethod
    def draw(rng, y, path, num_states):
        moments = ~np.isnan(y), np.nan_to_num(y), np.nan_to_num(y) ** 2
        count, total, squares = (_by_state(each, path, num_states) for each in moments)
        variance = (1 + (squares - total**2 / (1 + count)) / 2) / rng.gamma(1 + count / 2)
        return {"mean": rng.normal(total / (1 + count), np.sqrt(variance / (1 + count))), "scale": np.sqrt(variance)}

    @staticmethod
    def log_density(y, mean, scale):
        return jax.scipy.stats.norm.logpdf(y, mean, scale)

    @staticmethod
    def table(y, mean, scale):
        return jnp.nansum(Gaussian.log_density(y[:, None], mean, scale), 2)


class State(NamedTuple):
    path: np.ndarray
    weights: np.ndarray
    """Beta for each state in use, and then for all the others."""
    alpha: float
    gamma: float


class Draw(NamedTuple):
    initial: np.ndarray
    matrix: np.ndarray
    emissions: dict


def _dirichlet(rng, shapes):
    """Through logarithms, since the shapes can be tiny."""
    shapes = np.maximum(shapes, 1e-300)
    return softmax(np.log(rng.gamma(shapes + 1)) + np.log(rng.random(shapes.shape)) / shapes, -1)


def _rows_of(path):
    """The row that leads to each step. Row 0 starts the sequence."""
    return np.append(0, path[:-1] + 1)


def _update_weights(rng, state, counts, learn):
    """The restaurant franchise's tables, then the concentrations under Gamma(1, 1) priors, then beta."""
    row, dish = np.nonzero(counts)
    sizes = counts[row, dish]
    seated, dishes = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes), np.repeat(dish, sizes)
    pull = state.alpha * state.weights[dishes]
    tables = np.bincount(dishes, rng.random(len(dishes)) * (pull + seated) <= pull)

    def concentration(old, num_groups, customers):
        flips = rng.random(len(customers)) < customers / (customers + old)
        return rng.gamma(1 + num_groups - flips.sum()) / (1 - np.log(rng.beta(old + 1, customers)).sum())

    if learn:
        state = state._replace(
            alpha=concentration(state.alpha, tables.sum(), counts.sum(1)[counts.any(1)]),
            gamma=concentration(state.gamma, len(tables), tables.sum(keepdims=True)),
        )
    return state._replace(weights=_dirichlet(rng, np.append(tables, state.gamma)))


def _extend(rng, state, rows, smallest):
    """Break sticks until no state that is not represented could pass any slice."""
    weights = state.weights
    while rows[:, -1].max() > smallest:
        weights = np.append(weights[:-1], weights[-1] * _dirichlet(rng, np.array([1, state.gamma])))
        shares = _dirichlet(rng, np.tile(state.alpha * weights[-2:], (len(rows), 1)))
        rows = np.vstack([np.hstack([rows[:, :-1], rows[:, -1:] * shares]), _dirichlet(rng, state.alpha * weights)])
    return weights, rows


@jax.jit(static_argnums=0)
def _draw_path(family, y, emissions, rows, slices, waits):
    """Forward filtering and backward sampling over the transitions that pass each step's slice."""
    table, into = family.table(y, **emissions), rows[1:].T

    def weigh(reach, log_likelihoods):
        possible = jnp.where(reach > 0, log_likelihoods, -jnp.inf)
        joint = reach * jnp.exp(possible - possible.max())
        return joint / joint.sum()

    def forward(filtered, step):
        filtered = weigh(jnp.dot(jnp.where(into > step[0], 1.0, 0), filtered), step[1])
        return filtered, filtered

    def pick(weights, waits):
        """The winner of a race of exponential times."""
        return jnp.argmax(weights / waits)

    def backward(following, step):
        state = pick(step[0] * (into[following] > step[1]), step[2])
        return state, state

    first = weigh(rows[0] > slices[0], table[0])
    last, later = jax.lax.scan(forward, first, (slices[1:], table[1:]))
    filtered, end = jnp.vstack([first, later]), pick(last, waits[-1])
    return jnp.append(jax.lax.scan(backward, end, (filtered[:-1], slices[1:], waits[:-1]), reverse=True)[1], end)


def sweep(rng, family, y, state, learn=True):
    """The next state, and the parameters that its path was drawn under. `learn=False` fixes the concentrations."""
    size = len(state.weights) - 1
    counts = np.zeros((size + 1, size), int)
    np.add.at(counts, (_rows_of(state.path), state.path), 1)
    state = _update_weights(rng, state, counts, learn)
    rows = _dirichlet(rng, state.alpha * state.weights + np.pad(counts, ((0, 0), (0, 1))))
    slices = rng.random(len(y)) * rows[_rows_of(state.path), state.path]
    weights, rows = _extend(rng, state, rows, slices.min())
    size = len(weights) - 1
    spare = -size % GRAIN
    emissions, rows = family.draw(rng, y, state.path, size + spare), np.pad(rows[:, :-1], (0, spare))
    with jax.enable_x64():
        path = np.asarray(_draw_path(family, y, emissions, rows, slices, rng.exponential(size=(len(y), size + spare))))
    used, path = np.unique(path, return_inverse=True)
    draw = Draw(rows[0, used], rows[used + 1][:, used], {name: each[used] for name, each in emissions.items()})
    return state._replace(path=path, weights=np.append(weights[used], np.delete(weights, used).sum())), draw


def sample(family, y, num_start_states, num_warmup, num_samples, seed):
    """Draws for `y[step, channel]`, from a path that is uniform over that many states."""
    rng = np.random.default_rng(seed)
    used, path = np.unique(rng.integers(num_start_states, size=len(y)), return_inverse=True)
    state, draws = State(path, np.full(len(used) + 1, 1 / (len(used) + 1)), 1.0, 1.0), []
    for _ in range(num_warmup + num_samples):
        state, draw = sweep(rng, family, y, state)
        draws.append(draw)
    return draws[num_warmup:]
