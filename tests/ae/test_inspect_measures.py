"""The probe and the changes of light."""

import subprocess
import sys

import numpy as np
import pytest

from latentpilot.ae.inspection.lighting import LIGHTS
from latentpilot.ae.inspection.probe import probe
from latentpilot.data import LatentpilotError


def test_probe_reads_what_is_there_and_nothing_else():
    rng = np.random.default_rng(0)
    latents = np.c_[rng.normal(size=(1500, 6)), np.ones(1500)]
    linear, curved = 300 * latents[:, 0] - latents[:, 1] + 5, np.abs(latents[:, 2])
    linear[::7] = np.nan
    targets = np.c_[linear, curved, rng.normal(size=1500), np.ones(1500), np.full(1500, np.nan)]
    scores = probe(latents, targets, np.arange(1500) % 4 == 0)
    assert scores[0] == pytest.approx(1, abs=1e-6)
    assert scores[1] > 0.95
    assert scores[2] < 0.05
    assert np.isnan(scores[3:]).all()


@pytest.mark.parametrize("held_out", [np.zeros(8, bool), np.ones(8, bool), np.arange(8), np.array([True, False])])
def test_probe_refuses_a_bad_split(held_out):
    with pytest.raises(LatentpilotError, match="A probe needs"):
        probe(np.eye(8), np.arange(8), held_out)


def test_lights_follow_their_formulas():
    grey = np.full((2, 21, 41, 3), 0.5, np.float32)
    lit = {name: light(grey) for name, light in LIGHTS.items()}
    assert all(images.shape == grey.shape and images.dtype == grey.dtype for images in lit.values())
    assert (lit["gamma 0.6"][0, 0, 0, 0], lit["gamma 1.6"][0, 0, 0, 0]) == pytest.approx((0.5**0.6, 0.5**1.6))
    assert lit["vignette"][0, [0, 10], [0, 20], 0] == pytest.approx([0.2, 0.5])
    assert lit["glare"][0, 12, 26, 0] == pytest.approx(0.9)
    assert LIGHTS["glare"](2 * grey).max() == 1


@pytest.mark.parametrize(
    ("module", "heavy"), [("ae.inspection.lighting", {"torch"}), ("cli", {"torch", "numpy", "matplotlib"})]
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, latentpilot.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not heavy & set(loaded.split())
