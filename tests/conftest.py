import os
from pathlib import Path

import pytest
import torch

from latentpilot import control

TESTS = Path(__file__).parent
REACH = "latentpilot.data.envs.examples:Reach"


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def reach():
    return REACH


@pytest.fixture(scope="session")
def user_env():
    """Names an env in a user's own file."""
    return lambda name: f"{TESTS / 'user_envs.py'}:{name}"


@pytest.fixture(scope="session")
def reach_run(tmp_path_factory):
    """One real run, whose dataset, encoder and agent many tests share. None may change them."""
    settings = {"ae.latent_dim": 12, "run.ae_steps": 400, "sac.hidden": [64, 64], "sac.gamma": 0.9, "workers": 2}
    return control.run(REACH, tmp_path_factory.mktemp("reach"), steps=7000, settings=settings, device="cpu")


@pytest.fixture(scope="session")
def tub_archive():
    archive = Path(os.environ.get("LATENTPILOT_DATA", TESTS.parent.parent / "shared" / "data")) / "donkey-tub.tar.gz"
    if not archive.is_file():
        pytest.skip(f"{archive} is absent; LATENTPILOT_DATA names its folder")
    return archive
