"""What the autoencoder is asked for: the clean frame, with most care where things move."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..encoder import Encoder
from ..models import Autoencoder, Code, shares

# A pixel this far from the background, on a 0..1 scale, shows something in front of it.
FOREGROUND = 0.1

# Noise in the dense latent, against a small cost on its size, keeps similar frames near each other.
_LATENT_NOISE = 0.03
_LATENT_SIZE = 1e-3
_MOVING_THINGS = 0.3
_COVERAGE = 0.1
_FOCUS = 0.03
_FOLLOWING = 0.1
_LOYALTY = 0.01
_ANCHOR = 0.05
# An image is known to an encoder that rebuilds it with at most this many times its usual squared error.
_KNOWN_ERROR = 2.0
# (down, right) in pixels. Sums of these two reach every position within a cell.
_SHIFTS = ((1, 2), (-2, 1))


def foreground(change: Tensor, channel_axis: int) -> Tensor:
    """From 0 for background to 1 for something in front of it, for each pixel of a change on a 0..1 scale."""
    return (change.abs().amax(channel_axis) / FOREGROUND - 0.5).clamp_(0, 1)


def in_front(images: Tensor, backdrops: Tensor) -> Tensor:
    """Each image less the backdrop that is most like it."""
    if len(backdrops) == 1:
        return images - backdrops
    return images - backdrops[(images[:, None] - backdrops).abs().sum((2, 3, 4)).argmin(1)]


def denoising_loss(model: Autoencoder, code: Code, clean: Tensor, backdrops: Tensor | None, ramp: Tensor) -> Tensor:
    """`code` is of the corrupted images. `backdrops` (k, C, h, w) are a fixed camera's empty scenes.

    `ramp` rises from 0 to 1 in training, so that keypoints first find the objects and then settle on one.
    """
    change = model.change(clean)
    points, dense = code.latent.tensor_split([2 * model.architecture.keypoints], 1)
    painted = model.paint_cells(torch.cat([points, dense + _LATENT_NOISE * torch.randn_like(dense)], 1))
    wanted = model.to_cells(change)
    if model.architecture.depths:
        painted = torch.where(model.to_cells(model.pad(model.holes(clean))), wanted, painted)
    loss = _LATENT_SIZE * dense.square().mean()
    mass = None if backdrops is None else _objects(model.to_cells(model.pad(in_front(model.fill(clean), backdrops))))
    if mass is None:
        loss = loss + F.mse_loss(painted, wanted)
    else:
        error = F.mse_loss(painted, wanted, reduction="none").mean((3, 4))[:, None]
        per_image = error.mean((1, 2, 3)) + _MOVING_THINGS * (error * mass).sum((1, 2, 3))
        # The root stops a rare flash of the whole screen from outweighing every small object.
        loss = loss + (per_image + 1e-3).sqrt().mean()
    if code.attention is None:
        return loss
    if mass is not None:
        # Reconstruction alone cannot pull a keypoint to an object that it does not touch yet; this term can.
        loss = loss - _COVERAGE * (mass * _nearby(code.attention.logsumexp(1, keepdim=True))).sum((1, 2, 3)).mean()
    return loss + _FOCUS * ramp**2 * _spread(model, code.attention) + _slipping(model, code, change, ramp)


def anchor_loss(anchor: Encoder, latent: Tensor, clean: Tensor) -> Tensor:
    """Keeps each latent's meaning in the images that `anchor` can rebuild. The others are free to get new values."""
    before = anchor.embed(clean)
    error = (anchor.rebuild(before) - anchor.autoencoder().fill(clean)).square().mean((1, 2, 3))
    known = (_KNOWN_ERROR * 10 ** (-anchor.info.statistics.val_psnr / 10) / error).clamp(max=1) ** 2
    return _ANCHOR * (known[:, None] * torch.log1p(((latent - anchor.mean) / anchor.std - before).square())).mean()


def _objects(cells: Tensor) -> Tensor:
    """Weights (n, 1, rows, columns) that sum to 1 over what is in front of the background.

    Each cell is divided by its neighbourhood, so a lone small ball counts as much as a part of a large arm.
    """
    filled = foreground(cells, 3).mean(3)[:, None]
    mass = filled / (9 * F.avg_pool2d(filled, 3, 1, 1) + 0.05)
    return mass / (mass.sum((2, 3), keepdim=True) + 1e-3)


def _nearby(attention: Tensor) -> Tensor:
    return F.max_pool2d(attention, 3, 1, 1)


def _spread(model: Autoencoder, attention: Tensor) -> Tensor:
    """How far each keypoint's attention reaches beyond one cell."""
    weights = shares(attention)
    marginals = (weights.sum(2), model.cell_x), (weights.sum(3), model.cell_y)
    x, y = (marginal @ cells**2 - (marginal @ cells) ** 2 for marginal, cells in marginals)
    return torch.log1p(F.relu((x + y) / model.cell**2 - 1)).mean()


def _slipping(model: Autoencoder, code: Code, clean_change: Tensor, ramp: Tensor) -> Tensor:
    """When a frame shifts by a pixel or two, its keypoints must shift as far, and stay on the same objects."""
    count, points = len(clean_change) // 4, model.architecture.keypoints
    parts = zip(clean_change.split(count), _SHIFTS, strict=False)
    twin = model.encode_change(torch.cat([part.roll(shift, (2, 3)) for part, shift in parts]))
    assert code.attention is not None and twin.attention is not None
    moved = (twin.latent - code.latent[: 2 * count]) / model.cell
    misses = [
        part[:, axis * points : (axis + 1) * points] - pixels / model.patch
        for part, (down, right) in zip(moved.split(count), _SHIFTS, strict=True)
        for axis, pixels in enumerate((right, down))
    ]
    ours, theirs = code.attention[: 2 * count], twin.attention
    agreement = shares(theirs.detach()) * _nearby(ours) + shares(ours.detach()) * _nearby(theirs)
    return _FOLLOWING * torch.log1p(torch.cat(misses).abs()).mean() - _LOYALTY * ramp * agreement.sum((2, 3)).mean()
