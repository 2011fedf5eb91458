import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from typer.testing import CliRunner

from latentpilot import ae, control
from latentpilot.ae.device import torch_threads
from latentpilot.cli.commands import app
from latentpilot.data import Dataset, LatentpilotError


def test_a_run_and_its_parts(reach_run, reach):
    run = json.loads(CliRunner().invoke(app, ["info", str(reach_run.agent.parent), "--json"]).stdout)
    assert run["kind"] == "run"
    for kind in ("dataset", "encoder", "agent"):
        alone = json.loads(json.dumps(control.info(getattr(reach_run, kind))))
        assert (alone, alone["kind"], alone["env"]) == (run[kind], kind, reach)
    dataset, (encoder,) = Dataset(reach_run.dataset), run["encoder"]["encoders"].values()
    assert (run["dataset"]["frames"], run["dataset"]["episodes"]) == (len(dataset), dataset.episodes)
    assert (encoder["latent_dim"], encoder["val_psnr"]) == (12, pytest.approx(reach_run.val_psnr))
    assert 0 < run["agent"]["env_steps"] <= reach_run.env_steps
    text = CliRunner().invoke(app, ["info", str(reach_run.agent.parent)]).stdout
    assert f"{len(dataset):,} frames" in text and "to 12 latents" in text


def test_info_imports_no_torch_and_numpy_only_for_a_dataset(reach_run):
    code = """
import sys
from latentpilot import cli, control
control.info(sys.argv[1])
assert not {"numpy", "h5py"} & set(sys.modules)
control.info(sys.argv[2])
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code, reach_run.agent, reach_run.dataset]).returncode == 0


def test_what_info_cannot_describe(reach_run, tmp_path):
    whole, path = reach_run.encoder.read_bytes(), tmp_path / "file"
    foreign = safetensors.numpy.save({"weight": np.zeros(3)})
    for content in (b"", whole[:100], whole[:-1], b"\xff" * 100, foreign):
        path.write_bytes(content)
        with pytest.raises(LatentpilotError, match="file is damaged"):
            control.info(path)
    with pytest.raises(LatentpilotError, match="is not a dataset"):
        control.info(tmp_path)
    header = shutil.copytree(reach_run.agent, tmp_path / "agent") / "agent.json"
    header.write_text(json.dumps({"kind": "agent", "version": 99}))
    with pytest.raises(LatentpilotError, match="Upgrade latentpilot"):
        control.info(header.parent)


@pytest.fixture
def one_thread():
    """On a busy machine, threads that wait for each other make tiny batches many times slower."""
    with torch_threads(1):
        yield


def test_train_ae_and_inspect_take_a_recording_directly(tmp_path, one_thread):
    (tmp_path / "photos").mkdir()
    for index, frame in enumerate(np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)):
        Image.fromarray(frame).save(tmp_path / f"photos/{index}.png")
    packed = shutil.make_archive(str(tmp_path / "photos"), "zip", tmp_path / "photos")
    trained = control.train_ae(packed, tmp_path / "encoder.safetensors", steps=2, settings={"ae.latent_dim": 4})
    assert control.info(trained.encoder)["encoders"]["image"]["camera"]["shape"] == [16, 16, 3]
    assert ae.inspect_encoder(trained.encoder, tmp_path / "photos").frames == 40


def test_the_command_gives_one_json_error(tmp_path):
    command = [sys.executable, "-m", "latentpilot.cli", "info", "--json", tmp_path / "nowhere"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "does not exist" in json.loads(result.stdout)["error"]
    assert result.stderr.count("\n") == 1
