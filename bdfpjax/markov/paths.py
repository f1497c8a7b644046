"""Drawing hidden paths, many blocks of steps at once.

With the first state of each block held fixed, the blocks are independent, and each step of all of them is one
matrix product. As in `messages`, a tiny amount is added to every transition. Here the draw is then accepted
with the probability that corrects for it, which is almost always 1.
"""

import math
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.markov.messages import LogLaw, lift, log_predictions, predictions, redo_if, trace_back
from bdfpjax.numerics.dependence import hoist
from bdfpjax.numerics.draws import accepts, open_uniform, to_index, to_share
from bdfpjax.numerics.fusion import materialise
from bdfpjax.numerics.hardware import spread, uses_gpu_algorithms

Data = Float[Array, "row step"]
"""Whatever the emissions need to know of each step. Zeros stand for a step with nothing observed."""
Tabulate = Callable[[Data], Float[Array, "state step"]]
Path = Int[Array, " step"]

MIN_BLOCK_STEPS, MAX_BLOCKS, VECTOR_WIDTH = 48, 256, 8
GPU_BLOCK_STEPS = 128


def _extended(law: LogLaw) -> Float[Array, "state+1 state+1"]:
    """State number `num_states` stands between sequences: any state may go to it, and it leads to the first state."""
    return jnp.pad(jnp.exp(jnp.concatenate([law.matrix, law.initial[None]])), ((0, 0), (0, 1)), constant_values=1)


def _scaled(table: Float[Array, "state step"]) -> tuple[Float[Array, "state step"], Bool[Array, " step"]]:
    """Likelihoods over each step's largest, in single precision, which is enough; and whether that was finite."""
    table = materialise(table)
    top = materialise(reduce(jnp.maximum, table))  # on CPU, far faster than a reduction over a leading axis
    return jnp.exp((table - top).astype(jnp.float32)), jnp.isfinite(top)


def _draw_blocks(
    key: PRNGKeyArray,
    chances: Float[Array, "state+1 state+1"],
    scale: Callable[[Array], tuple[Float[Array, "state block"], Bool[Array, " block"]]],
    steps: Float[Array, "step row block"],
    starts: Bool[Array, "step block"],
    before: Int[Array, " block"],
    after: Int[Array, " block"],
) -> tuple[Int[Array, "step block"], Bool[Array, ""]]:
    """`scale` gives the likelihoods of one of `steps`, which spares holding them all."""
    lifted, num_states = (chances + lift(jnp.float32)).astype(jnp.float32), len(chances) - 1
    onward, initial, links = materialise((lifted[:-1].T, lifted[-1, :-1, None], lifted[:-1]))

    def forward(carry: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (likelihoods, sound), moved = scale(inputs[0]), jnp.matmul(onward, carry[0], precision="highest")
        joint = jnp.where(inputs[1], initial, moved[:-1] / moved[-1]) * likelihoods
        return (joint, carry[1] & sound), joint

    def backward(following: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        weights = inputs[0] * links.at[:, following].get(mode="promise_in_bounds", wrap_negative_indices=False)
        state = to_share(inputs[2], materialise(weights) if len(before) > 1 else weights)
        return jnp.where(inputs[1], num_states, state), state

    held = jax.nn.one_hot(before, num_states, dtype=jnp.float32, axis=0)
    (_, sound), joint = jax.lax.scan(forward, (held, jnp.ones(len(before), bool)), (steps, starts))
    uniforms = open_uniform(key, *starts.shape).astype(jnp.float32)
    return jax.lax.scan(backward, after, (joint, starts, uniforms), reverse=True)[1], sound.all()


def _log_corrections(
    chances: Float[Array, "state+1 state+1"], states: Int[Array, "step block"], starts: Bool[Array, "step block"]
) -> Float[Array, " block"]:
    """The log of each block's true probability over its lifted one, given its first row."""
    by_pair = materialise(-jnp.log1p(lift(jnp.float32) / chances).ravel())
    return by_pair[jnp.where(starts[1:], len(chances) - 1, states[:-1]) * len(chances) + states[1:]].sum(0)


def _block_shape(num_steps: int) -> tuple[int, int]:
    """The length and number of blocks: enough to fill the vector units, but one step of them all stays in the cache."""
    length = max(min(MIN_BLOCK_STEPS, math.isqrt(num_steps) + 1), -(-num_steps // (MAX_BLOCKS - 2)))
    length = min(length, GPU_BLOCK_STEPS) if uses_gpu_algorithms() else length
    return length, -(-(num_steps // length + 2) // VECTOR_WIDTH) * VECTOR_WIDTH


def update_path(
    key: PRNGKeyArray, law: LogLaw, tabulate: Tabulate, data: Data, starts: Bool[Array, " step"], path: Path
) -> tuple[Path, Bool[Array, ""]]:
    """Redraw all but the first state of each block, cut at a random offset. Also whether the table was sound."""
    offset_key, draw_key, accept_key = jax.random.split(key, 3)
    length, num_blocks = _block_shape(len(path))
    offset = to_index(open_uniform(offset_key), length)

    def fold(array: Array, filler: int = 0) -> Array:
        padded = jnp.full((*array.shape[:-1], num_blocks * length), filler, array.dtype)
        padded = jax.lax.dynamic_update_slice_in_dim(padded, array, offset, -1)
        return spread(padded.reshape(*array.shape[:-1], num_blocks, length).swapaxes(-1, -2), -1)

    def with_next_first(array: Array) -> Array:
        return jnp.concatenate([array, jnp.roll(array[:1], -1, 1)])

    # Each step of padding is a sequence of its own, in a state that can start one.
    old = with_next_first(fold(path + 1) - 1)
    old, breaks = jnp.where(old < 0, jnp.argmax(law.initial).astype(old.dtype), old), with_next_first(fold(starts, 1))
    chances, steps = _extended(law), fold(data)[:, 1:].swapaxes(0, 1)
    ends = old[0], jnp.where(breaks[-1], len(law.initial), old[-1])
    scale = hoist(lambda step: _scaled(tabulate(step)), steps[0])
    drawn, sound = _draw_blocks(draw_key, chances, scale, steps, breaks[1:-1], *ends)
    new = old.at[1:-1].set(drawn)
    log_ratio = _log_corrections(chances, new, breaks) - _log_corrections(chances, old, breaks)
    kept = jnp.where(accepts(open_uniform(accept_key, num_blocks), log_ratio), new, old)
    return jax.lax.dynamic_slice_in_dim(kept[:-1].T.ravel(), offset, len(path)), sound


def _draw_as_one_block(
    key: PRNGKeyArray, chances: Float[Array, "state+1 state+1"], tabulate: Tabulate, data: Data, starts: Array
) -> tuple[Path, Bool[Array, "..."]]:
    # In pieces, the table is never held whole.
    size, num_states = min(len(starts), MAX_BLOCKS), len(chances) - 1
    padding = -len(starts) % size
    pieces = jnp.pad(data, ((0, 0), (0, padding))).reshape(len(data), -1, size).swapaxes(0, 1)
    scale = hoist(lambda piece: _scaled(tabulate(piece)), pieces[0])
    likelihoods, sound = jax.lax.map(lambda piece: jax.tree.map(jnp.transpose, scale(piece)), pieces)
    # Each step of padding is a sequence of its own.
    steps, breaks = likelihoods.reshape(-1, num_states, 1), jnp.pad(starts, (0, padding), constant_values=True)
    ends = jnp.zeros(1, jnp.int32), jnp.full(1, num_states, jnp.int32)
    path = _draw_blocks(key, chances, lambda step: (step, jnp.array(True)), steps, breaks[:, None], *ends)[0]
    return path[: len(starts), 0], sound


def _gumbel(key: PRNGKeyArray, *shape: int) -> Float[Array, "step state"]:
    return spread(-jnp.log(-jnp.log(open_uniform(key, *shape))), 0)


def _draw_in_parallel(
    key: PRNGKeyArray, chances: Float[Array, "state+1 state+1"], tabulate: Tabulate, data: Data, starts: Array
) -> tuple[Path, Bool[Array, "..."]]:
    (likelihoods, sound), lifted = _scaled(tabulate(data)), (chances[:, :-1] + lift(jnp.float32)).astype(jnp.float32)
    joint = likelihoods.T * predictions(lifted[:-1], lifted[-1], likelihoods.T, starts)
    noisy = jnp.log(joint) + _gumbel(key, *joint.shape).astype(jnp.float32)
    return trace_back(noisy, jnp.log(lifted[:-1]), starts), sound


def draw_path(
    key: PRNGKeyArray, law: LogLaw, tabulate: Tabulate, data: Data, starts: Bool[Array, " step"]
) -> tuple[Path, Bool[Array, ""]]:
    """An exact draw of the whole path: under lifted transitions, and if that is not accepted, with logarithms."""
    (draw_key, accept_key, exact_key), chances = jax.random.split(key, 3), _extended(law)
    draw = _draw_in_parallel if uses_gpu_algorithms() else _draw_as_one_block
    path, sound = draw(draw_key, chances, tabulate, data, starts)
    log_chance = _log_corrections(chances, jnp.pad(path, (1, 0))[:, None], jnp.pad(starts, (1, 0))[:, None])[0]

    def with_logs() -> Path:
        table = tabulate(data).T
        noisy = log_predictions(law, table, starts) + table + _gumbel(exact_key, *table.shape)
        return trace_back(noisy, law.matrix, starts)

    return redo_if(~accepts(open_uniform(accept_key), log_chance), with_logs, path), sound.all()
