"""The corruptions against ImageNet-C's definitions, worked by hand."""

import io

import numpy as np
import pytest
from PIL import Image

from oodbench.core.errors import UserError
from oodbench.datasets.corruptions import Corrupted, Corruption

GREY = np.full((96, 96, 3), 128, np.uint8)
NOISE = np.random.default_rng(0).integers(256, size=(5, 16, 16, 3), dtype=np.uint8)
KINDS = ["gaussian_noise", "impulse_noise", "gaussian_blur", "jpeg_compression", "contrast"]


def by_severity(kind, pixels):
    return [Corruption(kind=kind, severity=severity).apply(pixels) for severity in range(1, 6)]


def test_gaussian_noise_has_its_deviations():
    # The median distance is 0.6745 deviations, and clipping leaves it alone.
    deviations = [np.median(abs(own - 128.0)) / 0.6745 / 255 for own in by_severity("gaussian_noise", GREY)]
    assert deviations == pytest.approx([0.08, 0.12, 0.18, 0.26, 0.38], rel=0.04)


def test_impulse_noise_turns_its_share_of_values_dark_or_bright():
    for own, share in zip(by_severity("impulse_noise", GREY), [0.03, 0.06, 0.09, 0.17, 0.27], strict=True):
        shares = [(own == value).mean() for value in (0, 255, 128)]
        assert shares == pytest.approx([share / 2, share / 2, 1 - share], abs=0.006)


def test_blur_spreads_an_edge_by_its_sigma_within_each_channel():
    from scipy.stats import norm

    edge = np.zeros((4, 64, 3), np.uint8)
    edge[:, 32:, 0] = 255
    for own, sigma in zip(by_severity("gaussian_blur", edge), [1, 2, 3, 4, 6], strict=True):
        assert own[0, :, 0] == pytest.approx(255 * norm.cdf(np.arange(64), 31.5, sigma), abs=3)
        assert not own[:, :, 1:].any()


def test_jpeg_has_its_qualities():
    for own, quality in zip(by_severity("jpeg_compression", NOISE[0]), [25, 18, 15, 10, 7], strict=True):
        Image.fromarray(NOISE[0]).save(file := io.BytesIO(), "JPEG", quality=quality)
        assert np.array_equal(own, Image.open(file))


def test_contrast_shrinks_each_channel_towards_its_own_mean():
    pixels = np.array([[[0, 50, 7], [200, 250, 7]]], np.uint8)
    for own, half in zip(by_severity("contrast", pixels), [40, 30, 20, 10, 5], strict=True):
        assert own.tolist() == [[[100 - half, 150 - half, 7], [100 + half, 150 + half, 7]]]


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_an_image_is_corrupted_alike_in_any_company_and_its_original_stays(kind, channels):
    clean = NOISE[..., :channels].copy()
    images = Corrupted(clean, Corruption(kind=kind, severity=3))
    together = images[np.arange(5)]
    assert (together.shape, together.dtype) == (clean.shape, np.uint8)
    assert np.array_equal(images[np.array([3, 1])], together[[3, 1]])
    assert np.array_equal(clean, NOISE[..., :channels]) and not np.array_equal(together, clean)


def test_two_images_get_different_noise():
    other = GREY.copy()
    other[0, 0, 0] += 1
    assert (by_severity("gaussian_noise", GREY)[0] != by_severity("gaussian_noise", other)[0]).mean() > 0.9


@pytest.mark.parametrize(
    ("values", "message"),
    [({"kind": "blur", "severity": 1}, "gaussian_blur"), ({"kind": "contrast", "severity": 6}, "severity")],
)
def test_a_wrong_kind_or_severity_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        Corruption.parse(values)
