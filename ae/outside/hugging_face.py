"""A Hugging Face vision model, with the preprocessing that its repository describes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ...data.errors import LatentpilotError, import_extra
from ...data.spec import FrameSpec
from ..preprocess import plain_spec
from .module import ModuleNetwork, Photo, adopt

PREFIX = "hf:"
# From this size up, a processor with a `crop_pct` squeezes the whole image instead of cropping it.
_SQUEEZED = 384
# In grey levels. A processor's backends differ by less, and a shift of one pixel costs far more.
_MOST_ERROR = 1.0


class _Summary(nn.Module):
    """The model's pooled output or, if its checkpoint has no weights for the pooler, its class token."""

    def __init__(self, model: nn.Module, pooled: bool) -> None:
        super().__init__()
        self.model, self._pooled = model, pooled

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images)
        return output.pooler_output if self._pooled else output.last_hidden_state[:, 0]


def read_hugging_face(name: str) -> tuple[FrameSpec, ModuleNetwork]:
    """`name` is "hf:" and then a repository or a folder. Its weights must be safetensors; its code is never run."""
    transformers: Any = import_extra("transformers", "hf", name)
    source = name.removeprefix(PREFIX)
    try:
        with _quiet(transformers.logging), torch.random.fork_rng([]):
            processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            photo = _photo(processor, name)
            model, report = transformers.AutoModel.from_pretrained(
                source,
                trust_remote_code=False,
                use_safetensors=True,
                dtype=torch.float32,
                # A repository's own choice could name a kernel to download.
                attn_implementation="eager",
                output_loading_info=True,
            )
    except LatentpilotError:
        raise
    except Exception as error:  # The hub, safetensors and each model have errors of their own.
        reason = " ".join(str(error).split())[:300]
        raise LatentpilotError(
            f"{name} cannot be loaded. It must be a vision model of the transformers library, with safetensors weights "
            f"and no code of its own. ({reason})"
        ) from error
    if lacking := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise LatentpilotError(f"{name} has no weights for {lacking[0]}, so its features would be random.")
    spec = plain_spec((*photo.crop, 3), "HWC", "uint8")
    return spec, adopt(_Summary(getattr(model, "vision_model", model), not report["missing_keys"]), spec, name, photo)


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """What it would report on loading, missing weights, is checked here."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _photo(processor: Any, name: str) -> Photo:
    """Read a processor's steps as data, and accept them only if they give what the processor itself does."""
    picture = np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8)
    try:
        photo = msgspec.convert(_steps(processor.to_dict()), Photo)
        theirs = processor(images=Image.fromarray(picture), return_tensors="pt")["pixel_values"]
        ours = photo.apply(torch.from_numpy(picture).permute(2, 0, 1)[None] / 255)
        if ours.shape == theirs.shape and (ours - theirs).abs().mean() * 255 * max(photo.std) < _MOST_ERROR:
            return photo
    except (LookupError, TypeError, ValueError):
        pass
    raise LatentpilotError(
        f"{name} prepares images with {type(processor).__name__}, which does more than resize, crop the centre and "
        "normalise. Put its steps and the model in a torch module, and give that to latentpilot.ae.module_encoder."
    )


def _steps(config: dict[str, Any]) -> dict[str, Any]:
    size = config["size"]
    shorter = size.get("shortest_edge")
    resize = crop = [shorter] if shorter else [size["height"], size["width"]]
    if shorter and config.get("crop_pct"):
        crop = [shorter, shorter]
        resize = crop if shorter >= _SQUEEZED else [int(shorter / config["crop_pct"])]
    elif config.get("do_center_crop"):
        crop = config["crop_size"]["height"], config["crop_size"]["width"]
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else ([0] * 3, [1] * 3)
    return {"resize": resize, "resample": int(config["resample"]), "crop": crop, "mean": mean, "std": std}
