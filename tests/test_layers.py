import ast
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
