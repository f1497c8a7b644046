"""Ctrl-C among several processes. Each must stop at the same point, or the others would wait for it for ever."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

PENDING = threading.Event()


@contextmanager
def deferred() -> Iterator[None]:
    """With several processes, the signal only sets `PENDING`."""
    if jax.process_count() == 1 or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: PENDING.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        PENDING.clear()


def stop_if_any_pending() -> None:
    """Every process must call it."""
    if jax.process_count() > 1 and process_allgather(np.array(PENDING.is_set())).any():
        raise KeyboardInterrupt
