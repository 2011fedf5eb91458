"""Makes an `Encoder` of each outside source."""

import copy
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from ...data.errors import LatentpilotError
from ...data.schema import IMAGE
from ...data.spec import FrameSpec, Layout
from ..device import pick_device
from ..encoder import Encoder, EncoderInfo, OutsideNetwork, Statistics
from ..preprocess import plain_spec
from .donkey import read_donkey
from .hugging_face import PREFIX, read_hugging_face
from .module import adopt
from .sb3 import NatureCnn, read_sb3


def load_outside(source: str) -> dict[str, Encoder] | None:
    """The encoders of an outside source, by camera, or None if `source` does not name one."""
    path = Path(source)
    if source.startswith(PREFIX):
        found = {IMAGE: read_hugging_face(source)}
    elif path.suffix.lower() == ".zip" and path.is_file():
        found = read_sb3(path)
    elif path.suffix.lower() == ".pkl" and path.is_file():
        found = {IMAGE: read_donkey(path)}
    else:
        return None
    return {key: _as_it_is(spec, network, source) for key, (spec, network) in found.items()}


def module_encoder(
    module: nn.Module, frame: ArrayLike, *, layout: Layout | None = None, device: str | torch.device = "cpu"
) -> Encoder:
    """A frozen copy of any torch module, as an encoder for frames of `frame`'s shape and dtype.

    The module gets float32 images (n, C, H, W): uint8 frames divided by 255, and others as they are. It does any
    further preprocessing itself, and gives one tensor with a row for each image.
    """
    if not isinstance(module, nn.Module):
        raise LatentpilotError(f"module_encoder takes a torch.nn.Module, not a {type(module).__name__}.")
    frame, name = np.asarray(frame), f"The module {type(module).__name__}"
    spec = plain_spec(frame.shape, layout, frame.dtype)
    return _as_it_is(spec, adopt(copy.deepcopy(module), spec, name), name).to(pick_device(device))


def _as_it_is(spec: FrameSpec, network: OutsideNetwork, name: str) -> Encoder:
    """With statistics that leave the network's own features unchanged."""
    zeros, ones = ((value,) * network.architecture.latent_dim for value in (0.0, 1.0))
    # A policy's features were shaped for a small head, and an agent learned more slowly from them standardised.
    statistics = Statistics(zeros, ones, ones, provisional=not isinstance(network, NatureCnn))
    return Encoder(EncoderInfo(spec, network.architecture, statistics), network, name)
