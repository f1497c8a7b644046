import numpyro
from hypothesis import settings

# For chain_method="parallel". It has to come before JAX starts.
numpyro.set_host_device_count(2)

settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("seeded")
