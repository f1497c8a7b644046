"""The random generator and the draws built on it."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from bdfpjax.numerics import memory
from bdfpjax.numerics.keys import fast_key, threefry


def test_the_cipher_is_threefry():
    key, first, second = jax.random.bits(jax.random.key(0), (3, 2), jnp.uint32)
    expected = threefry_2x32(key, jnp.concatenate([first, second]))
    np.testing.assert_array_equal(np.concatenate(threefry(key, first, second)), expected)


@pytest.mark.parametrize("x64", [False, True])
def test_derived_keys_give_unrelated_uniforms(x64):
    with jax.enable_x64(x64):
        key = fast_key(jax.random.key(1))
        keys = [key, *jax.random.split(key, 3), *(jax.random.fold_in(key, number) for number in range(3))]
        draws = np.array([jax.random.uniform(each, (20_000,)) for each in keys])
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-4
    assert np.abs(np.corrcoef(draws) - np.eye(len(keys))).max() < 4.5 / np.sqrt(20_000)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="the limit on mappings is Linux's")
def test_compiled_programs_are_forgotten_before_mappings_run_out(monkeypatch):
    def count():
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    program = jax.jit(lambda x: x.cumsum() @ x)
    for size in range(2, 22):
        program(np.ones(size))
    before = count()
    monkeypatch.setattr(memory, "MAPPED_SHARE", 0)
    memory.make_room_for_code()
    assert count() < before - 20
