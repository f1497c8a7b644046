"""Files of every format, damaged files, and runs that are killed."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpyro import distributions as dist

import bdfpjax as bd
from bdfpjax.fit import encoding, storage

SAVED = Path(__file__).parent / "saved"
every_file = pytest.mark.parametrize(
    "path", sorted(SAVED.glob("*/*.nc")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
pytestmark = pytest.mark.filterwarnings("ignore::bdfpjax.ConvergenceWarning")


def test_every_format_has_its_files():
    for number in range(1, storage.FORMAT_VERSION + 1):
        assert {"features", "network", "hmm", "chain"} <= {path.stem for path in SAVED.glob(f"format{number}/*.nc")}


@every_file
def test_a_saved_fit_opens_whole(path):
    fit, expected = bd.load(path), np.load(path.with_name("predictions.npz"))[path.stem]
    predicted = np.asarray(fit.predict([1, 95]))
    assert (predicted == expected).all() if path.stem == "chain" else np.allclose(predicted, expected, atol=1e-5)
    assert fit.idata.posterior.sizes["draw"] == 8 and len(fit.tables()) > 3


@pytest.mark.slow
@every_file
def test_a_saved_fit_resumes(path):
    fit = bd.load(path)
    longer = fit.resume(4, progress_bar=False)
    assert np.isfinite(longer.to_arviz().log_likelihood["y"]).all() and not longer.approximate
    assert longer.idata.posterior.sizes["draw"] == (4 if fit.approximate else 12)
    assert fit.approximate or longer.idata.posterior.isel(draw=slice(8)).equals(fit.idata.posterior)


def test_damaged_and_foreign_files_get_a_clear_error(tmp_path):
    whole, path = (SAVED / "format1/chain.nc").read_bytes(), tmp_path / "fit.nc"
    xr.Dataset({"x": ("t", [1.0])}).to_netcdf(path, engine="h5netcdf")
    with xr.open_dataset(SAVED / "format1/chain.nc", group="state", engine="h5netcdf") as state:
        assert state["content"].encoding["fletcher32"]
    for content in [
        path.read_bytes(),
        b"",
        b"time,value\n",
        *(whole[:size] for size in (9, 5000, len(whole) // 2, -1)),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole bdfpjax fit"):
            bd.load(path)
    xr.Dataset(attrs={"bdfpjax_format": 99, "bdfpjax_version": "9.0"}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"bdfpjax 9\.0, in a newer format"):
        bd.load(path)
    with pytest.raises(FileNotFoundError):
        bd.load(tmp_path / "absent.nc")


@pytest.mark.parametrize(
    "entry", [["class", "Popen"], ["distribution", "kl_divergence", ["dict", {}]], ["call", "print"]]
)
def test_a_file_can_name_only_the_listed_classes(entry):
    with pytest.raises((KeyError, ValueError, TypeError)):
        encoding.Decoder([])(entry)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(tree, path, **options):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    fit = bd.load(SAVED / "format1/chain.nc")
    fit.save(tmp_path / "fit.nc")
    monkeypatch.setattr(xr.DataTree, "to_netcdf", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        fit.save(tmp_path / "fit.nc")
    assert repr(bd.load(tmp_path / "fit.nc")) == repr(fit) and len(list(tmp_path.iterdir())) == 1


class OwnPrior(dist.Gamma):
    pass


@pytest.mark.parametrize(
    "prior",
    [
        dist.InverseGamma(2, 1),
        dist.TruncatedNormal(1, 1, low=0),
        dist.TruncatedCauchy(low=0.0, high=3.0),
        dist.HalfCauchy(2),
        dist.Beta(2, 3),
        dist.Weibull(1.0, 2.0),
        dist.Uniform(0, 2),
        dist.LogUniform(0.1, 2),
        dist.Gamma(2, 1).expand([2]).to_event(1),
    ],
)
def test_numpyros_priors_survive(prior):
    encoder = encoding.Encoder()
    entry = encoder(prior)
    assert encoding.Decoder(encoder.arrays)(entry).log_prob(np.full(2, 0.5)) == pytest.approx(
        prior.log_prob(np.full(2, 0.5))
    )


def test_a_checkpoint_that_could_not_work_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="prior for alpha"):
        bd.fit_chain([0, 1, 0], alpha=OwnPrior(1, 1), checkpoint=tmp_path / "fit.nc")
    with pytest.raises(FileNotFoundError, match="folder that exists"):
        bd.fit_chain([0, 1, 0], checkpoint=tmp_path / "absent" / "fit.nc")


CHILD = """
import os, sys, time, numpy as np, bdfpjax as bd
from bdfpjax.fit import markov_run, sampling
from bdfpjax.infer import threads

# Short, slow steps with a checkpoint after each, so that many kills land in the middle of a write.
sampling.CHECKPOINT_SECONDS, sampling.CHECKPOINT_SHARE = 0, 9
markov_run.ENTRIES_PER_CALL, threads.TURN_SECONDS = 1, 0.001
advance, path = markov_run.MarkovRun.advance, sys.argv[1]

def announced(chain, count):
    done = yield from advance(chain, count)
    print(flush=True)
    time.sleep(0.01)
    return done

markov_run.MarkovRun.advance = announced
settings = {"checkpoint": path, "progress_bar": False}
if os.path.exists(path):
    bd.load(path).resume(**settings)
else:
    bd.fit_chain(np.arange(300) // 7 % 2, num_warmup=30, num_samples=400, num_chains=2, **settings)
"""


@pytest.mark.slow
@pytest.mark.end_to_end
def test_twenty_kills_leave_checkpoints_that_resume_to_the_same_draws(tmp_path):
    rng, path, counts = np.random.default_rng(0), tmp_path / "fit.nc", []
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    for _ in range(20):
        with subprocess.Popen([sys.executable, "-c", CHILD, path], stdout=subprocess.PIPE, env=environment) as child:
            assert child.stdout.readline()
            time.sleep(rng.uniform(0, 0.3))
            child.kill()
        loaded = bd.load(path)
        counts.append(loaded.idata.posterior.sizes["draw"] if isinstance(loaded, bd.ChainFit) else 0)
    assert counts == sorted(counts) and counts[0] == 0 < counts[-1] < 400
    whole = bd.fit_chain(np.arange(300) // 7 % 2, num_warmup=30, num_samples=400, num_chains=2, progress_bar=False)
    assert loaded.resume(progress_bar=False).transition_matrix().identical(whole.transition_matrix())
