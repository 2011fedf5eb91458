"""Pictures of what an encoder sees."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ..data.system.files import atomic

_TILE = 128
_GAP = 4
_LABEL = 76
_GREY = 221, 221, 221


def to_picture(image: Tensor) -> Image.Image:
    """One image (C, h, w) in 0..1. Of more than three channels, the first three are shown."""
    channels = image[[min(index, len(image) - 1) for index in range(3)]]
    return Image.fromarray((channels.clamp(0, 1) * 255).round().to(torch.uint8).permute(1, 2, 0).cpu().numpy())


def save_rows(path: Path, rows: Sequence[tuple[str, Tensor]]) -> None:
    """Write labelled rows of images (n, C, h, w) as one PNG."""
    strips = []
    for label, images in rows:
        scale = _TILE / max(images.shape[2:])
        height, width = (max(1, round(side * max(scale, 1))) for side in images.shape[2:])
        strip = Image.new("RGB", (_LABEL + len(images) * (width + _GAP), height + _GAP), _GREY)
        ImageDraw.Draw(strip).text((_GAP, height // 2), label, "black", anchor="lm", font_size=14)
        for index, image in enumerate(images):
            tile = to_picture(image).resize((width, height), Image.Resampling.NEAREST)
            strip.paste(tile, (_LABEL + index * (width + _GAP), _GAP // 2))
        strips.append(strip)
    sheet = Image.new("RGB", (max(s.width for s in strips), sum(s.height for s in strips)), _GREY)
    for index, strip in enumerate(strips):
        sheet.paste(strip, (0, sum(above.height for above in strips[:index])))
    with atomic(path) as temporary:
        sheet.save(temporary, "PNG")


def is_sheet(path: Path) -> bool:
    """Whether `save_rows` wrote it, by the grey margin above its images."""
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            margin = picture.crop((picture.width // 2, 0, picture.width, _GAP // 2))
            return margin.getcolors() == [(margin.width * margin.height, _GREY)]
    except (OSError, Image.DecompressionBombError):
        return False
