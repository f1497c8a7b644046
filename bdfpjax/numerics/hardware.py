"""The choice between the algorithms that suit a CPU and those that suit a GPU, and the spread of arrays over devices.

Both settings belong to a thread, and are part of JAX's key for compiled code.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

_GPU_ALGORITHMS = jax.make_user_context({"1": True, "0": False}.get(os.environ.get("BDFPJAX_GPU_ALGORITHMS", "")))
_MESH = jax.make_user_context(None)


def gpu_algorithms(enabled: bool = True) -> AbstractContextManager[None]:
    """A context in which the algorithms meant for a GPU are used, or not, whatever the hardware.

    They are parallel in time, and batch the chains. Both kinds sample the same posterior.
    """
    return _GPU_ALGORITHMS(bool(enabled))


def uses_gpu_algorithms() -> bool:
    return jax.default_backend() != "cpu" if _GPU_ALGORITHMS.value is None else _GPU_ALGORITHMS.value


def map_matrices(function: Callable[[Any], Any], stacked: Any) -> Any:
    """On CPU one at a time, since batched LAPACK calls can deadlock when chains run on several threads."""
    return jax.vmap(function)(stacked) if uses_gpu_algorithms() else jax.lax.map(function, stacked)


def spreading_over(mesh: Mesh) -> AbstractContextManager[None]:
    """A context in which `spread` uses a mesh of one axis."""
    return _MESH(mesh)


def along(mesh: Mesh, axis: int | None) -> NamedSharding:
    """The layout that cuts one axis into a piece for each device, or with None, that copies the whole to each."""
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *mesh.axis_names))


def spread(array: Array, axis: int) -> Array:
    """The same values, shared among the devices if a mesh is in use."""
    if _MESH.value is None:
        return array
    return jax.lax.with_sharding_constraint(array, along(_MESH.value, axis % array.ndim))
