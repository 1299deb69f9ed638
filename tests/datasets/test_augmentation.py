"""The batched augmentation against torchvision: its operations, and the distribution of its settings."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2 as T
import torchvision.transforms.v2.functional as TF
from scipy.stats import ks_2samp

from oodbench.datasets import augmentation

OPERATIONS = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]


def smooth_images(count, side):
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return (TF.resize(coarse, [side, side]) * 255).round().byte()


def test_each_image_gets_torchvision_s_result_for_its_settings():
    images = smooth_images(200, 57)
    images[0] = 77
    settings = augmentation.draw(np.full((200, 2), 57), np.random.default_rng(0))
    results = augmentation.apply(images.permute(0, 2, 3, 1).contiguous(), settings, 56)
    for image, result, box, flip, order, amounts, grey in zip(images, results, *settings, strict=True):
        left, top, width, height = (box * 57).round().astype(int).tolist()
        expected = TF.resized_crop(image / 255, top, left, height, width, [56, 56])
        expected = TF.hflip(expected) if flip else expected
        for operation in order:
            expected = OPERATIONS[operation](expected, amounts[operation])
        expected = TF.rgb_to_grayscale(expected, 3) if grey else expected
        # At its rim a crop is blended with the pixels beyond, where torchvision repeats the last one.
        torch.testing.assert_close(result[:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1], atol=0.005, rtol=0)
        torch.testing.assert_close(result, expected, atol=0.04, rtol=0)


@pytest.mark.parametrize("size", [(227, 227), (500, 333), (120, 640)])
def test_crops_have_torchvision_s_distribution(size):
    torch.manual_seed(0)
    crop, image = T.RandomResizedCrop(224, scale=(0.7, 1.0)), torch.empty(1, size[1], size[0])
    drawn = [crop.make_params([image]) for _ in range(2000)]
    theirs = np.array([[params[key] for key in ("left", "top", "width", "height")] for params in drawn])
    ours = (augmentation.draw(np.tile(size, (2000, 1)), np.random.default_rng(0)).box * np.tile(size, 2)).round()
    assert ks_2samp(ours, theirs).pvalue.min() > 0.001


def test_whole_outputs_have_torchvision_s_distribution():
    torch.manual_seed(0)
    image = smooth_images(1, 32)
    steps = [
        T.RandomResizedCrop(28, scale=(0.7, 1.0)),
        T.RandomHorizontalFlip(),
        T.ColorJitter(0.3, 0.3, 0.3, 0.3),
        T.RandomGrayscale(),
    ]
    theirs = torch.stack([T.Compose(steps)(image[0] / 255) for _ in range(1500)])
    settings = augmentation.draw(np.full((1500, 2), 32), np.random.default_rng(0))
    ours = augmentation.apply(image.permute(0, 2, 3, 1).expand(1500, -1, -1, -1), settings, 28)

    def statistics(batch):
        colourfulness = batch.std(dim=1).mean(dim=(1, 2))[:, None].round(decimals=4)
        return torch.cat([batch.mean(dim=(2, 3)), batch.std(dim=(2, 3)), batch[:, :, 5, 3], colourfulness], dim=1)

    assert ks_2samp(statistics(ours), statistics(theirs)).pvalue.min() > 0.001


@pytest.mark.parametrize("policy", augmentation.POLICIES)
@pytest.mark.parametrize("channels", [2, 3])
def test_a_policy_depends_on_each_image_s_settings_alone(policy, channels):
    images = smooth_images(1, 20)[:, :channels].permute(0, 2, 3, 1).repeat(8, 1, 1, 1)
    settings = augmentation.draw(np.full((8, 2), 20), np.random.default_rng(0))
    settings = settings._replace(box=np.tile([0.0, 0, 1, 1], (8, 1)), flip=np.zeros(8, bool))
    state = torch.get_rng_state()
    results = augmentation.apply(images, settings, 20, policy)
    assert torch.equal(state, torch.get_rng_state())
    assert len(results.unique(dim=0)) > 4
    later = augmentation.Augmentation(*(field[5:] for field in settings))
    assert torch.equal(augmentation.apply(images[5:], later, 20, policy), results[5:])
