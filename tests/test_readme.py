"""The examples in the README and the manual run as typed, and so does the demo."""

import re
from pathlib import Path

import pytest

from bdfpjax.cli import main

ROOT = Path(__file__).parent.parent


def run_examples(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(compile(block, page, "exec"), namespace)
    return namespace


@pytest.mark.slow
def test_readme():
    names = run_examples("README.md")
    assert names["found"].sizes["feature"] >= 9
    assert 2 <= names["mcmc"].get_samples()["num_features"].mean() < 5


@pytest.mark.slow
def test_the_page_on_feature_models():
    names = run_examples("docs/feature_models.md")
    assert abs(names["signal"] - names["panel"].signal).mean() < 0.1


@pytest.mark.slow
def test_the_pages_on_markov_models():
    names = run_examples("docs/fit_markov.md")
    assert 5 < names["opening"].median() < 15 and (names["hmm"].states() == names["level"]).mean() > 0.99
    assert 7 < run_examples("docs/markov_models.md")["kinetics"].timescales(1).median() < 13


@pytest.mark.slow
def test_demo(tmp_path, capsys):
    main(["demo", "--figure", str(tmp_path / "demo.png")])
    assert int(re.search(r"Recovered (\d+) of 10", capsys.readouterr().out)[1]) >= 9
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_checks_its_figure_path_first(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--figure", str(tmp_path / "absent" / "demo.png")])
    assert "folder that exists" in capsys.readouterr().err
