"""The notebooks run in their short mode, and their loader reads the original files."""

import shutil
import zipfile
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from benchmarks import FOLDER
from notebooks import datasets

HOME = Path(datasets.__file__).parent
every_notebook = pytest.mark.parametrize("path", sorted(HOME.glob("*.ipynb")), ids=lambda path: path.stem)
needs_data = pytest.mark.skipif(not FOLDER.is_dir(), reason="BDFPJAX_DATA does not name the data folder")


def count_figures(notebook):
    return sum("image/png" in each.get("data", {}) for cell in notebook.cells for each in cell.get("outputs", []))


@every_notebook
def test_a_notebook_is_stored_with_its_figures_and_no_warnings(path):
    notebook = nbformat.read(path, 4)
    assert count_figures(notebook) > 0 and '"stderr"' not in path.read_text(encoding="utf-8")


@pytest.mark.slow
@needs_data
@every_notebook
def test_a_notebook_runs(path, monkeypatch):
    monkeypatch.setenv("BDFPJAX_SHORT", "1")
    monkeypatch.setenv("BDFPJAX_DATA", str(FOLDER.resolve()))
    stored = count_figures(notebook := nbformat.read(path, 4))
    assert count_figures(NotebookClient(notebook, resources={"metadata": {"path": HOME}}).execute()) == stored


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Gives the path at which a source file will be found."""

    def place(source):
        (path := tmp_path / "host" / source).parent.mkdir(parents=True)
        monkeypatch.setattr(datasets, "HOST", (tmp_path / "host").as_uri())
        monkeypatch.setenv("BDFPJAX_DATA", str(tmp_path / "cache"))
        return path

    return place


def test_a_download_is_kept_and_checked(serve, monkeypatch):
    path = serve("RichardBJ/Deep-Channel/HEAD/alldata/Random datasets/patch/raw unseen biological data.csv")
    path.write_text("0,-0.85\n1.00E-05,1.25\n")
    with pytest.raises(ValueError, match="does not hold the expected values"):
        datasets.ion_channel()
    path.unlink()
    monkeypatch.setitem(datasets.CHECKSUMS, "ion_channel", datasets.checksum([-0.85, 1.25]))
    assert datasets.ion_channel().tolist() == [-0.85, 1.25]


@needs_data
def test_the_original_formats_give_the_same_data(serve):
    codes, calls, states = datasets.friendships(), datasets.chromatin("K562"), datasets.villin()
    with zipfile.ZipFile(serve("EngAAlex/MultiDynNos/HEAD/data/van_De_Bunt/van_De_Bunt.zip"), "w") as archive:
        for each in FOLDER.glob("vandebunt/siena/*"):
            archive.write(each, f"inner/{each.name}")
    name = "K562_chr11_binary.txt.gz"
    shutil.copy(FOLDER / "chromhmm_binarized" / name, serve(f"jernst98/ChromHMM/HEAD/SAMPLEDATA_HG18/{name}"))
    serve(datasets.VILLIN).write_text("\n".join(["# Merge state 13 into state 12", *map(str, states.tolist())]))
    assert datasets.friendships().identical(codes) and datasets.chromatin("K562").identical(calls)
    np.testing.assert_array_equal(datasets.villin(), states)
