import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from latentpilot.cli.commands import app

DOCS = Path(__file__).parents[1] / "docs"
RECIPES = re.findall(r"^latentpilot (run .*) --minutes \d+$", (DOCS / "cases.md").read_text(), re.MULTILINE)


def run_page(name):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL):
        exec(block, names)
    return names


def test_the_python_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("python.md")
    assert names["images"].shape == names["frames"].shape
    assert names["truncated"]


def test_the_scripts_for_cases_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_page("cases.md")["venv"].observation_space["desired_goal"].shape == (32,)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_gives_a_scored_agent(tmp_path, recipe):
    small = f"--steps 130 --workers 1 --episodes 1 --set run.ae_steps=2 --set agent.evaluations=1 --out {tmp_path}"
    result = CliRunner().invoke(app, shlex.split(f"{recipe} {small}"), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "Return " in result.output and "Time: learner" in result.output
