"""The DonkeyCar guide, from a real tub to the vehicle loop."""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from latentpilot import control
from latentpilot.cli.commands import app
from latentpilot.control import donkey_part
from latentpilot.control.donkey_part import LatentPilot
from latentpilot.data import Dataset

GUIDE = (Path(__file__).parents[2] / "docs" / "donkeycar.md").read_text()
QUICK = {"train-ae": ["--steps", "30"], "train-agent": ["--steps", "200"]}
CAR = """
import json, sys
sys.modules["torch"] = sys.modules["latentpilot"] = None
import donkeycar, numpy

class Camera:
    frames = iter([None, *numpy.load("frames.npy")])
    def run(self):
        return next(self.frames)

class Wheels:
    seen = []
    def run(self, *values):
        self.seen.append(values)

V = donkeycar.Vehicle()
V.mem["run_pilot"] = True
V.add(Camera(), outputs=["cam/image_array"])
{part}
V.add(Wheels(), inputs=["pilot/angle", "pilot/throttle", "pilot/drift"])
V.start(rate_hz=200, max_loop_count=31)
print(json.dumps(Wheels.seen))
"""


@pytest.fixture(scope="module")
def car(tmp_path_factory, tub_archive):
    """A folder in which the guide's commands have run, with shorter training."""
    folder = tmp_path_factory.mktemp("donkey")
    with tarfile.open(tub_archive) as archive:
        archive.extractall(folder, filter="data")
    (folder / "mycar").mkdir()
    (folder / "tub").rename(folder / "mycar" / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in re.findall(r"^latentpilot (.*)", GUIDE, re.MULTILINE):
            words = shlex.split(line.replace("~/", ""))
            # It takes longer than all the rest, and has tests of its own.
            if words[0] != "inspect":
                result = CliRunner().invoke(app, [*words, *QUICK.get(words[0], [])])
                assert result.exit_code == 0, result.output
    return folder


@pytest.fixture(scope="module")
def frames(car):
    """Thirty frames of driving, in three of which the lens is covered."""
    frames = Dataset(car / "tub").frames(slice(600, 630))
    frames[10:13] //= 20
    return frames


def test_the_part_drives_as_the_agent_and_cuts_the_throttle_while_it_is_lost(car, frames):
    agent, part = control.load_agent(car / "pilot"), LatentPilot(car / "pilot.onnx", pause=60)
    assert part.run(None) == (0, 0, 0)
    wanted, driven = np.array([agent.act(frame) for frame in frames]), np.array([part.run(frame) for frame in frames])
    assert wanted[:, 1].min() > 0
    wanted[10:22, 1] = 0
    np.testing.assert_allclose(driven[:, :2], wanted, atol=1e-4)
    assert np.flatnonzero(driven[:, 2] > 1).tolist() == [10, 11, 12]


def test_the_part_forgets_what_it_saw_before_a_pause(car, frames):
    part = LatentPilot(car / "pilot.onnx", drift_limit=None, pause=0.01)
    first = part.run(frames[0])
    assert part.run(frames[10])[1] > 0
    time.sleep(0.02)
    assert part.run(frames[0]) == first


def test_the_part_refuses_another_camera(car, frames):
    with pytest.raises(ValueError, match="IMAGE_H"):
        LatentPilot(car / "pilot.onnx").run(frames[0, :100])


@pytest.mark.skipif(not importlib.util.find_spec("donkeycar"), reason="donkeycar is not installed")
def test_the_part_runs_in_the_real_vehicle_loop_without_torch(car, frames):
    shutil.copy(donkey_part.__file__, car)
    np.save(car / "frames.npy", frames)
    part = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[0].replace("~/mycar/models/", "")
    done = subprocess.run(
        [sys.executable, "-c", CAR.format(part=part)], cwd=car, capture_output=True, text=True, check=True
    )
    seen = np.array(json.loads(done.stdout.splitlines()[-1]))
    assert np.flatnonzero(seen[:, 1] == 0).tolist() == [0, *range(11, 23)]
    assert seen[:, 0].std() > 0
