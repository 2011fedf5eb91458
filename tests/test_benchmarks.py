import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Stands in for a benchmark that takes minutes. It counts its runs, and may edit the code as it goes.
PART = """
import os
print(end="x", file=open("runs.txt", "a"))
if "EDIT" in os.environ:
    print("# edited", file=open(os.environ["EDIT"], "a"))
print("HOLDS it")
"""
OTHERS = "carracing pendulum realtime transfer cartpole demos probe reacher goal arm depth channel units"


@pytest.fixture
def project(tmp_path):
    for name in ("data", "ae", "control", "cli", "benchmarks"):
        shutil.copytree(ROOT / name, tmp_path / "latentpilot" / name, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "latentpilot/benchmarks/tub.py").write_text(PART)
    return tmp_path / "latentpilot"


def regression(project, **variables):
    command = [sys.executable, "benchmarks/regression.py", "--skip", *OTHERS.split()]
    variables |= {"PYTHONPATH": str(project.parent)}
    done = subprocess.run(command, cwd=project, env=os.environ | variables, capture_output=True, text=True)
    return done.stdout + done.stderr, len((project / "runs.txt").read_text())


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_a_saved_result_serves_only_the_code_that_measured_it(project):
    first, count = regression(project)
    assert first.startswith("Code ") and "1 of 1 floors hold" in first and count == 1
    for name in ("README.md", "conftest.py"):
        (project / name).write_text("No part of the product.")
    assert regression(project) == (first, 1)
    for count, name in enumerate(("control/presets.toml", "ae/encoder.py", "benchmarks/cases.py"), 2):
        (project / name).write_text((project / name).read_text() + "# edited\n")
        assert regression(project)[1] == count

    shutil.rmtree(project / "runs")
    output, _ = regression(project, EDIT="control/presets.toml")
    assert "The code is no longer" in output and "HOLDS" not in output and not list(project.glob("runs/**/*.json"))
