import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

from oodbench.datasets.builtin.cdsprites import FACTORS, SPLIT_FILE, SPRITES_FILE, render
from oodbench.datasets.builtin.mnist import read_mnist
from oodbench.jobs import read_sweep
from oodbench.reports import Report
from tests.helpers import SHARED_DATA, dataset, needs_shared_data, run_here


def colours(domain):
    return [tuple(domain.read(image).max(axis=(0, 1))) for image in range(len(domain))]


@pytest.mark.parametrize(("shape", "area"), [(0, 19.2**2), (1, np.pi * 12.8 * 7.2)])
def test_sprites_have_dsprites_geometry(shape, area):
    for scale, factor in [(0, 0.5), (5, 1.0)]:
        masks = [render(np.ravel_multi_index((shape, scale, turn, 31, 0), FACTORS)) for turn in range(40)]
        assert np.mean([mask.sum() for mask in masks]) == pytest.approx(area * factor**2, rel=0.03)
        assert np.argwhere(masks[7]).mean(axis=0) + 0.5 == pytest.approx([16, 48], abs=0.3)


def test_colour_gives_the_shape_away_in_training_only():
    contents = dataset("CdSprites-5", images_per_domain=400).load(0)
    shape_of = {}
    for domain in contents.domains[:5]:
        pairs = set(zip(colours(domain), domain.labels, strict=True))
        assert len(pairs) == 2
        shape_of.update(pairs)
    for domain in contents.domains[5:]:
        assert set(colours(domain)) == set(shape_of)
        assert np.mean([shape_of[colour] for colour in colours(domain)] == domain.labels) == pytest.approx(
            0.5, abs=0.08
        )
    assert contents.origin == "generated"


def test_the_trial_seed_draws_the_palette():
    first, again, second = (dataset("CdSprites-10", images_per_domain=10).load(trial) for trial in (0, 0, 1))
    assert len(first.domains) == 12
    assert colours(first.domains[0]) == colours(again.domains[0])
    assert not set(colours(first.domains[0])) & set(colours(second.domains[0]))
    assert first.fingerprint == second.fingerprint
    assert first.domains[0].fingerprint != second.domains[0].fingerprint


def test_the_fish_authors_files_are_used_when_present(tmp_path):
    folder = tmp_path / "cdsprites"
    folder.mkdir()
    palette = torch.arange(1, 31).view(5, 2, 3, 1, 1) / 255
    torch.save(palette, folder / "colors_5.pt")
    coloured = dataset("CdSprites-5", tmp_path, images_per_domain=20).load(0)
    assert coloured.origin == "generated in the Fish authors' colours"
    assert set(colours(coloured.domains[1])) == {(7, 8, 9), (10, 11, 12)}

    shapes = np.arange(210) % 3
    masks = np.zeros((210, 64, 64), np.uint8)
    masks.reshape(210, -1)[np.arange(210), np.arange(210)] = 1
    np.savez(folder / SPRITES_FILE, imgs=masks, latents_classes=np.stack([0 * shapes, shapes], axis=1))
    order = np.flatnonzero(shapes < 2)[::-1].copy()
    torch.save(torch.tensor(order), folder / SPLIT_FILE)
    contents = dataset("CdSprites-5", tmp_path).load(0)
    assert (contents.origin, contents.differences) == ("the Fish authors' files", [])
    assert contents.domains[1].labels.tolist() == shapes[order[20:40]].tolist()
    assert contents.domains[1].read(0)[:, :, 0].argmax() == order[20]


@needs_shared_data
def test_colored_mnist_has_its_flip_rates():
    contents = dataset("ColoredMNIST", SHARED_DATA).load(0)
    for domain, rate in zip(contents.domains, (0.1, 0.2, 0.9), strict=True):
        assert np.mean(np.argmax(colours(domain), axis=1) != domain.labels) == pytest.approx(rate, abs=0.025)
    assert contents.differences == ["built from 10,000 digits, not all 70,000"]


@needs_shared_data
def test_rotated_mnist_turns_digits_as_torchvision_does():
    domain = dataset("RotatedMNIST", SHARED_DATA).load(0).domains[3]
    images, digits = read_mnist(SHARED_DATA)["t10k"]
    same_digit = images[digits == domain.labels[0]]
    turned = {
        np.asarray(rotate(Image.fromarray(image), 45, InterpolationMode.BILINEAR)).tobytes() for image in same_digit
    }
    assert domain.read(0).tobytes() in turned


@needs_shared_data
@pytest.mark.parametrize(
    ("name", "target", "low", "high"), [("ColoredMNIST", "-90%", 5, 15), ("RotatedMNIST", "30", 40, 100)]
)
def test_erm_collapses_on_flipped_colours_and_learns_rotated_digits(name, target, low, high, tmp_path):
    limits = {"max_test_images": 500, "max_validation_images": 64, "n_hparams": 1, "n_trials": 1}
    hparams = {"batch_size": 16, "backbone": "cnn7", "lr": 3e-3}
    sweep = read_sweep(
        datasets=[name],
        data_dir=str(SHARED_DATA),
        output_dir=str(tmp_path),
        test_envs=[target],
        steps=61,
        hparams=hparams,
        **limits,
    )
    run_here(sweep)
    assert low < Report(tmp_path, ["validation"]).cells()[0]["mean"] < high
