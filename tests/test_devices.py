"""Fits on several processes and devices, against one."""

import os
import socket
import subprocess
import sys

import arviz as az
import jax
import numpy as np
import pytest

import bdfpjax as bd
from bdfpjax.infer import lanes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bdfpjax.ConvergenceWarning")]

FITS = """
import numpy as np
import bdfpjax as bd

level = np.arange(1200) // 30 % 2
y, panel = level + np.random.default_rng(0).normal(0, 0.4, 1200), bd.planted_panel(1, (8, 40, 2), 2, 0.3)
short = {"num_warmup": 150, "num_samples": 300, "num_chains": 2, "progress_bar": False}

def hmm(**options):
    return bd.fit_hmm(y, truncation=4, **short | options)

def features(**options):
    return bd.fit_features(panel.y, capacity=32, trends=False, **short | options)
"""
START = """
import sys, jax
import bdfpjax

address, number = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
"""
exec(FITS, ALONE := {})


def run_on_two_processes(program, folder, cache=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    environment |= {"JAX_COMPILATION_CACHE_DIR": str(cache)} if cache else {}
    children = [
        subprocess.Popen([sys.executable, "-c", START + FITS + program, address, number], cwd=folder, env=environment)
        for number in "01"
    ]
    try:
        assert [child.wait(900) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the draws are identical only on the same hardware")
def test_two_processes_share_the_chains_and_get_the_draws_of_one(tmp_path):
    program = """
import os, signal, pytest
from bdfpjax.fit import hmm as module, markov_run, processes

processes.EXCHANGE_SECONDS, own, advance = 0.2, set(), markov_run.MarkovRun.advance

def recorded(chain, count):
    if chain.num_sweeps == 0:
        own.add(str(chain.state.rng_key))
    return advance(chain, count)

markov_run.MarkovRun.advance = recorded
fit = hmm(num_chains=3, checkpoint="checkpoint.nc")
assert len(own) == 2 - number
fit.save(f"{number}.nc")
assert number == 0 or 10 < fit.timescales_by_lag([2], 1, num_samples=20).median() < 20

# The only chain outgrows its truncation on one process, and both start again.
module.STARTING_TRUNCATION = 2
assert bd.fit_hmm(y, **short | {"num_chains": 1, "num_samples": 5}).truncation > 2

with pytest.raises(ValueError, match="same whole data"):
    hmm(seed=number)
with pytest.raises((FileNotFoundError, RuntimeError)[number], match="Cannot write"):
    hmm(checkpoint="absent/fit.nc")

with pytest.MonkeyPatch.context() as patch:
    if number == 1:
        patch.setattr(module.HMMJob, "new_chain", lambda *_: {}["start"])
    with pytest.raises((RuntimeError, KeyError)[number], match="start"):
        hmm()

def interrupting(chain, count):
    if number == 1 and chain.num_draws > 100:
        os.kill(os.getpid(), signal.SIGINT)
    return advance(chain, count)

markov_run.MarkovRun.advance = interrupting
assert not hmm(num_samples=10**5).finished
markov_run.MarkovRun.advance = advance if number == 0 else lambda *_: 1 / 0
with pytest.raises((RuntimeError, ZeroDivisionError)[number], match="division by zero"):
    hmm()
"""
    run_on_two_processes(program, tmp_path)
    expected = ALONE["hmm"](num_chains=3).transition_matrix()
    for name in ("0", "1", "checkpoint"):
        assert bd.load(tmp_path / f"{name}.nc").transition_matrix().identical(expected)


@pytest.mark.end_to_end
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize(("name", "quantity"), [("hmm", "slowest_timescale"), ("features", "noise_scale")])
def test_sharded_data_give_the_same_posterior(name, quantity):
    # After a shorter warm-up, two unsharded fits of this panel can differ by more than the bound.
    options = {"num_warmup": 400} if name == "features" else {}
    sharded, alone = ALONE[name](shard=True, **options), ALONE[name](**options)
    assert np.sqrt(np.mean((sharded.predict() - alone.predict()) ** 2)) < 0.02
    for each in ("alpha", quantity):
        draws = [np.atleast_3d(fit.idata.posterior[each])[..., 0].astype(float) for fit in (sharded, alone)]
        assert abs(draws[0].mean() - draws[1].mean()) < 4 * np.hypot(*(float(az.mcse(one)) for one in draws))


@pytest.mark.skipif(jax.devices()[-1].platform != "cpu" or jax.device_count() != 2, reason="needs two CPU devices")
@pytest.mark.parametrize("name", ["hmm", pytest.param("features", marks=pytest.mark.end_to_end)])
def test_data_sharded_over_two_processes_give_the_draws_of_two_devices(name, tmp_path):
    options = {"shard": True, "num_chains": 1, "num_warmup": 100 if name == "hmm" else 5, "num_samples": 3}
    program = "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)\n"
    run_on_two_processes(program + f"{name}(**{options}).save(f'{{number}}.nc')", tmp_path, cache=tmp_path / "compiled")
    expected = ALONE[name](**options)
    assert not list((tmp_path / "compiled").glob("*run_shards*")) and list((tmp_path / "compiled").iterdir())
    for number in "01":
        fit = bd.load(tmp_path / f"{number}.nc")
        np.testing.assert_allclose(fit.idata.posterior["alpha"], expected.idata.posterior["alpha"], rtol=1e-4)
        np.testing.assert_allclose(fit.predict(), expected.predict(), atol=1e-4)


class Compiled(Exception):
    pass


@pytest.mark.end_to_end
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize(
    "fit",
    [
        lambda: bd.fit_hmm(np.arange(400_001.0), truncation=40, num_chains=1, shard=True),
        lambda: bd.fit_features(np.ones((50, 4000, 10)), trends=False, num_chains=1, shard=True),
    ],
    ids=["hmm", "panel"],
)
def test_sharding_divides_the_working_memory(fit, monkeypatch):
    def measure(lane, steps):
        raise Compiled(lane._apply(lanes._run_shards.lower, steps[0]).compile().memory_analysis().temp_size_in_bytes)

    monkeypatch.setattr(lanes.Shards, "__call__", measure)
    sizes, devices = [], jax.devices()
    for count in (1, 2):
        monkeypatch.setattr(jax, "devices", lambda count=count: devices[:count])
        with pytest.raises(Compiled) as compiled:
            fit()
        sizes.append(compiled.value.args[0])
    assert sizes[1] < 0.65 * sizes[0]
