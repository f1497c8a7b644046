import os
import time

import jax
import numpyro
import pytest
from hypothesis import settings

from bdfpjax import gpu_algorithms
from bdfpjax.numerics.memory import make_room_for_code

# For chain_method="parallel". It has to come before JAX starts.
numpyro.set_host_device_count(2)

settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup():
    if time.time() > float(os.environ.get("BDFPJAX_TEST_DEADLINE", "inf")):
        pytest.skip("NOT RUN: this machine reached BDFPJAX_TEST_DEADLINE first")


@pytest.fixture(params=["cpu", "gpu"])
def algorithms(request):
    """Each kind in turn, on whatever hardware there is."""
    with gpu_algorithms(request.param == "gpu"):
        yield


@pytest.fixture(autouse=True)
def room_for_code(request):
    yield
    if request.node.get_closest_marker("slow"):
        make_room_for_code()


@pytest.fixture(autouse=True, scope="module")
def fresh_caches():
    """So that `make_room_for_code` does not strike in the middle of a test that counts compilations."""
    yield
    jax.clear_caches()
