"""Any torch module as an encoder's network. It is stored as an ONNX graph, since its code cannot be."""

import copy

import torch
from torch import Tensor, nn

from ...data.errors import LatentpilotError
from ...data.spec import FrameSpec
from ...data.system.stored import Count, Record
from .frames import Photo
from .onnx_graph import OnnxGraph, export_graph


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
