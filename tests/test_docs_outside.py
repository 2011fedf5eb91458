import re
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from latentpilot.ae import load_encoder


def test_the_outside_encoders_page_runs(tmp_path, monkeypatch):
    try:
        hf_hub_download("facebook/dinov2-small", "config.json")
    except OSError:
        pytest.skip("facebook/dinov2-small cannot be downloaded")
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[1] / "docs" / "outside-encoders.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert names["borrowed"].observation_space.shape == (512,)
    assert names["features"].shape == (2, 384)
    frames = names["venv"].reset()
    np.testing.assert_allclose(
        load_encoder("mine.safetensors").encode(frames), names["encoder"].encode(frames), atol=1e-5
    )
