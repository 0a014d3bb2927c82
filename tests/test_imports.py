"""The package's imports point one way."""

import ast
import graphlib

from tiny import REPOSITORY

# Each may import only those after it.
LAYERS = "__main__ cli commands plan runs training evaluation reporting model loss data distributed"
LAYERS = [*LAYERS.split(), "migrate", "config", "log", "files", "errors", "version"]


def imports():
    """For each module, the package's modules that it imports, inside functions too."""
    paths = {
        ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (REPOSITORY / "simclr").rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        named = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                named |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        # `from simclr import log` names a module, and not the package's own interface.
        graph[module] = named & paths.keys() - {"simclr"}
    return graph


def layer(module):
    return -1 if module == "simclr" else LAYERS.index(module.split(".")[1])


def test_no_module_imports_from_a_layer_above_its_own():
    graph = imports()
    assert "simclr.loss" in graph["simclr.training.objectives"]
    assert [
        (own, other) for own in graph for other in graph[own] if layer(other) < layer(own)
    ] == []


def test_there_is_no_cycle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_file_has_over_400_lines():
    paths = (REPOSITORY / "simclr").rglob("*.py")
    assert [path for path in paths if len(path.read_text().splitlines()) > 400] == []
