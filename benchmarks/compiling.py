"""What JAX compiles, and for how long."""

from contextlib import contextmanager

import jax
import numpy as np


class Compilations:
    def __init__(self):
        self.programs, self._spans = [], []

    def record(self, event, start, end, fun_name="", **_):
        if event.startswith("/jax/core/compile/"):
            self._spans.append((start, end))
            self.programs += [fun_name] * event.endswith("backend_compile_duration")

    @property
    def seconds(self):
        """During which any thread was tracing, lowering or compiling."""
        starts, ends = np.reshape(sorted(self._spans), (-1, 2)).T
        reached = np.maximum.accumulate(np.append(0, ends))
        return float(np.sum(reached[1:] - np.maximum(starts, reached[:-1]), where=ends > reached[:-1]))


@contextmanager
def compilations():
    found = Compilations()
    jax.monitoring.register_event_time_span_listener(listener := found.record)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_time_span_listener(listener)
