"""The CNN in a Stable-Baselines3 model.zip. Only its weights and its plain JSON are read; its pickles never are."""

import io
import json
import re
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...data.errors import LatentpilotError
from ...data.schema import IMAGE
from ...data.spec import FrameSpec
from ...data.system.stored import Count, Record
from ..preprocess import plain_spec
from .weights import filled, read_weights

_KIND = "a Stable-Baselines3 model"
# Several times the largest real ones. `data` holds each env's last observation.
_MOST_BYTES = {"data": 200 << 20, "policy.pth": 1 << 30}
# The extractor that chooses actions, in SAC and TD3, DQN, QR-DQN, and PPO and A2C with two extractors or one.
_OWNERS = ("actor.", "q_net.", "quantile_net.", "pi_", "")
_STOCK = ("stable_baselines3.", "sb3_contrib.")
_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
# An image in the text of a Dict space.
_IMAGE = re.compile(r"'([^']+)'[:,] Box\([^()]*\((\d+), (\d+), (\d+)\), (\w+)\)")
_BY_HAND = "Load the model yourself, and give its features_extractor to latentpilot.ae.module_encoder."


class Sb3Architecture(Record, frozen=True, tag="sb3"):
    latent_dim: Count
    # Whether uint8 frames are divided by 255.
    normalised: bool


class NatureCnn(nn.Module):
    """The layers and the weights' names of SB3's NatureCNN."""

    def __init__(self, architecture: Sb3Architecture, spec: FrameSpec) -> None:
        super().__init__()
        self.architecture = architecture
        self._gain = 255.0 if spec.dtype == "uint8" and not architecture.normalised else 1.0
        height, width, channels = spec.hwc
        self.cnn = nn.Sequential()
        for outputs, kernel, stride in _LAYERS:
            self.cnn.extend([nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()])
            height, width, channels = (height - kernel) // stride + 1, (width - kernel) // stride + 1, outputs
        self.linear = nn.Sequential(nn.Linear(height * width * channels, architecture.latent_dim), nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(self.cnn(images if self._gain == 1 else images * self._gain).flatten(1))


def read_sb3(path: Path) -> dict[str, tuple[FrameSpec, NatureCnn]]:
    """The CNN of each image that the policy observes."""
    try:
        with zipfile.ZipFile(path) as archive:
            data = json.loads(_member(archive, "data"))
            cameras, normalised = _cameras(data["observation_space"]), _check_policy(data, path)
            weights = read_weights(io.BytesIO(_member(archive, "policy.pth")), path, _KIND)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise LatentpilotError(f"{path} is damaged, or is not {_KIND} ({error}).") from error
    found = {}
    for key, spec in cameras.items():
        ending = "features_extractor." + (f"extractors.{key}." if key else "")
        for prefix in (owner + ending for owner in _OWNERS):
            if isinstance(bias := weights.get(f"{prefix}linear.0.bias"), Tensor):
                build = partial(NatureCnn, Sb3Architecture(bias.numel(), normalised), spec)
                found[key or IMAGE] = spec, filled(build, weights, prefix, path)
                break
    if not found:
        raise LatentpilotError(f"{path} holds no CNN. Give a model whose policy is a CnnPolicy or a MultiInputPolicy.")
    return found


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    size = archive.getinfo(name).file_size
    if size > _MOST_BYTES[name]:
        raise ValueError(f"its {name} would take {size >> 20:,} MB")
    with archive.open(name) as file:
        return file.read(size)


def _cameras(space: dict[str, Any]) -> dict[str, FrameSpec]:
    """By key, or "" for a bare image. SB3 has put the channels first by the time that it saves the space."""
    if "spaces" in space:
        images = {key: (tuple(map(int, shape)), dtype) for key, *shape, dtype in _IMAGE.findall(space["spaces"])}
    else:
        # The name of the shape changed in gym 0.20.
        images = {"": (tuple(space["_shape"] if "_shape" in space else space["shape"]), space["dtype"])}
    return {key: plain_spec(shape, "CHW", dtype) for key, (shape, dtype) in images.items() if len(shape) == 3}


def _check_policy(data: dict[str, Any], path: Path) -> bool:
    """Refuse a network that only its code could describe. Returns whether the policy divides images by 255."""
    options = dict(data["policy_kwargs"])
    if "features_extractor_class" in options:
        extractor = str(options["features_extractor_class"]).removeprefix("<class '").removesuffix("'>")
        if not extractor.startswith(_STOCK):
            raise LatentpilotError(f"{path} has its own extractor, {extractor}, whose layers are code. {_BY_HAND}")
    if not str(module := data["policy_class"]["__module__"]).startswith(_STOCK):
        raise LatentpilotError(f"{path} has its own policy class, from {module}, whose layers are code. {_BY_HAND}")
    return bool(options.get("normalize_images", True))
