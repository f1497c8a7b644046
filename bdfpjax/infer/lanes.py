"""Where the compiled steps of chains run: each on a core, in batches on each device, or spread over all devices."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Array

from bdfpjax.infer.distributed import stop_if_any_pending
from bdfpjax.infer.kernel import map_chains
from bdfpjax.numerics.hardware import along, gpu_algorithms, spread, spreading_over, uses_gpu_algorithms

# Sharing small loops among cores that other chains keep busy only adds hand-overs.
ONE_CORE_EACH = {
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# Smaller results of a batch come to the host in one transfer, and are taken apart there.
STAYS_ON_DEVICE = 100_000


class Step(NamedTuple):
    """A chain's request for `function(model, data, *own, *numbers)`, compiled."""

    function: Callable[..., Any]
    model: Hashable
    data: Any
    own: tuple[Any, ...]
    numbers: tuple[int, ...]
    clock: int
    """The sweeps that the chain has done."""

    def matches(self, other: "Step") -> bool:
        """Whether the two can be in one batch."""
        names = "function", "model", "numbers", "clock"
        return all(getattr(self, name) == getattr(other, name) for name in names)


class Lane(Protocol):
    def __call__(self, steps: Sequence[Step]) -> list[Any]:
        """The results of steps that match."""


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=0, compiler_options=ONE_CORE_EACH)


def on_a_core(steps: Sequence[Step]) -> list[Any]:
    with gpu_algorithms(False):
        return [_compiled(step.function)(step.model, step.data, *step.own, *step.numbers) for step in steps]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_batch(function: Callable[..., Any], model: Hashable, stacked: bool, data: Any, own: Any, numbers: Any) -> Any:
    def one(own: Any) -> Any:
        return function(model, data, *own, *numbers)

    return map_chains(one, own) if stacked else one(own)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _stays(array: Any, num_chains: int) -> bool:
    return _is_key(array) or array.size >= STAYS_ON_DEVICE * num_chains


def on_host_if_small(array: Any) -> Any:
    """Where arithmetic on a step's result is quickest."""
    return array if _stays(array, 1) else np.asarray(array)


class _Stack(NamedTuple):
    """The same values as each chain holds them, and as the device does."""

    rows: Sequence[Any]
    whole: Array


@jax.jit
def _join(columns: dict[int, tuple[Array, ...]]) -> dict[int, Array]:
    return {number: jnp.stack(rows) for number, rows in columns.items()}


@jax.jit
def _part(wholes: dict[int, Array]) -> dict[int, list[Array]]:
    return {number: list(whole) for number, whole in wholes.items()}


def _unstack(wholes: list[Array]) -> list[_Stack]:
    parts = _part({number: whole for number, whole in enumerate(wholes) if _stays(whole, len(whole))})
    parts |= jax.device_get({number: whole for number, whole in enumerate(wholes) if number not in parts})
    return [_Stack(list(parts[number]), whole) for number, whole in enumerate(wholes)]


class _Placed:
    """Remembers where it put the data, which all the steps of a lane share."""

    def __init__(self, put: Callable[[Any], Any]) -> None:
        self._put, self._source = put, None

    def __call__(self, data: Any) -> Any:
        if data is not self._source:
            self._source, self._copy = data, jax.tree.map(self._put, data)
        return self._copy


class Batch:
    """Several chains on one device. A smaller batch is filled up with copies, so that one compilation serves."""

    def __init__(self, device: Any, size: int) -> None:
        self._put, self._size = partial(jax.device_put, device=device), size
        self._data = _Placed(self._put)
        # For each function, what it was last given and gave. Most of that comes back, and need not be sent again.
        self._recent: dict[Callable[..., Any], list[_Stack]] = {}

    def __call__(self, steps: Sequence[Step]) -> list[Any]:
        first = steps[0]

        def run(own: Any) -> Any:
            with gpu_algorithms():
                data = self._data(first.data)
                return _run_batch(first.function, first.model, self._size > 1, data, own, first.numbers)

        if self._size == 1:
            return [run(self._put(first.own))]
        padded = [jax.tree.leaves(step.own) for step in (*steps, *[first] * (self._size - len(steps)))]
        given = self._stack(list(zip(*padded, strict=True)))
        own = jax.tree.unflatten(jax.tree.structure(first.own), [each.whole for each in given])
        leaves, structure = jax.tree.flatten(run(own))
        results = _unstack(leaves)
        self._recent[first.function] = given + results
        return [jax.tree.unflatten(structure, [each.rows[row] for each in results]) for row in range(len(steps))]

    def _stack(self, columns: list[Sequence[Any]]) -> list[_Stack]:
        recent = {tuple(map(id, each.rows)): each.whole for stacks in self._recent.values() for each in stacks}
        wholes = [recent.get(tuple(map(id, rows))) for rows in columns]
        new = {number: rows for number, rows in enumerate(columns) if wholes[number] is None}
        placed = self._put({number: rows if _stays(rows[0], 1) else np.stack(rows) for number, rows in new.items()})
        if apart := {number: rows for number, rows in placed.items() if isinstance(rows, tuple)}:
            placed |= _join(apart)
        return [_Stack(rows, placed.get(number, wholes[number])) for number, rows in enumerate(columns)]


def _long_axis(array: Any, length: int) -> int | None:
    return None if _is_key(array) else next((axis for axis, size in enumerate(array.shape) if size == length), None)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_shards(function: Callable[..., Any], model: Hashable, length: int, arguments: Any) -> Any:
    def cut(array: Array) -> Array:
        return array if (axis := _long_axis(array, length)) is None else spread(array, axis)

    return jax.tree.map(cut, function(model, *jax.tree.map(cut, arguments)))


def _on_bits(function: Callable[[Any], Any], array: Any) -> Any:
    if not _is_key(array):
        return function(array)
    return jax.random.wrap_key_data(function(jax.random.key_data(array)), impl=jax.random.key_impl(array))


def _to_host(array: Array) -> np.ndarray:
    return np.asarray(array) if array.is_fully_replicated else multihost_utils.process_allgather(array, tiled=True)


@contextmanager
def _not_cached_on_disk() -> Iterator[None]:
    """Once code for several CPU devices has been through JAX's cache, they exchange out of order and deadlock."""
    name = "jax_persistent_cache_min_compile_time_secs"
    before = getattr(jax.config, name)
    jax.config.update(name, float("inf"))
    try:
        yield
    finally:
        jax.config.update(name, before)


class Shards:
    """One step at a time on the devices of all processes, with every axis of this length cut into pieces.

    Between steps the chains' states are on the host, so no device ever holds more than one chain's.
    """

    def __init__(self, length: int) -> None:
        self._length, self._mesh = length, Mesh(jax.devices(), "shard")
        self._data = _Placed(self._put)

    def _put(self, array: Any) -> Array:
        def put(bits: Any) -> Array:
            # Only equal pieces can be sent. Others are cut from a copy of the whole.
            axis = None if self._length % self._mesh.size else _long_axis(bits, self._length)
            return jax.make_array_from_callback(bits.shape, along(self._mesh, axis), np.asarray(bits).__getitem__)

        return _on_bits(put, array if hasattr(array, "dtype") else jnp.asarray(array))

    def _apply(self, run: Callable[..., Any], step: Step) -> Any:
        arguments = self._data(step.data), *jax.tree.map(self._put, (*step.own, *step.numbers))
        with gpu_algorithms(), spreading_over(self._mesh), _not_cached_on_disk():
            return run(step.function, step.model, self._length, arguments)

    def __call__(self, steps: Sequence[Step]) -> list[Any]:
        stop_if_any_pending()
        return [jax.tree.map(partial(_on_bits, _to_host), self._apply(_run_shards, step)) for step in steps]


def assign_lanes(num_chains: int, shard_length: int | None) -> list[tuple[Lane, range]]:
    """Each lane with the chains that it serves."""
    if shard_length is not None:
        return [(Shards(shard_length), range(num_chains))]
    if not uses_gpu_algorithms():
        return [(on_a_core, range(number, number + 1)) for number in range(num_chains)]
    devices = jax.local_devices()[:num_chains]
    shares = [range(number, num_chains, len(devices)) for number in range(len(devices))]
    return [(Batch(device, len(share)), share) for device, share in zip(devices, shares, strict=True)]
