"""Corruptions for denoising. Each takes a whole batch (n, C, h, w) in 0..1, and treats every image differently."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.spec import Kind

_KERNEL = 5


def _uniform(images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    return images.new_empty(len(images), channels, 1, 1).uniform_(low, high)


def _axes(images: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Coordinates from -1 to 1, shaped to broadcast over an image."""
    y, x = (torch.linspace(-1, 1, side, device=images.device) for side in (height, width))
    return y[:, None], x


def _ramp(images: Tensor) -> Tensor:
    """The signed distance from a random line."""
    y, x = _axes(images, *images.shape[2:])
    angle = _uniform(images, 0, 2 * math.pi)
    return x * angle.cos() + (y * angle.sin() + _uniform(images, -0.7, 0.7))


def _smear(images: Tensor, along: Tensor, across: Tensor) -> Tensor:
    """Convolve with a Gaussian of these two widths in pixels, turned by a random angle."""
    count, channels, height, width = images.shape
    y, x = (axis * (_KERNEL // 2) for axis in _axes(images, _KERNEL, _KERNEL))
    angle = _uniform(images, 0, math.pi)
    u, v = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    kernels = torch.exp(-0.5 * ((u / along) ** 2 + (v / across) ** 2))
    kernels = (kernels / kernels.sum((2, 3), keepdim=True)).expand(-1, channels, -1, -1)
    padded = F.pad(images, [_KERNEL // 2] * 4, mode="replicate").flatten(0, 1)[None]
    blurred = F.conv2d(padded, kernels.reshape(-1, 1, _KERNEL, _KERNEL), groups=count * channels)
    return blurred.reshape(count, channels, height, width)


def noise(images: Tensor) -> Tensor:
    return torch.addcmul(images, torch.rand_like(images) - 0.5, _uniform(images, 0, 0.2))


def blur(images: Tensor) -> Tensor:
    width = _uniform(images, 0.4, 1.1)
    return _smear(images, width, width)


def motion_blur(images: Tensor) -> Tensor:
    return _smear(images, _uniform(images, 0.8, 2.5), _uniform(images, 0.3, 0.4))


def shadow(images: Tensor) -> Tensor:
    sharpness = _uniform(images, 0, 3).exp()
    return images * (1 - _uniform(images, 0.1, 0.6) * torch.sigmoid(_ramp(images) * sharpness))


def brightness(images: Tensor) -> Tensor:
    offset = _uniform(images, -0.15, 0.15) + _uniform(images, 0, 0.15) * _ramp(images)
    return torch.addcmul(offset, images - 0.5, _uniform(images, 0.7, 1.3)).add_(0.5)


def colour(images: Tensor) -> Tensor:
    """Every frame of a stack gets the same tint."""
    frames = images.unflatten(1, (-1, 1 if images.shape[1] % 3 else 3))
    faded = torch.lerp(frames.mean(2, keepdim=True), frames, _uniform(images, 0.7, 1.3)[:, None])
    return (faded * _uniform(images, 0.85, 1.15, frames.shape[2])[:, None]).flatten(1, 2)


def cut_out(images: Tensor) -> Tensor:
    inside = [
        (axis - _uniform(images, -1, 1)).abs() < _uniform(images, 0.08, 0.25)
        for axis in _axes(images, *images.shape[2:])
    ]
    return torch.lerp(images, _uniform(images, 0, 1), (inside[0] & inside[1]).float())


def warp(images: Tensor) -> Tensor:
    """A slightly different viewpoint. Not a corruption: it makes new clean frames."""
    matrices = torch.eye(2, 3, device=images.device) + images.new_empty(len(images), 2, 3).uniform_(-0.07, 0.07)
    y, x = (axis.expand(images.shape[2:]) for axis in _axes(images, *images.shape[2:]))
    grid = torch.stack([x, y, torch.ones_like(x)], 2).flatten(0, 1) @ matrices.transpose(1, 2)
    return F.grid_sample(images, grid.unflatten(1, images.shape[2:]), padding_mode="reflection", align_corners=True)


# Each corruption, the share of a batch that gets it, and whether it is a change of light.
CORRUPTIONS: Sequence[tuple[Callable[[Tensor], Tensor], float, bool]] = (
    (shadow, 0.3, True),
    (brightness, 0.4, True),
    (colour, 0.2, True),
    (blur, 0.1, False),
    (motion_blur, 0.1, False),
    (noise, 0.2, False),
    (cut_out, 0.1, False),
)


class Corrupt(nn.Module):
    """Gives each corruption to its own random part of a batch. Changes of light touch only colour channels."""

    def __init__(self, kinds: Sequence[Kind], strength: float) -> None:
        super().__init__()
        self._strength = strength
        self._all_lit = all(kind == "colour" for kind in kinds)
        self.lit = nn.Buffer(torch.tensor([kind == "colour" for kind in kinds]).nonzero()[:, 0])

    def forward(self, clean: Tensor) -> Tensor:
        images = clean.clone()
        orders = torch.rand(len(CORRUPTIONS), len(images), device=images.device).argsort()
        for (corruption, share, is_light), order in zip(CORRUPTIONS, orders, strict=True):
            # Fixed counts, so that no shape depends on the draw and a CUDA graph can hold the step.
            chosen = order[: math.ceil(share * self._strength * len(images))]
            if len(chosen) and (len(self.lit) or not is_light):
                part = images.index_select(0, chosen)
                if is_light and not self._all_lit:
                    changed = part.index_copy(1, self.lit, corruption(part.index_select(1, self.lit)))
                else:
                    changed = corruption(part)
                images.index_copy_(0, chosen, changed)
        # A frame that went beyond the measured range stays there, as it will when the encoder is used.
        return images.clamp_min_(clean.amin().clamp(max=0)).clamp_max_(clean.amax().clamp(min=1))
