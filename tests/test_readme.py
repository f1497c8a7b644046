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
    assert (names["hmm"].states() == names["level"]).mean() > 0.99
    assert 2 <= names["mcmc"].get_samples()["num_features"].mean() < 5


@pytest.mark.slow
@pytest.mark.end_to_end
def test_the_page_on_feature_models():
    names = run_examples("docs/feature_models.md")
    assert abs(names["signal"] - names["panel"].signal).mean() < 0.1


@pytest.mark.slow
@pytest.mark.end_to_end
def test_the_pages_on_markov_models():
    names = run_examples("docs/fit_markov.md")
    assert 5 < names["opening"].median() < 15 and (names["hmm"].states() == names["level"]).mean() > 0.99
    assert 7 < run_examples("docs/markov_models.md")["kinetics"].timescales(1).median() < 13


@pytest.mark.slow
@pytest.mark.end_to_end
def test_the_pages_on_networks():
    assert run_examples("docs/fit_network.md")["groups"].sizes["feature"] == 3
    draws = run_examples("docs/network_models.md")["mcmc"].get_samples()
    assert abs(draws["effect"].mean()) < 3 * draws["effect"].std() and abs(draws["bias"].mean() + 3.5) < 0.3


@pytest.mark.slow
@pytest.mark.end_to_end
def test_the_pages_on_inputs_results_and_saving(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/inputs.md")["y"].shape == (2, 2, 1)
    assert "log_likelihood" in run_examples("docs/results.md")["idata"]
    assert run_examples("docs/saving.md")["longer"].idata.posterior.sizes["draw"] == 1000


@pytest.mark.slow
@pytest.mark.end_to_end
def test_the_page_on_variational_fits():
    names = run_examples("docs/variational.md")
    assert names["rough"].approximate and (names["rough"].states() == names["exact"].states()).mean() > 0.99


def test_links_between_pages():
    for page in [ROOT / "README.md", ROOT / "notebooks/README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./]+)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            headings = re.findall(r"^#+ (.*)$", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)], (page, target)


@pytest.mark.slow
def test_demo(tmp_path, capsys):
    main(["demo", "--figure", str(tmp_path / "demo.png")])
    assert int(re.search(r"Recovered (\d+) of 10", capsys.readouterr().out)[1]) >= 9
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_checks_its_figure_path_first(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--figure", str(tmp_path / "absent" / "demo.png")])
    assert "folder that exists" in capsys.readouterr().err
