"""Sequences from long tables, and where labelled sequences lie in time or on a genome."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bdfpjax.inputs import columns
from bdfpjax.inputs.clock import Clock
from bdfpjax.inputs.labels import Labels, from_dataset, from_frame, time_first, times_of
from bdfpjax.inputs.numbers import check_memory

# How far from its step a time may lie, as a share of a step. Files round their times.
JITTER = 0.05


def _grid(place: str, times: np.ndarray) -> tuple[np.ndarray, float | None]:
    """The step number of each of some increasing times, and the length of a step."""
    if len(times) < 2:
        return np.arange(len(times)), None
    gaps = np.diff(times)
    counts = np.round(gaps / np.median(gaps[gaps < 1.5 * gaps.min()])) if gaps.min() > 0 else 0 * gaps
    step = (times[-1] - times[0]) / max(counts.sum(), 1)
    for index in np.flatnonzero((counts < 1) | (np.abs(gaps - counts * step) > 2 * JITTER * step))[:1]:
        raise ValueError(
            f"The times of {place} must rise in even steps, but they go from {times[index]:.10g} to "
            f"{times[index + 1]:.10g} at index {index + 1}. Sort or resample them."
        )
    return np.append(0, np.cumsum(counts)).astype(int), float(f"{step:.12g}")


def as_sequences(
    table: pd.DataFrame, *, value: columns.Columns = None, by: columns.Columns = None, time: Hashable | None = None
) -> list[xr.DataArray]:
    """A long table as a list of sequences, for `fit_hmm` or `fit_chain`.

    Parameters
    ----------
    value
        The column of measurements or states, or one for each channel. The default is the one called value,
        or else all the others.
    by
        The columns that tell the sequences apart; by default any called sequence.
    time
        An optional column of evenly spaced times; by default any called time. The rows are sorted by it, and steps
        with no row are missing. Without it, each row is a step.
    """
    table = columns.flat(table)
    keys, time = columns.find_many(table, "sequence", by), columns.find_optional(table, "time", time)
    values, sequences = columns.find_values(table, value, [*keys, time]), []
    groups = table.groupby([columns.key_column(table, key) for key in keys], sort=True) if keys else [((), table)]
    for key, rows in groups:
        name, frame = " ".join(map(str, key)), rows[values].reset_index(drop=True)
        if time is not None:
            given = columns.time_column(rows, time)
            columns.refuse_repeats(rows, given, [*keys, time], "Name the column that tells the sequences apart.")
            clock, order = Clock.of(str(time), given, "seconds"), np.argsort(given)
            times = clock.to_numbers(str(time), given)[order]
            steps, step = _grid(f"column {time!r}", times)
            remedy = "Split it where the times jump, with a column that tells the sequences apart."
            check_memory(f"A sequence of {steps[-1] + 1} steps", 24.0 * steps[-1] * len(values), remedy)
            frame = frame.iloc[order].set_axis(steps).reindex(range(steps[-1] + 1))
            frame.index = pd.Index(clock.to_user(times[0] + (step or 0) * frame.index.to_numpy()), name=str(time))
        array = from_frame(frame[values[0]] if len(values) == 1 else frame, ("step", "channel"))
        sequences.append(array.assign_attrs(sequence=name))
    return sequences


class Track(NamedTuple):
    """One sequence."""

    name: str
    start: float = 0.0
    chrom: str | None = None
    end: int | None = None
    """On a genome, where its last bin is cut off."""
    sample: str = ""
    """On a genome, the cell type or other sample."""


@dataclass(frozen=True)
class SequenceLabels:
    labels: Labels
    clock: Clock
    time_step: float
    tracks: list[Track]

    def times(self, sequence: int, steps: np.ndarray) -> np.ndarray:
        start = self.tracks[sequence].start if self.tracks else 0
        is_whole = start == int(start) and self.time_step == int(self.time_step)
        return self.clock.to_user(
            int(start) + int(self.time_step) * steps if is_whole else start + self.time_step * steps
        )

    @property
    def on_genome(self) -> bool:
        return bool(self.tracks) and all(track.chrom is not None for track in self.tracks)

    def name(self, sequence: int) -> str:
        return self.tracks[sequence].name if self.tracks else str(sequence)


def _labelled(each: Any) -> Any:
    if isinstance(each, pd.Series | pd.DataFrame):
        return from_frame(each, ("step", "channel"))
    return from_dataset(each, "channel") if isinstance(each, xr.Dataset) else each


def take_labels(
    name: str, given: Any, time_step: float | None, known: Labels | None = None
) -> tuple[Any, SequenceLabels]:
    """The sequences as plain arrays, and their labels. Channels are matched by name, to `known` or to the first's."""
    if isinstance(given, pd.DataFrame) and any(
        columns.matching(columns.flat(given), each) for each in ("time", "sequence")
    ):
        sequences = as_sequences(given)
        given = sequences if sequences[0].attrs["sequence"] else sequences[0]
    several = isinstance(given, list | tuple)
    arrays = [_labelled(each) for each in (given if several else [given])]
    if not arrays or not all(isinstance(each, xr.DataArray) and each.ndim in (1, 2) for each in arrays):
        return given, SequenceLabels(Labels(), Clock(), time_step or 1.0, [])
    labels = known if known and known.dims else Labels.of(name, arrays[0])
    arrays = [labels.match(name, each) for each in arrays]
    times, unit = times_of(time_first(arrays[0]), None)
    clock, tracks, steps = Clock.of("The times", times, "seconds", unit), [], []
    for number, array in enumerate(arrays):
        place, own = f"{name}[{number}]" if several else name, times_of(array, None)[0]
        numbers = np.zeros(1) if own is None else clock.to_numbers(f"The times of {place}", own)
        counts, step = _grid(place, numbers)
        if len(counts) and counts[-1] >= len(counts):
            raise ValueError(f"The times of {place} skip steps. Add them as NaN, as bdfpjax.as_sequences does.")
        steps += [array.attrs.get("time_step", step)] if step or "time_step" in array.attrs else []
        start, attrs = float(numbers[:1].sum()), array.attrs
        tracks.append(
            Track(
                str(attrs.get("sequence") or number),
                start,
                attrs.get("chrom"),
                attrs.get("end"),
                attrs.get("sample", ""),
            )
        )
    if steps and np.ptp(steps) > 1e-3 * steps[0]:
        raise ValueError(
            f"The sequences of {name} have time steps from {min(steps):g} to {max(steps):g}. Resample them."
        )
    if time_step is not None and steps and not np.isclose(time_step, steps[0]):
        # The coordinate is then in some other unit.
        clock, tracks = Clock(), [Track(track.name) for track in tracks]
    values = [each.values for each in arrays]
    return values if several else values[0], SequenceLabels(labels, clock, time_step or (steps or [1.0])[0], tracks)
