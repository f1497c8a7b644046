"""Which processes of `jax.distributed` take part in a fit, and how they all stop at the same point after Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

PENDING = threading.Event()
_ALONE = ContextVar("alone", default=False)


def num_processes() -> int:
    return 1 if _ALONE.get() else jax.process_count()


@contextmanager
def alone() -> Iterator[None]:
    """For fits that a result runs for itself, since only one process may be asking for it."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """With several processes, the signal only sets `PENDING`."""
    if num_processes() == 1 or threading.current_thread() is not threading.main_thread():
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
    if num_processes() > 1 and process_allgather(np.array(PENDING.is_set())).any():
        raise KeyboardInterrupt
