"""`fit_features(method="svi")`. The loadings, scales and shared trends get a mean field, fitted on minibatches.

What is particular to each object keeps its exact law given those. It is drawn whenever the object is in a batch,
which makes the gradient that of the bound with the objects summed out (after Hoffman and Blei, 2015).
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from bdfpjax.features.allocation import Features
from bdfpjax.features.baselines import Baselines, update_own_levels, update_own_noise
from bdfpjax.features.factors import log_profile_prior
from bdfpjax.features.gaussian_scores import redraw_loadings
from bdfpjax.features.linear_gaussian import objects_last
from bdfpjax.features.object_moves import draw_members, with_members
from bdfpjax.features.trends import Trends, update_own_trends
from bdfpjax.fit.feature_chain import ChainDraws
from bdfpjax.fit.feature_model import relative_gaps
from bdfpjax.fit.job import Schedule
from bdfpjax.fit.panel_chain import PanelStart, Snapshot
from bdfpjax.fit.panel_model import Leftover, Panel, PanelData, PanelModel, panel_likelihood
from bdfpjax.fit.variational import check_finite, count_steps, run_alone, search, take_steps
from bdfpjax.infer.mean_field import Ascent, pace
from bdfpjax.infer.model import BoundModel, Values, trace_terms
from bdfpjax.infer.threads import Task
from bdfpjax.numerics.keys import fast_key

BATCH_OBJECTS, SEARCH_SHARE, MIN_SEARCH_OBJECTS = 128, 0.125, 200
# Passes over the objects before the ascent. Over them the noise cools from this multiple, so that no object sticks.
SETTLING_EPOCHS, FIRST_HEAT = 6, 4.0
# The whole draws cover this many entries, within these bounds.
DRAWN_ENTRIES, WHOLE_DRAWS = 2e8, (32, 400)


class _Objects(NamedTuple):
    members: Bool[Array, "slot object"]
    baselines: Baselines
    trends: Trends | None

    def map(self, function: Any, *others: "_Objects") -> "_Objects":
        """Apply a function to the arrays whose last axis is the objects."""

        def on(parts: Any, *names: str) -> Any:
            return parts[0]._replace(**{name: function(*(getattr(each, name) for each in parts)) for name in names})

        members, baselines, trends = zip(self, *others, strict=True)
        factors = on([each.factors for each in baselines], "scores", "column_variance")
        baselines = on(baselines, "shared_levels", "levels", "noise_precision")._replace(factors=factors)
        shared, drift = zip(*trends, strict=True) if self.trends else (None, None)
        own = self.trends and Trends(on(shared, "scores", "column_variance"), on(drift, "profiles", "row_variance"))
        return _Objects(function(*members), baselines, own)

    def under(self, values: Values) -> "_Objects":
        if self.trends is None:
            return self
        return self._replace(
            trends=self.trends._replace(shared=self.trends.shared._replace(profiles=values["profiles"]))
        )

    def trend(self) -> Any:
        return self.trends.term() if self.trends else 0.0


class _State(NamedTuple):
    ascent: Ascent
    objects: _Objects
    found: Features
    """In the part that was searched. It fixes the spans, and informs `alpha` and `birth_rate`."""
    order: Int[Array, " object"]
    key: PRNGKeyArray

    def features(self, members: Bool[Array, "slot object"]) -> Features:
        return with_members(self.found.packed[:, :2], members, self.found.num_times)


def _sites(model: PanelModel, data: PanelData, found: Features, values: Values) -> tuple[Values, Array]:
    """The hyperparameters, and their log density with the allocation's."""
    values = values | {"features": found.packed}
    trace = BoundModel(model.sample_features, (data, found.num_objects), {}).trace(values)
    log_density = sum(each.sum() for each in trace_terms(trace, values).values())
    return {name: trace[name]["value"] for name in data.hyperparameters}, jnp.asarray(log_density)


def _visit(
    model: PanelModel, data: PanelData, state: _State, number: Array, values: Values, heat: Any, key: PRNGKeyArray
) -> tuple[_State, PanelData, _Objects]:
    """Redraw the next batch of objects. Also that batch's data and new values."""
    num_objects, keys = len(state.order), jax.random.split(key, 4)
    size, scales = min(BATCH_OBJECTS, num_objects), _sites(model, data, state.found, values)[0]
    chosen = state.order[(number * size + jnp.arange(size)) % num_objects]
    data, batch = data._replace(y=data.y[..., chosen]), state.objects.map(lambda each: each[..., chosen]).under(values)
    scales["noise_scale"] *= heat
    (members, baselines, trends), trend = batch, batch.trend()

    # While objects are still settling, those that were searched tell how common each feature is.
    share = (state.found.sizes + 0.5) / (state.found.num_objects + 1)
    share = jnp.where(heat > 1, share, (state.objects.members.sum(1) + 0.5) / (num_objects + 1))
    mean, log_odds = baselines.shared_levels + trend, jax.scipy.special.logit(share)
    likelihood = panel_likelihood(state.features(members), scales, data, mean, baselines.noise_precision)
    features = draw_members(keys[0], likelihood, objects_last(data.y), values["loadings"], log_odds)
    if model.with_levels:
        noise, level = (scales[name] / data.unit for name in ("noise_scale", "level_scale"))
        left = Leftover.of(data, objects_last(features.combine(values["loadings"])) + trend, noise)
        baselines = update_own_levels(keys[1], baselines, left.for_levels(baselines, level))
        if model.vary_noise:
            baselines = update_own_noise(keys[2], baselines, *left.for_noise(baselines))
        if trends:
            target = left.target + trend - baselines.levels
            trends = update_own_trends(keys[3], trends, target, left.precision(baselines), relative_gaps(data))
    batch = _Objects(features.members, baselines, trends)
    objects = state.objects.map(lambda every, own: every.at[..., chosen].set(own), batch)
    return state._replace(objects=objects), data, batch


def _num_batches(num_objects: int) -> int:
    return -(-num_objects // BATCH_OBJECTS)


def _ascend(
    model: PanelModel, data: PanelData, state: _State, start: Array, stop: Array, num_steps: Array, draw: Array
) -> _State:
    """Negative steps let the objects settle. After the last, they follow that draw from the mean field."""

    def step(number: Int[Array, ""], state: _State) -> _State:
        draw_key, key = jax.random.split(jax.random.fold_in(state.key, number.astype(jnp.uint32)))
        draw_key = jnp.where(number < num_steps, draw_key, _key_of_draw(state, draw))
        heat = FIRST_HEAT ** (jnp.maximum(-number, 0) / (SETTLING_EPOCHS * _num_batches(len(state.order))))
        state, part, batch = _visit(model, data, state, number, state.ascent.law.draw(draw_key), heat, key)

        def log_joint(values: Values) -> tuple[Array, None]:
            (scales, log_prior), own = _sites(model, data, state.found, values), batch.under(values)
            mean, precision = own.baselines.shared_levels + own.trend(), own.baselines.noise_precision
            likelihood = panel_likelihood(state.features(own.members), scales, part, mean, precision)
            terms = likelihood.joint_terms(objects_last(part.y), values["loadings"])
            of_data, of_loadings = terms[: -len(data.unit)], terms[-len(data.unit) :]
            log_prior += log_profile_prior(own.trends.shared, relative_gaps(data)).sum() if own.trends else 0
            return log_prior + of_loadings.sum() + of_data.sum() * len(state.order) / len(precision), None

        def ascend() -> Ascent:
            step = state.ascent.step(draw_key, log_joint, pace(number, num_steps))[0]
            return step.held_unless("loadings", batch.members.any(1), state.ascent)

        return state._replace(ascent=jax.lax.cond((number >= 0) & (number < num_steps), ascend, lambda: state.ascent))

    return jax.lax.fori_loop(start, stop, step, state)


def _key_of_draw(state: _State, draw: Any) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.split(state.key)[0], draw)


@partial(jax.jit, static_argnums=0)
def _whole_draw(model: PanelModel, data: PanelData, state: _State, draw: int) -> tuple[PanelStart, Values, Panel]:
    """Everything, once the objects have followed that draw; its hyperparameters; and its mean of the data."""
    values = state.ascent.law.draw(_key_of_draw(state, draw))
    members, baselines, trends = objects = state.objects.under(values)
    features = Features.from_spans(state.found.start, state.found.stop, members, state.found.num_times)
    sites = {"features": features.packed} | {name: values[name] for name in data.hyperparameters if name in values}
    scales = _sites(model, data, state.found, values)[0] | {"num_features": features.num_features}
    # Minibatches say too little of a feature that most of them miss.
    is_rare = features.filled & (features.sizes < _num_batches(len(state.order)))
    rest, key = baselines.levels + objects.trend(), jax.random.fold_in(_key_of_draw(state, draw), 0)
    likelihood = panel_likelihood(features, scales | {"level_scale": 0.0}, data, rest, baselines.noise_precision)
    loadings = redraw_loadings(key, likelihood, objects_last(data.y), values["loadings"], is_rare)
    fitted = objects_last(features.combine(loadings)) + rest
    return PanelStart(sites, loadings, baselines, trends), scales, fitted  # type: ignore[arg-type]


@partial(jax.jit, static_argnums=(0, 3))
def _hyperparameters(model: PanelModel, data: PanelData, state: _State, count: int) -> Values:
    def of_draw(draw: Int[Array, ""]) -> Values:
        return _sites(model, data, state.found, state.ascent.law.draw(_key_of_draw(state, draw)))[0]

    return jax.lax.map(of_draw, jnp.arange(count))


def _search_part(job: Any, schedule: Schedule) -> tuple[Any, _State]:
    num_times, num_objects, _ = job.panel.y.shape
    order = np.random.default_rng(schedule.seed).permutation(num_objects)
    part = np.sort(order[: max(int(SEARCH_SHARE * num_objects), MIN_SEARCH_OBJECTS)])
    data = job.data._replace(y=jax.device_put(np.asarray(job.data.y)[..., part]))
    run = search(replace(job, panel=replace(job.panel, y=job.panel.y[:, part]), data=data), schedule)
    (chain,), job = run.chains, job.revised() if run.job.x64 != job.x64 else job  # type: ignore[attr-defined]

    values, loadings, baselines, trends = jax.device_get(
        (chain.state.kernel.z, chain.state.kernel.latents["y"], chain.state.baselines, chain.trends)
    )
    found = Features(values.pop("features"), num_times, len(part))
    values |= {"loadings": loadings} | ({"profiles": trends.shared.profiles} if trends else {})

    def widen(own: np.ndarray) -> np.ndarray:
        """The other objects start as the median one."""
        every = np.repeat(np.median(own, -1, keepdims=True).astype(own.dtype), num_objects, -1)
        every[..., part] = own
        return every

    objects = _Objects(found.members, baselines, trends).map(widen)
    with jax.enable_x64(job.x64):
        state = _State(Ascent.start(values), objects, found, jax.device_put(order), fast_key(schedule.key(0)))
    return replace(job, model=chain.model), state


def _fit(job: Any, state: _State, num_steps: int, num_chains: int, num_draws: int, num_whole: int) -> Task[Any]:
    model, data, epoch = job.model, job.data, _num_batches(len(state.order))
    state = yield from take_steps(_ascend, model, data, state, -SETTLING_EPOCHS * epoch, num_steps, num_steps, 0)
    check_finite(state.ascent.law)
    values = jax.device_get(_hyperparameters(model, data, state, num_chains * num_draws))
    chains, number = [], num_steps
    for first in range(0, num_chains * num_draws, num_draws):
        snapshots, total = [], np.zeros(data.y.shape)
        for draw in first + np.arange(num_whole) * num_draws // num_whole:
            state = yield from take_steps(_ascend, model, data, state, number, number + epoch, num_steps, int(draw))
            start, scales, fitted = jax.tree.map(np.array, _whole_draw(model, data, state, int(draw)))
            snapshots.append(Snapshot.of(scales, start))
            number, total = number + epoch, total + fitted
        counts = [snapshots[draw * num_whole // num_draws].values["num_features"] for draw in range(num_draws)]
        own = {name: rows[first : first + num_draws] for name, rows in values.items()}
        chains.append(ChainDraws(own | {"num_features": np.array(counts)}, total / num_whole, snapshots))
    return replace(job, start=start), chains


def approximate_panel(job: Any, schedule: Schedule, num_draws: int) -> tuple[Any, list[ChainDraws]]:
    """The job, with a start for MCMC; and that many draws for each chain."""
    job, state = _search_part(job, schedule)
    epoch, num_chains = _num_batches(len(state.order)), schedule.num_chains
    num_whole = min(-(-int(np.clip(DRAWN_ENTRIES / job.panel.y.size, *WHOLE_DRAWS)) // num_chains), num_draws)
    num_steps = count_steps(epoch)
    task = _fit(job, state, num_steps, num_chains, num_draws, num_whole)
    total = num_steps + epoch * (SETTLING_EPOCHS + num_chains * num_whole)
    with jax.enable_x64(job.x64):
        return run_alone(task, total, schedule)
