"""Any torch module as an encoder's network. It is stored as an ONNX graph, since its code cannot be."""

import copy
from functools import lru_cache
from typing import Annotated

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from ...data.errors import LatentpilotError
from ...data.spec import FrameSpec
from ...data.system.stored import Count, Positive, Record
from .onnx_graph import OnnxGraph, export_graph

Side = Annotated[int, msgspec.Meta(ge=1, le=4096)]


class Photo(Record, frozen=True):
    """What a network that learned from photographs takes: resized by Pillow, cut to the centre, and normalised."""

    # Height and width, or the shorter side alone. As a union of a pair and a bounded int, it would crash msgspec 0.23.
    resize: Annotated[tuple[Side, ...], msgspec.Meta(min_length=1, max_length=2)]
    # Pillow's number for the filter.
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)]
    crop: tuple[Side, Side]
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]

    def apply(self, images: Tensor) -> Tensor:
        """Grey or RGB images (n, C, h, w) in 0..1, of any size, to the model's input (n, 3, *crop)."""
        sides = int(images.shape[2]), int(images.shape[3])
        resized = self.resize if len(self.resize) == 2 else [int(self.resize[0] * side / min(sides)) for side in sides]
        down, across = (
            images.new_tensor(_weights(*sizes, self.resample)) for sizes in zip(sides, resized, self.crop, strict=True)
        )
        # Pillow resizes the rows, then the columns, and keeps whole levels after each.
        levels = _levels(down @ _levels(_levels(images * 255) @ across.T))
        mean, std = (images.new_tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        return (levels / 255 - mean) / std


def _levels(values: Tensor) -> Tensor:
    return torch.floor(values + 0.5).clamp(0, 255)


@lru_cache(maxsize=16)
def _weights(before: int, after: int, kept: int, resample: int) -> NDArray[np.float32]:
    """Pillow's resize along one axis as a matrix (kept, before). Unlike Pillow, a product runs on a GPU and exports."""
    matrix = np.asarray(Image.fromarray(np.eye(before, dtype=np.float32)).resize((before, after), resample))
    first = (after - kept) // 2
    return matrix[first : first + kept]


class ModuleArchitecture(Record, frozen=True, tag="module"):
    """With `photo`, which comes before the graph, it takes grey and RGB frames of any size."""

    latent_dim: Count
    photo: Photo | None = None


class ModuleNetwork(nn.Module):
    """`body` is the torch module itself, or an `OnnxGraph` once it has been through a file."""

    def __init__(self, architecture: ModuleArchitecture, body: nn.Module) -> None:
        super().__init__()
        self.architecture, self.body = architecture, body

    def forward(self, images: Tensor) -> Tensor:
        photo = self.architecture.photo
        return self.body(photo.apply(images) if photo else images.contiguous())

    def graph(self, spec: FrameSpec, name: str) -> OnnxGraph:
        if isinstance(self.body, OnnxGraph):
            return self.body
        photo = self.architecture.photo
        shape = (3, *photo.crop) if photo else (spec.hwc[2], *spec.seen)
        return export_graph(copy.deepcopy(self.body).cpu(), shape, name)


class _Flat(nn.Module):
    """One row of features for each image. It stays in evaluation mode, whatever its owner is told."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.eval()

    def train(self, mode: bool = True) -> "_Flat":
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.module(images).reshape(images.shape[0], -1)


def adopt(module: nn.Module, spec: FrameSpec, name: str, photo: Photo | None = None) -> ModuleNetwork:
    """Try a module on two blank frames, which also shows how many features it gives. The module is not copied."""
    body, images = _Flat(module.cpu()), torch.zeros(2, spec.hwc[2], *spec.seen)
    images = photo.apply(images) if photo else images
    try:
        with torch.no_grad():
            features = module(images)
    except Exception as error:  # This is the user's own code.
        raise LatentpilotError(f"{name} fails on float32 images of shape {tuple(images.shape)}: {error}") from error
    if not (isinstance(features, Tensor) and features.shape[:1] == (2,) and features.dtype == torch.float32):
        gave = f"{features.dtype} {tuple(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
        raise LatentpilotError(f"{name} must give one float32 tensor with a row for each image, but two gave {gave}.")
    return ModuleNetwork(ModuleArchitecture(features[0].numel(), photo), body)
