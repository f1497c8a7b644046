"""Drawing hidden paths, many blocks of steps at once.

With the first state of each block held fixed, the blocks are independent, and each step of all of them is one
matrix product. As in `messages`, a tiny amount is added to every transition. Here the draw is then accepted
with the probability that corrects for it, which is almost always 1.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.markov.messages import LogLaw, lift, log_predictions, redo_if, trace_back
from bdfpjax.numerics.draws import accepts, open_uniform

Data = Float[Array, "row step"]
"""Whatever the emissions need to know of each step. Zeros stand for a step with nothing observed."""
Tabulate = Callable[[Data], Float[Array, "state step"]]
Path = Int[Array, " step"]

MIN_BLOCK_STEPS, MAX_BLOCKS = 48, 256


def _extended(law: LogLaw) -> Float[Array, "state+1 state+1"]:
    """State number `num_states` stands between sequences: any state may go to it, and it leads to the first state."""
    return jnp.pad(jnp.exp(jnp.concatenate([law.matrix, law.initial[None]])), ((0, 0), (0, 1)), constant_values=1)


def _draw_blocks(
    key: PRNGKeyArray,
    chances: Float[Array, "state+1 state+1"],
    table: Float[Array, "state step block"],
    starts: Bool[Array, "step block"],
    before: Int[Array, " block"],
    after: Int[Array, " block"],
) -> Int[Array, "step block"]:
    num_states, dot = len(table), lambda left, right: jnp.matmul(left, right, precision="highest")
    # Single precision is enough for a probability, and twice as fast.
    lifted = (chances + lift(jnp.float32)).astype(jnp.float32)
    likelihoods = jnp.exp((table - table.max(0)).astype(jnp.float32))
    uniforms = open_uniform(key, *starts.shape).astype(jnp.float32)

    def forward(joint: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        moved = dot(lifted[:-1].T, joint)
        joint = jnp.where(inputs[1], lifted[-1, :-1, None], moved[:-1] / moved[-1]) * inputs[0]
        return joint, joint

    def backward(following: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        weights = inputs[0] * lifted[:-1].at[:, following].get(mode="promise_in_bounds", wrap_negative_indices=False)
        bounds = dot(np.tri(num_states, dtype=np.float32), weights)
        state = (bounds[:-1] < inputs[2] * bounds[-1]).sum(0, dtype=jnp.int32)
        return jnp.where(inputs[1], num_states, state), state

    held = jax.nn.one_hot(before, num_states, dtype=jnp.float32, axis=0)
    joint = jax.lax.scan(forward, held, (likelihoods.swapaxes(0, 1), starts))[1]
    return jax.lax.scan(backward, after, (joint, starts, uniforms), reverse=True)[1]


def _log_corrections(
    chances: Float[Array, "state+1 state+1"], states: Int[Array, "step block"], starts: Bool[Array, "step block"]
) -> Float[Array, " block"]:
    """The log of each block's true probability over its lifted one, given its first row."""
    by_pair = -jnp.log1p(lift(jnp.float32) / chances).ravel()
    return by_pair[jnp.where(starts[1:], len(chances) - 1, states[:-1]) * len(chances) + states[1:]].sum(0)


def block_length(num_steps: int) -> int:
    """Enough blocks to fill the vector units, but few enough that one step of them all stays in the cache."""
    return max(min(MIN_BLOCK_STEPS, math.isqrt(num_steps) + 1), -(-num_steps // MAX_BLOCKS))


def update_path(
    key: PRNGKeyArray, law: LogLaw, tabulate: Tabulate, data: Data, starts: Bool[Array, " step"], path: Path
) -> tuple[Path, Bool[Array, ""]]:
    """Redraw all but every `block_length`-th state, from a random offset. Also whether the table was sound."""
    offset_key, draw_key, accept_key = jax.random.split(key, 3)
    length = block_length(len(path))
    num_blocks, offset = len(path) // length + 2, jax.random.randint(offset_key, (), 0, length)

    def fold(array: Array, filler: int = 0) -> Array:
        padded = jnp.full((*array.shape[:-1], num_blocks * length), filler, array.dtype)
        padded = jax.lax.dynamic_update_slice_in_dim(padded, array, offset, -1)
        return padded.reshape(*array.shape[:-1], num_blocks, length).swapaxes(-1, -2)

    def with_next_first(array: Array) -> Array:
        return jnp.concatenate([array, jnp.roll(array[:1], -1, 1)])

    # Each step of padding is a sequence of its own, in a state that can start one.
    old = with_next_first(fold(path + 1) - 1)
    old, breaks = jnp.where(old < 0, jnp.argmax(law.initial).astype(old.dtype), old), with_next_first(fold(starts, 1))
    chances, folded = _extended(law), fold(data)[:, 1:]
    table = tabulate(folded.reshape(len(data), -1)).reshape(-1, *folded.shape[1:])
    after = jnp.where(breaks[-1], len(table), old[-1])
    new = old.at[1:-1].set(_draw_blocks(draw_key, chances, table, breaks[1:-1], old[0], after))
    log_ratio = _log_corrections(chances, new, breaks) - _log_corrections(chances, old, breaks)
    kept = jnp.where(accepts(open_uniform(accept_key, num_blocks), log_ratio), new, old)
    return jax.lax.dynamic_slice_in_dim(kept[:-1].T.ravel(), offset, len(path)), jnp.isfinite(table.max(0)).all()


def draw_path(key: PRNGKeyArray, law: LogLaw, table: Float[Array, "state step"], starts: Bool[Array, " step"]) -> Path:
    """An exact draw of the whole path: one block, and if that is not accepted, a draw made with logarithms."""
    draw_key, accept_key, exact_key = jax.random.split(key, 3)
    chances, anywhere = _extended(law), jnp.zeros(1, jnp.int32)
    path = _draw_blocks(draw_key, chances, table[..., None], starts[:, None], anywhere, anywhere + len(table))
    log_chance = _log_corrections(chances, jnp.pad(path, ((1, 0), (0, 0))), jnp.pad(starts, (1, 0))[:, None])[0]

    def with_logs() -> Path:
        noise = -jnp.log(-jnp.log(open_uniform(exact_key, *table.T.shape)))
        return trace_back(log_predictions(law, table.T, starts) + table.T + noise, law.matrix, starts)

    return redo_if(~accepts(open_uniform(accept_key), log_chance), with_logs, path[:, 0])
