"""What the autoencoder is asked for: the clean frame, with most care where things move."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .models import PATCH, Autoencoder, X

# A pixel this far from the usual image, on a 0..1 scale, shows something other than the background.
FOREGROUND = 0.1


def foreground(change: Tensor, channel_axis: int) -> Tensor:
    """(n, 1, h, w), from 0 for background to 1 for something in front of it."""
    return (change.abs().amax(channel_axis) / FOREGROUND - 0.5).clamp_(0, 1)


def denoising_loss(model: Autoencoder, corrupted: Tensor, clean: Tensor, fixed_camera: bool) -> Tensor:
    latent, attention = model.encode(corrupted)
    points = model.architecture.keypoints
    dense = latent[:, 2 * points :]
    noisy = torch.cat([latent[:, : 2 * points], dense + X.get("noise", 0.1) * torch.randn_like(dense)], 1)
    painted, wanted = model.paint_cells(noisy), model.to_cells(clean)
    loss = X.get("l2", 1e-3) * dense.square().mean()
    if X.get("cons"):
        n = len(clean) // X.get("cn", 1)
        with torch.set_grad_enabled(bool(X.get("cg"))):
            target = model.encode(clean[:n]).latent
        var = latent.var(0) if X.get("cg") else latent.detach().var(0)
        loss = loss + X["cons"] * ((latent[:n] - target).square() / (var + 1e-3)).mean()
    if not fixed_camera:
        return loss + F.mse_loss(painted, wanted)
    cells = foreground(wanted * model.contrast, 3).mean(3)[:, None]
    # Dividing by the neighbourhood gives a lone small object as much say as a part of a large one.
    mass = cells / (F.avg_pool2d(cells, 3, 1, 1) * 9 + 0.05) ** X.get("alpha", 0.5)
    mass = mass / (mass.sum((2, 3), keepdim=True) + 1e-3)
    error = F.mse_loss(painted, wanted, reduction="none").mean((3, 4))[:, None]
    loss = loss + error.mean() + X.get("fg", 0.3) * (error * mass).sum((1, 2, 3)).mean()
    if attention is not None:
        loss = loss + _keypoint_loss(model, attention, mass)
    return loss


def _keypoint_loss(model: Autoencoder, attention: Tensor, mass: Tensor) -> Tensor:
    """Every moving thing needs a keypoint near it, and every keypoint one place.

    Reconstruction alone cannot pull a keypoint to an object that it does not touch yet.
    """
    near = F.avg_pool2d(attention.mean(1, keepdim=True), 3, 1, 1)
    uncovered = -(mass * (near + 1e-6).log()).sum((1, 2, 3)).mean()
    spread = 0
    for marginal, cells in ((attention.sum(2), model.cell_x), (attention.sum(3), model.cell_y)):
        spread = spread + marginal @ cells**2 - (marginal @ cells) ** 2
    return X.get("cover", 0.03) * uncovered + X.get("spread", 0.03) * torch.log1p(spread / model.cell**2).mean()
