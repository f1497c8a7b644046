import numpyro

# For chain_method="parallel". It has to come before JAX starts.
numpyro.set_host_device_count(2)
