"""DomainBed's augmentation, with each image's own random settings, applied to a whole batch on its device.

It equals torchvision's RandomResizedCrop(scale=(0.7, 1)), RandomHorizontalFlip,
ColorJitter(0.3, 0.3, 0.3, 0.3) and RandomGrayscale in distribution. One of torchvision's policies may take
the place of the last two.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oodbench.core.hashing import seed_hash
from oodbench.datasets.base import Domain

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
JITTER = 0.3
GREY_PROBABILITY = 0.1
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
POLICIES = {
    "randaugment": "RandAugment",
    "trivialaugment": "TrivialAugmentWide",
    "augmix": "AugMix",
    "autoaugment": "AutoAugment",
}
_CROP_ATTEMPTS = 10
_LUMA = (0.299, 0.587, 0.114)


class Augmentation(NamedTuple):
    """One row per image."""

    box: np.ndarray
    """Left, top, width and height, as fractions of the image."""
    flip: np.ndarray
    order: np.ndarray
    """The order of the four colour operations."""
    amounts: np.ndarray
    """Brightness, contrast and saturation factors, and the hue shift in turns."""
    grey: np.ndarray


def draw(sizes: np.ndarray, random: np.random.Generator) -> Augmentation:
    """Settings for images of these original widths and heights."""
    n = len(sizes)
    return Augmentation(
        box=_draw_boxes(sizes.astype(np.int64), random),
        flip=random.random(n) < 0.5,
        order=random.permuted(np.tile(np.arange(4), (n, 1)), axis=1),
        amounts=random.uniform(-JITTER, JITTER, (n, 4)) + np.array([1, 1, 1, 0]),
        grey=random.random(n) < GREY_PROBABILITY,
    )


def of_view(domain: Domain, indices: np.ndarray, view: int) -> Augmentation:
    """Settings that depend on the image and the view's number alone, so that every run agrees on them."""
    seed = seed_hash(domain.fingerprint, view)
    return joined([draw(domain.sizes[[index]], np.random.default_rng([seed, index])) for index in indices])


def joined(parts: Sequence[Augmentation]) -> Augmentation:
    return Augmentation(*map(np.concatenate, zip(*parts, strict=True)))


def _draw_boxes(sizes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    attempts = (len(sizes), _CROP_ATTEMPTS)
    area = sizes.prod(axis=1, keepdims=True) * random.uniform(*CROP_AREA, attempts)
    ratio = np.exp(random.uniform(np.log(CROP_RATIO[0]), np.log(CROP_RATIO[1]), attempts))
    tried = np.sqrt(np.stack([area * ratio, area / ratio], axis=2)).round()
    fits = ((tried > 0) & (tried <= sizes[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    # When no attempt fits, take the largest central crop of an allowed ratio.
    central = np.minimum(sizes, (sizes[:, ::-1] * [CROP_RATIO[1], 1 / CROP_RATIO[0]]).round())
    extent = np.where(found, tried[np.arange(len(sizes)), fits.argmax(axis=1)], central).astype(np.int64)
    corner = np.where(found, random.integers(sizes - extent + 1), (sizes - extent) // 2)
    return np.hstack([corner / sizes, extent / sizes])


def apply(images: Tensor, settings: Augmentation, side: int, policy: str = "domainbed") -> Tensor:
    """Uint8 [n, height, width, channels] to floats in [0, 1], [n, channels, side, side]."""
    if policy != "domainbed":
        return _follow_policy(_crop(images, settings, side), settings, policy)
    # On a CPU, a few images at a time stay in its cache through all the passes.
    chunk = len(images) if images.is_cuda else max(1, 200_000 // side**2)
    parts = []
    for start in range(0, len(images), chunk):
        rows = slice(start, start + chunk)
        part = Augmentation(*(field[rows] for field in settings))
        cropped = _crop(images[rows], part, side)
        parts.append(_jitter(cropped, part) if cropped.shape[1] == 3 else cropped)
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _follow_policy(images: Tensor, settings: Augmentation, policy: str) -> Tensor:
    from torchvision.transforms import v2

    transform = getattr(v2, POLICIES[policy])(interpolation=v2.InterpolationMode.BILINEAR)
    pixels = images.mul_(255).round_().byte()
    # A policy draws from torch's generator. The bits of an image's unused colour settings seed it.
    with torch.random.fork_rng(devices=[]):
        for image, seed in zip(pixels, settings.amounts[:, 0].view(np.int64).tolist(), strict=True):
            torch.default_generator.manual_seed(seed)
            planes = image if len(image) == 3 else image[:, None]  # Torchvision takes three channels or one.
            planes.copy_(transform(planes))
    return pixels.float().div_(255)


def _on_device_of(values: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(values.astype(np.float32) if values.dtype.kind in "fb" else values)
    return tensor.to(like.device, non_blocking=like.is_cuda)


def _crop(images: Tensor, settings: Augmentation, side: int) -> Tensor:
    """Plain bilinear sampling. The cached images are at most 8/7 of the output, so nothing aliases."""
    corner, extent = settings.box[:, :2], settings.box[:, 2:]
    mirrored = extent * np.stack([1 - 2 * settings.flip, np.ones(len(extent))], axis=1)
    centre, scale = _on_device_of(np.stack([2 * corner + extent - 1, mirrored]), images)[..., None]
    steps = (2 * torch.arange(side, device=images.device) + 1) / side - 1
    across, down = (centre + scale * steps).unbind(dim=1)
    grid = torch.view_as_real(torch.complex(across[:, None], down[:, :, None]))
    sampled = F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
    return sampled.div_(255)


def _luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def _jitter(images: Tensor, settings: Augmentation) -> Tensor:
    for operation in settings.order.T:
        amount = settings.amounts[np.arange(len(operation)), operation]
        # Brightness, contrast and saturation blend the image with black, its mean grey and its grey.
        keep = np.where(operation == HUE, 1, amount)
        shares = np.stack([keep, (1 - keep) * (operation == CONTRAST), (1 - keep) * (operation == SATURATION)])
        own, of_mean, of_grey = _on_device_of(shares, images)[:, :, None, None, None]
        grey = _luma(images)
        other = torch.addcmul(grey.mean(dim=(2, 3), keepdim=True) * of_mean, grey, of_grey)
        images = images.mul_(own).add_(other).clamp_(0, 1)
        if len(turned := np.flatnonzero(operation == HUE)):
            rows = _on_device_of(turned, images)
            images.index_copy_(0, rows, _shift_hue(images.index_select(0, rows), _on_device_of(amount[turned], images)))
    if settings.grey.any():
        images = images.lerp_(_luma(images), _on_device_of(settings.grey, images)[:, None, None, None])
    return images


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Hue is counted in sixths of a turn from red, which puts green at 2 and blue at 4."""
    red, green, blue = images.split(1, dim=1)
    high = torch.maximum(torch.maximum(red, green), blue)
    low = torch.minimum(torch.minimum(red, green), blue)
    chroma = high - low
    hue = (green + blue).sub_(red).sub_(low).div_(chroma.clamp(min=1e-12)).add_(1).copysign_(green - blue)
    primaries = torch.arange(0, 6, 2, device=images.device)[:, None, None]
    away = hue + (6 * turns[:, None, None, None] - primaries)
    away = away.sub_((away / 6).round_(), alpha=6).abs_()
    return torch.addcmul(high, away.sub_(1).clamp_(0, 1), chroma, value=-1)
