import pytest
import torch

from latentpilot.ae.training.corrupt import CORRUPTIONS, Corrupt, warp


@pytest.mark.parametrize("change", [corruption for corruption, _, _ in CORRUPTIONS] + [warp])
@pytest.mark.parametrize("shape", [(3, 24, 40), (1, 17, 17)])
def test_each_image_of_a_batch_is_changed_in_its_own_way(change, shape):
    torch.manual_seed(0)
    images = torch.rand(1, *shape).repeat(6, 1, 1, 1)
    original, changed = images.clone(), change(images)
    assert changed.shape == images.shape
    assert torch.equal(images, original)
    assert len(changed.flatten(1).unique(dim=0)) == 6


def test_light_touches_only_colour_channels():
    torch.manual_seed(0)
    changed = Corrupt(["colour"] * 3 + ["depth"], 1.0)(torch.full((200, 4, 32, 32), 0.5))
    shift = (changed.flatten(2).median(2).values - 0.5).abs().amax(0)
    assert shift[:3].min() > 0.2
    assert shift[3] < 0.02


def test_strength_zero_changes_nothing():
    images = torch.rand(8, 3, 16, 16)
    assert torch.equal(Corrupt(["colour"] * 3, 0.0)(images), images)
