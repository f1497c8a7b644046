"""Where the compiled steps of chains run: each on a core, in batches on each device, or spread over all devices."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import compress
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


@jax.jit
def _join(columns: list[tuple[Array, ...]]) -> list[Array]:
    return [jnp.stack(each) for each in columns]


@jax.jit
def _part(arrays: list[Array]) -> list[list[Array]]:
    return [list(each) for each in arrays]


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

    def __call__(self, steps: Sequence[Step]) -> list[Any]:
        first, stacked = steps[0], self._size > 1
        padded = [step.own for step in (*steps, *[first] * (self._size - len(steps)))]
        own = self._stack(padded) if stacked else self._put(first.own)
        with gpu_algorithms():
            result = _run_batch(first.function, first.model, stacked, self._data(first.data), own, first.numbers)
        return self._unstack(result)[: len(steps)] if stacked else [result]

    def _stack(self, rows: list[Any]) -> Any:
        columns = list(zip(*map(jax.tree.leaves, rows), strict=True))
        placed = self._put([each if _stays(each[0], 1) else np.stack(each) for each in columns])
        joined = iter(_join([each for each in placed if isinstance(each, tuple)]))
        leaves = [next(joined) if isinstance(each, tuple) else each for each in placed]
        return jax.tree.unflatten(jax.tree.structure(rows[0]), leaves)

    def _unstack(self, stacked: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(stacked)
        stays = [_stays(each, self._size) for each in leaves]
        parted = iter(_part(list(compress(leaves, stays))))
        fetched = iter(jax.device_get([each for each, large in zip(leaves, stays, strict=True) if not large]))
        columns = [next(parted if large else fetched) for large in stays]
        return [jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True)]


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
