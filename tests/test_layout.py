"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import bdfpjax

ROOT = Path(bdfpjax.__file__).parent
LAYERS = "numerics features markov network infer simulate inputs files output fit cli".split()  # noqa: SIM905


def imports():
    for path in ROOT.rglob("*.py"):
        nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
        name = ".".join(["bdfpjax", *path.relative_to(ROOT).with_suffix("").parts])
        yield name, {node.module for node in nodes if node.module.startswith("bdfpjax.")}


def test_no_module_imports_a_higher_layer_or_itself_through_others():
    graph = dict(imports())
    assert len(list(TopologicalSorter(graph).static_order())) >= len(graph)
    for module, others in graph.items():
        if (layer := module.split(".")[1]) in LAYERS:
            assert {other.split(".")[1] for other in others} <= {*LAYERS[: LAYERS.index(layer) + 1]}, module
