import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

LAYERS = ["data", "ae", "control", "cli"]
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    forbidden = set(LAYERS[LAYERS.index(layer) + 1 :]) | ({"torch", "stable_baselines3"} if layer == "data" else set())
    for path in (ROOT / layer).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.level in (0, depth)):
                names = [node.module] if getattr(node, "module", None) else [alias.name for alias in node.names]
                assert not {name.removeprefix("latentpilot.").split(".")[0] for name in names} & forbidden, path


def imported(path):
    """Every module of ours that this one names, inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                options = base / f"{alias.name}.py", base / alias.name / "__init__.py", base.with_suffix(".py")
                yield next((option for option in options if option.is_file()), base / "__init__.py")


def test_there_is_no_circle_of_imports():
    # A package's stub says what its __init__.py imports lazily.
    graph = {
        path: {module for part in (path, path.with_suffix(".pyi")) if part.exists() for module in imported(part)}
        for layer in LAYERS
        for path in (ROOT / layer).rglob("*.py")
    }
    assert ROOT / "cli/output.py" in graph[ROOT / "cli/commands.py"]
    TopologicalSorter(graph).prepare()
