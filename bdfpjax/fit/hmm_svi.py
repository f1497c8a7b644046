"""`fit_hmm(method="svi")`. The approximation has a factor for the path, for the emissions and for the chain.

The emissions' is a mean field, fitted on minibatches of subsequences with their paths summed out. The chain's is
the exact posterior given the transition counts, whose running mean is its natural-gradient step. Minibatches say too
little of a state that most of them miss, so its emissions are drawn given the whole path instead.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.fit.hmm_input import SequenceInput
from bdfpjax.fit.job import Schedule
from bdfpjax.fit.markov_model import MarkovData, MarkovModel, probe
from bdfpjax.fit.markov_run import MarkovDraws, MarkovRun
from bdfpjax.fit.variational import MAX_STEPS, check_finite, count_steps, run_alone, search, take_steps
from bdfpjax.infer.mean_field import Ascent, MeanField, pace
from bdfpjax.infer.model import BoundModel, Trace, Values, site_terms
from bdfpjax.infer.threads import Task, run_side_by_side
from bdfpjax.markov import messages, paths
from bdfpjax.markov.counts import Counts
from bdfpjax.markov.sequences import Sequences
from bdfpjax.numerics.draws import open_uniform, to_index
from bdfpjax.numerics.keys import fast_key

WINDOW_STEPS, BATCH_WINDOWS = 256, 64
SEARCH_SHARE, MIN_SEARCH_WINDOWS, NUM_BINS = 0.125, 80, 16
# The ascent finishes what the search begins, so its warm-up can be shorter than a sampler's.
WARMUP_SHARE = 0.6
# The running counts remember this share of the data, so each pass over it is worth several steps of EM.
MEMORY = 0.125
# It lets a transition come back that the latest minibatches did not see.
PSEUDO_COUNT = 0.1
CHAIN_WARMUP = 150


class _State(NamedTuple):
    ascent: Ascent
    counts: Counts
    used: Bool[Array, " state"]
    net_sightings: Int[Array, " state"]
    """The minibatches that visited each state, less those that did not."""
    others: Values
    """Values for the sites that the mean field leaves out."""
    key: PRNGKeyArray


def _windows(
    num_steps: int, num_windows: int, choose: Callable[[np.ndarray], np.ndarray] | None = None
) -> tuple[Int[np.ndarray, " step"], Bool[np.ndarray, " step"]]:
    """The steps of some subsequences, or all the steps if those would cover them; and where each begins.

    They are evenly spaced, unless `choose` ranks the first steps of all that there is room for.
    """
    if num_windows * WINDOW_STEPS >= num_steps:
        return np.arange(num_steps), np.arange(num_steps) == 0
    count = num_windows if choose is None else num_steps // WINDOW_STEPS
    first = np.arange(count) * num_steps // count
    first = first if choose is None else np.sort(choose(first)[:num_windows])
    steps = first[:, None] + np.arange(WINDOW_STEPS)
    return steps.ravel(), np.arange(steps.size) % WINDOW_STEPS == 0


def _rare_first(given: SequenceInput, seed: int, first: Int[np.ndarray, " window"]) -> Int[np.ndarray, " window"]:
    """A random order of the windows, in which every part of each channel's range has the same claim to come early."""
    y = given.y if given.size_factors is None else given.y / given.size_factors
    claims, num_bins = np.zeros(len(y)), NUM_BINS if given.symbols is None else len(given.symbols)
    for channel in y.T:
        seen = ~np.isnan(channel)
        bins = np.digitize(channel[seen], np.histogram_bin_edges(channel[seen], num_bins)[1:-1])
        claims[seen] += 1 / np.bincount(bins)[bins]
    weights = np.add.reduceat(claims + claims.mean(), first)
    return first[np.argsort(-weights / np.random.default_rng(seed).random(len(first)))]


def _part(data: MarkovData, steps: Any) -> MarkovData:
    return data._replace(y=data.y[steps], covariate=None if data.covariate is None else data.covariate[steps])


def _law(model: MarkovModel, state: _State) -> tuple[messages.LogLaw, Float[Array, " state"]]:
    """The chain's law; and the log of the states' shares of the time, from which a subsequence starts."""
    matrix, first, _ = state.counts
    logs = jnp.log((((matrix + matrix.T) / 2 if model.edges.reversible else matrix) + PSEUDO_COUNT) * state.used)
    log_shares = jax.nn.log_softmax(jax.nn.logsumexp(logs, 0))
    log_initial = jax.nn.log_softmax(jnp.logaddexp(jnp.log(first * state.used), log_shares))
    return messages.LogLaw(jax.nn.log_softmax(logs), log_initial), log_shares


def _trace(model: MarkovModel, data: MarkovData, state: _State, values: Values) -> Trace:
    """Unused states copy a used one, so that they never seem to fit better."""
    emissions = jnp.where(state.used[:, None], values["emissions"], values["emissions"][jnp.argmax(state.used)])
    bound = BoundModel(replace(model, lengths=(len(data.y),)), (data,), {})
    return bound.trace(state.others | values | {"emissions": emissions})


def _ascend(model: MarkovModel, data: MarkovData, state: _State, start: Array, stop: Array, num_steps: Array) -> _State:
    length, (steps, cuts), starts = len(data.y), _windows(len(data.y), BATCH_WINDOWS), Sequences(model.lengths).starts()
    scale = length / len(steps)

    def step(number: Int[Array, ""], state: _State) -> _State:
        shift_key, draw_key = jax.random.split(jax.random.fold_in(state.key, number))
        chosen = (steps + (scale > 1) * to_index(open_uniform(shift_key), length)) % length
        batch, (law, log_shares), rate = _part(data, chosen), _law(model, state), pace(number, num_steps)
        is_first, is_observed = starts[chosen], ~jnp.isnan(batch.y).reshape(len(chosen), -1).all(1)
        at_cuts = jnp.where((cuts & ~is_first)[:, None] & state.used, log_shares - law.initial, 0)

        def log_joint(values: Values) -> tuple[Array, tuple[Counts, Array]]:
            trace = _trace(model, batch, state, values)
            table, family = trace["y"]["fn"].evidence(batch.y).table().T, trace["emissions"]["fn"]
            smoothed = messages.smooth(law, jax.lax.stop_gradient(table) + at_cuts, is_first | cuts)
            # Its gradient is that of the likelihood with the path summed out.
            expected = scale * jnp.where(smoothed.posterior > 0, smoothed.posterior * table, 0).sum()
            priors = [site_terms(trace[name], values[name]).sum() for name in values if name != "emissions"]
            priors.append((state.used * family.log_prior(trace["emissions"]["value"])).sum())
            first = (is_first[:, None] * smoothed.posterior).sum(0)
            seen = smoothed.posterior.sum(0, where=is_observed[:, None]) > 0.5
            return expected + sum(priors), (Counts(scale * smoothed.counts, scale * first), seen)

        ascent, (counts, seen) = state.ascent.step(draw_key, log_joint, rate)
        ascent = ascent.held_unless("emissions", seen, state.ascent)
        counts = optax.incremental_update(counts, state.counts, rate * min(1 / (MEMORY * scale), 1))
        return state._replace(ascent=ascent, counts=counts, net_sightings=state.net_sightings + 2 * seen - 1)  # type: ignore[arg-type]

    return jax.lax.fori_loop(start, stop, step, state)


@partial(jax.jit, static_argnums=(0, 3))
def _conclude(model: MarkovModel, data: MarkovData, state: _State, num_draws: int) -> tuple[Counts, Array, Values]:
    """The counts and the probed steps of one draw of the whole path; and draws of the mean field's sites."""
    law: MeanField = state.ascent.law
    path_key, missing_key, key = jax.random.split(jax.random.fold_in(state.key, MAX_STEPS), 3)
    starts = Sequences(model.lengths).starts()
    evidence = _trace(model, data, state, law.loc)["y"]["fn"].evidence(data.y)
    path = paths.draw_path(path_key, _law(model, state)[0], evidence.tabulate, evidence.data, starts)[0]
    counts = Counts.of_path(path, starts, len(state.used))
    completed = evidence.family.complete(missing_key, evidence.parameters, evidence.data, path)
    given_path = evidence.family.guide(completed, path, evidence.parameters)
    is_common = (state.net_sightings > 0) & (counts.visits > 0)

    def draw(keys: PRNGKeyArray) -> Values:
        trace = _trace(model, data, state, law.draw(keys[0]))
        values = {name: trace[name]["value"] for name in law.loc}
        return values | {"emissions": jnp.where(is_common[:, None], values["emissions"], given_path.sample(keys[1]))}

    return counts, probe(path), jax.lax.map(draw, jax.random.split(key, (num_draws, 2)))


@dataclass
class _ChainGivenPath(MarkovRun):
    beside: dict[str, np.ndarray] = field(default_factory=dict)
    """For each draw, what a hidden chain's record has that an observed one's lacks."""

    def _keep(self, records: dict[str, np.ndarray]) -> MarkovDraws:
        draws = slice(self.num_draws - len(records["weights"]), self.num_draws)
        records = {name: rows for name, rows in records.items() if name not in ("log_initial", "log_shapes")}
        return super()._keep(records | {name: rows[draws] for name, rows in self.beside.items()})


def _draw_chain(
    key: PRNGKeyArray, model: MarkovModel, data: MarkovData, beside: dict[str, np.ndarray]
) -> Task[MarkovDraws]:
    chain, num_draws = _ChainGivenPath(model, data, model.start(key, data), beside=beside), len(beside["used"])
    while chain.sweeps_until(num_draws) > 0:
        yield (yield from chain.advance(num_draws))
    return chain.result(num_draws)


def _search_part(job: Any, schedule: Schedule) -> tuple[MarkovModel, _State]:
    length = len(job.given.y)
    num_windows = max(int(SEARCH_SHARE * length / WINDOW_STEPS), MIN_SEARCH_WINDOWS)
    steps, cuts = _windows(length, num_windows, partial(_rare_first, job.given, schedule.seed))
    cuts |= (is_first := np.isin(steps, Sequences(job.model.lengths).offsets))
    model = replace(job.model, lengths=tuple(np.diff(np.flatnonzero(cuts), append=len(steps)).tolist()))
    # A window can leave one step of a sequence, which a stationary start cannot take.
    model = replace(model, initial="weights", num_warmup=int(WARMUP_SHARE * model.num_warmup))
    part = replace(job, given=job.given.head(len(steps)), model=model)
    (chain,) = search(replace(part, data=jax.device_put(_part(jax.device_get(job.data), steps))), schedule).chains
    others, found = dict(chain.state.z), chain.result(1).values
    ascent = Ascent.start({name: others.pop(name) for name in ("emissions", "noise_scale") if name in others})
    matrix, scale = found["counts"][0].astype(float), length / len(steps)
    first = np.bincount(np.asarray(chain.state.latents["y"])[is_first], minlength=len(matrix))
    counts = Counts(scale * matrix, scale * first)  # type: ignore[arg-type]
    state = _State(ascent, counts, found["used"][0], jnp.zeros(len(matrix), int), others, fast_key(schedule.key(0)))
    return replace(job.model, edges=chain.model.edges), state


def approximate_hmm(job: Any, schedule: Schedule, num_draws: int) -> tuple[Any, list[MarkovDraws]]:
    """The job, with the truncation that was found and a start for MCMC; and that many draws for each chain."""
    (model, state), data = _search_part(job, schedule), job.data
    num_steps = count_steps(len(data.y) / (WINDOW_STEPS * BATCH_WINDOWS))
    task = take_steps(_ascend, model, data, state, 0, num_steps, num_steps)
    state = run_alone(task, num_steps, schedule)
    check_finite(state.ascent.law)
    counts, probed, drawn = jax.device_get(_conclude(model, data, state, schedule.num_chains * num_draws))

    of_path = {
        "counts": counts.matrix.astype(np.float32),
        "used": counts.matrix.sum(0) + counts.first > 0,
        "probed": probed,
    }
    beside = [
        {name: rows[number :: schedule.num_chains] for name, rows in drawn.items()}
        | {name: np.broadcast_to(each, (num_draws, *each.shape)) for name, each in of_path.items()}
        for number in range(schedule.num_chains)
    ]
    observed = replace(model, family=None, family_sizes=(), lengths=(), num_warmup=CHAIN_WARMUP)
    hyperparameters = {name: each for name, each in data.hyperparameters.items() if name != "noise_scale"}
    given_path = jax.device_put(MarkovData(counts.matrix, hyperparameters, {"first": counts.first}))
    tasks = [_draw_chain(schedule.key(1 + number), observed, given_path, each) for number, each in enumerate(beside)]
    draws = run_side_by_side(tasks, "draws", len(tasks) * (CHAIN_WARMUP + num_draws), schedule.progress_bar)
    return replace(job, model=model, start=jax.device_get(state.ascent.law.loc) | {"counts": counts.matrix}), draws
