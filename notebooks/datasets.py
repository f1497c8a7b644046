"""The public data that the notebooks use. Each set keeps its own licence: see README.md in this folder.

If BDFPJAX_DATA names a folder that holds a set's table, that is read. Otherwise the original files are downloaded into
that folder's `originals`, or by default `~/.cache/bdfpjax/originals`. Either way the values must match a SHA-256.
"""

import hashlib
import os
import zipfile
from pathlib import Path
from urllib.parse import quote
from urllib.request import urlretrieve

import numpy as np
import pandas as pd
import xarray as xr

HOST = "https://raw.githubusercontent.com"
VILLIN = (
    "moldyn/HP35/HEAD/MPP/hp35.mindists2.gaussian10f_microstates_pcs5_p153.mpp50_transitions.dat"
    ".renamed_by_q.pop0.005_qmin0.50.macrotraj_lumped13"
)
SHORT = bool(os.environ.get("BDFPJAX_SHORT"))
"""Whether the notebooks should run only a few sweeps, to show that they work."""
LENGTH = {"progress_bar": False} | ({"num_chains": 1, "num_warmup": 40, "num_samples": 20} if SHORT else {})
CHECKSUMS = {
    "yeast": "ed51031c0ca6beae8bb1b2e3da2f541ffabd3ca20926ca595434bf68bea6149f",
    "friendships": "5dfae14ce8f948aa2c59d2edf4a11d00da9c7acc6a7fc3653365345175cbacec",
    "GM12878": "a3d8ce767045e483b93d1ea9f40fc4c124f8e5a41f9d73628e9ef9c124984b73",
    "K562": "60834024ae7ca3728444ee08c351af9b85acb62d745951185a1494fb3f582d02",
    "ion_channel": "fad16bac0f3b761ad812c28b97e2e8f4c24f23040bf818955a42b4df8696444d",
    "villin": "f42f8eb1ba98c83d0d69104700b3e1f43555cb1d8443962776c95e4ae3f258d7",
}


def _folder():
    return Path(os.environ.get("BDFPJAX_DATA") or Path.home() / ".cache/bdfpjax")


def checksum(values):
    """To six decimals, so that it does not depend on how the numbers were written."""
    return hashlib.sha256(
        np.rint(1e6 * np.nan_to_num(np.asarray(values, float), nan=-1e6)).astype("<i8").tobytes()
    ).hexdigest()


def _load(name, table, read_table, source, read_original):
    path, original = _folder() / table, _folder() / "originals" / source.split("/")[-1]
    if not (path.exists() or original.exists()):
        original.parent.mkdir(parents=True, exist_ok=True)
        Path(urlretrieve(f"{HOST}/{quote(source)}", f"{original}.partial")[0]).replace(original)
    used, values = (path, read_table(path)) if path.exists() else (original, read_original(original))
    if checksum(values) != CHECKSUMS[name]:
        raise ValueError(f"{used} does not hold the expected values. Delete it to download it again.")
    return values


def yeast():
    """Log expression ratios of 800 genes in the cdc15 experiment, with each gene's phase (Spellman et al., 1998)."""

    def labelled(ratios, phases):
        coords = {
            "time": ("time", ratios.index, {"units": "min"}),
            "gene": list(ratios.columns),
            "phase": ("gene", list(phases)),
        }
        return xr.DataArray(ratios.to_numpy(), coords, ("time", "gene"), "log_ratio")

    def read_table(path):
        genes, table = pd.read_csv(path.with_name("genes.csv")), pd.read_csv(path).query("experiment == 'cdc15'")
        return labelled(table.pivot(index="minute", columns="gene", values="log_ratio")[genes.gene], genes.phase)

    def read_original(path):
        import rdata

        parts = rdata.read_rda(path)["yeast"]
        return labelled(parts["cdc15"].to_pandas().T.rename(lambda name: int(name.split("_")[1])), parts["class"])

    return _load(
        "yeast", "yeast_cell_cycle/expression.csv.gz", read_table, "cran/kohonen/HEAD/data/yeast.rda", read_original
    )


def friendships():
    """How 32 students rated each other in seven weeks (van de Bunt, van Duijn and Snijders, 1999)."""
    names = [f"VRND32T{wave}.DAT" for wave in range(7)]

    def read_original(path):
        with zipfile.ZipFile(path) as archive:
            members = {Path(each).name.upper(): each for each in archive.namelist()}
            return [np.loadtxt(archive.read(members[name]).splitlines()) for name in names]

    source = "EngAAlex/MultiDynNos/HEAD/data/van_De_Bunt/van_De_Bunt.zip"
    codes = _load(
        "friendships",
        "vandebunt/siena",
        lambda path: [np.loadtxt(path / name) for name in names],
        source,
        read_original,
    )
    weeks = "time", [0, 3, 6, 9, 15, 21, 27], {"units": "weeks"}
    return xr.DataArray(np.stack(codes), {"time": weeks, "source": np.arange(32), "target": np.arange(32)})


def chromatin(cell):
    """ChromHMM's calls of ten marks in 200 bp bins of chromosome 11, hg18, in GM12878 or K562 (Ernst et al., 2011)."""

    def read(path):
        return pd.read_csv(path, sep="\t", skiprows=1)

    name = f"{cell}_chr11_binary.txt.gz"
    calls = _load(cell, f"chromhmm_binarized/{name}", read, f"jernst98/ChromHMM/HEAD/SAMPLEDATA_HG18/{name}", read)
    coords = {"start": ("start", 200 * np.arange(len(calls)), {"units": "bp"}), "mark": list(calls.columns)}
    return xr.DataArray(calls.to_numpy(), coords, attrs={"chrom": "chr11", "sample": cell})


def ion_channel():
    """A patch-clamp recording (Celik and others, Deep-Channel). The source gives no units."""
    source = "RichardBJ/Deep-Channel/HEAD/alldata/Random datasets/patch/raw unseen biological data.csv"
    readers = (lambda path: pd.read_csv(path).current), lambda path: pd.read_csv(path, header=None)[1]
    return _load("ion_channel", "ion_channel/current.csv", readers[0], source, readers[1]).to_numpy(copy=True)


def villin():
    """The villin headpiece's macrostate, 1 to 12, every 0.2 ns (Piana et al., 2012; states by Nagel et al., 2023)."""
    readers = (lambda path: pd.read_csv(path).macrostate), lambda path: pd.read_csv(path, header=None, comment="#")[0]
    return _load("villin", "hp35_states/states.csv.gz", readers[0], VILLIN, readers[1]).to_numpy(copy=True)
