"""From files to a folder of results."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bdfpjax as bd
from bdfpjax.cli import main
from bdfpjax.cli.network_files import read_network
from bdfpjax.cli.parser import COMMANDS, build_parser
from bdfpjax.fit.markov_run import MarkovRun
from bdfpjax.output import markov_plots
from benchmarks import FOLDER

MANUAL = (Path(__file__).parent.parent / "docs/command_line.md").read_text(encoding="utf-8")
DOCUMENTED = [shlex.split(line) for line in re.findall(r"^bdfpjax (.*)$", MANUAL, re.MULTILINE)]
SHORT = ["--warmup", "20", "--samples", "10", "--chains", "1", "--quiet"]
needs_data = pytest.mark.skipif(not FOLDER.is_dir(), reason="BDFPJAX_DATA does not name the data folder")


def with_files(words):
    return [words[0], *map(str, sorted(FOLDER.glob(words[1]))), *words[2:]]


def test_the_examples_in_the_help_parse():
    for name, (_, *examples) in COMMANDS.items():
        assert all(build_parser().parse_args([name, *example.split()]).files for example in examples)


@needs_data
def test_every_data_set_has_a_command_and_two_formats_agree(capsys):
    assert {words[1].split("/")[0] for words in DOCUMENTED} == {each.name for each in FOLDER.iterdir() if each.is_dir()}
    parsed = (build_parser().parse_args(with_files(words)) for words in DOCUMENTED[:2])
    table, matrices = map(read_network, parsed)
    np.testing.assert_array_equal(table, matrices)
    assert list(table.sum(("source", "target")) / 2) == [4, 74, 88, 108, 129, 149, 125]


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("words", DOCUMENTED[1:], ids=lambda words: words[1].split("/")[0])
@pytest.mark.end_to_end
def test_each_data_set_goes_from_file_to_report(words, tmp_path, monkeypatch):
    monkeypatch.setattr(markov_plots, "NUM_LAGS", 2)  # each lag can compile again
    assert main([*with_files(words), *SHORT, "--out", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").stat().st_size > 50_000 and len(pd.read_csv(tmp_path / "summary.csv")) >= 3


@pytest.mark.slow
def test_bed_is_half_open_clipped_and_never_crosses_chromosomes(tmp_path):
    levels = {"chr1": [0] * 5 + [9] * 6, "chr2": [9] * 3 + [0] * 5}
    rng, ends = np.random.default_rng(0), {"chr1": 1050, "chr2": 730}
    lines = [
        f"{chrom}\t{100 * bin}\t{min(100 * bin + 100, ends[chrom])}\t{level + 0.1 * rng.normal():.4f}\n"
        for chrom in levels
        for bin, level in enumerate(levels[chrom])
    ]
    (tmp_path / "mark.bedGraph").write_text("".join(lines))
    main(["hmm", str(tmp_path / "mark.bedGraph"), "--out", str(tmp_path / "out"), "--samples", "100", "--quiet"])
    bed = pd.read_csv(tmp_path / "out/states.bed", sep="\t", header=None).iloc[:, :4].values.tolist()
    assert bed == [["chr1", 0, 500, 0], ["chr1", 500, 1050, 1], ["chr2", 0, 300, 1], ["chr2", 300, 730, 0]]


@pytest.mark.slow
def test_interrupting_resuming_and_a_failed_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("run.csv").write_text("state\n" + "".join(np.array(["=1+1\n", "<b>x</b>\n"])[np.arange(200) // 7 % 2]))
    advance, command = MarkovRun.advance, ["chain", "run.csv", "--samples", "100", "--chains", "1", "--quiet"]

    def until_interrupted(chain, count):
        if chain.num_draws >= 50:
            raise KeyboardInterrupt
        return advance(chain, count)

    with monkeypatch.context() as patch:
        patch.setattr(MarkovRun, "advance", until_interrupted)
        assert main(command) == 130 and "bdfpjax resume run-bdfpjax" in capsys.readouterr().err
    assert bd.load("run-bdfpjax/fit.nc").idata.posterior.sizes["draw"] == 50
    with pytest.raises(SystemExit):
        main(command)
    assert "--force" in capsys.readouterr().err

    Path("run-bdfpjax/states.csv").mkdir()
    with pytest.raises(SystemExit):
        main(["resume", "run-bdfpjax", "--quiet"])
    assert bd.load("run-bdfpjax/fit.nc").idata.posterior.sizes["draw"] == 100
    Path("run-bdfpjax/states.csv").rmdir()
    assert main(["report", "run-bdfpjax"]) == 0
    assert list(pd.read_csv("run-bdfpjax/states.csv").state) == ["<b>x</b>", "'=1+1"]


def test_bad_input_leaves_no_folder(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("count\n1\n-2\n")
    with pytest.raises(SystemExit) as stop:
        main(["hmm", str(tmp_path / "a.csv"), "--emission", "poisson", "--out", str(tmp_path / "out")])
    assert stop.value.code == 2 and "must be a count" in capsys.readouterr().err and not (tmp_path / "out").exists()
