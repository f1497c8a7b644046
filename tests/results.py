"""Checks that apply to the result of every fit."""

import re
import shutil
import subprocess
import warnings

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

import bdfpjax as bd


def awkward_names(count):
    return ["<b>x</b>", "=1+1", "$x^$", "a,b", "007", "NA", "é\"'", *(f"name {number}" for number in range(7, count))]


def check_saving(half, whole, folder):
    """`half` has half the draws of `whole`. Returns it saved, loaded, resumed, saved and loaded."""
    half.save(folder / "fit.nc")
    loaded = bd.load(folder / "fit.nc")
    assert repr(loaded) == repr(half) and loaded.summary().equals(half.summary())
    np.testing.assert_array_equal(loaded.predict(), half.predict())
    count = half.idata.posterior.sizes["draw"]
    loaded.resume(count, progress_bar=False).save(folder / "fit.nc")
    assert loaded.idata.posterior.sizes["draw"] == count and [each.name for each in folder.iterdir()] == ["fit.nc"]
    resumed = bd.load(folder / "fit.nc")
    xr.testing.assert_identical(resumed.idata.posterior, whole.idata.posterior)
    np.testing.assert_array_equal(resumed.predict(), whole.predict())
    plain = xr.load_dataset(folder / "fit.nc", group="posterior", engine="h5netcdf")
    np.testing.assert_array_equal(plain["alpha"], whole.idata.posterior["alpha"])
    return resumed


def check_export(fit, folder):
    """Returns the tables as they were written."""
    fit.export(folder)
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert page.count('<img src="data:image/png') == len(fit.plot_kinds) and str(fit.convergence)[:20] in page
    assert not re.search(r"<(b|i|script|link)\b|https?:", page)
    return {name: pd.read_csv(folder / f"{name}.csv", keep_default_na=False) for name in fit.tables()}


def check_in_browser(path, num_images, text):
    """Where Chromium is installed: every image decodes, and `text` is on the page as text."""
    if not (browser := shutil.which("chromium")):
        return
    probe = "onload = () => document.title = [...document.images].filter(i => i.naturalWidth).length + ' ' + "
    probe += f"document.body.innerText.includes({text!r}) + ' ' + document.querySelectorAll('b, i').length"
    (copy := path.with_name("probed.html")).write_text(f"{path.read_text('utf-8')}<script>{probe}</script>", "utf-8")
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={path.parent}/profile",
    ]
    page = subprocess.run([browser, *options, "--dump-dom", copy.as_uri()], capture_output=True, text=True, timeout=120)
    assert f"<title>{num_images} true 0</title>" in page.stdout


def check_pointwise(fit, num_observations):
    idata = fit.to_arviz()
    terms = idata.log_likelihood["y"]
    assert terms.shape == (*idata.posterior["alpha"].shape, num_observations) and np.isfinite(terms).all()
    assert idata.posterior_predictive["y"].shape[2:] == idata.observed_data["y"].shape
    with warnings.catch_warnings(action="ignore"):
        pointwise = az.loo(idata, pointwise=True)
    assert np.mean(pointwise.pareto_k > 0.7) < 0.1
    return idata
