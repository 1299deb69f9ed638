"""Each method against its authors' outputs, another library, or a calculation by hand."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torchvision.transforms.v2 import functional as transforms

from oodbench.core.errors import UserError
from oodbench.networks.featurizer import batch_norms
from oodbench.posthoc import Images, Source
from oodbench.posthoc.blur import blurred
from oodbench.posthoc.fda import low_amplitudes, with_amplitudes
from oodbench.training.models import Classifier
from tests.networks.tiny_clip import save_clip
from tests.posthoc.toy import applied, built, floats, measured, pictures, saved

pytestmark = pytest.mark.usefixtures("exact_kernels")
IMAGES = pictures(22)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def members(root):
    return [saved(root, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return {"backbone": save_clip(tmp_path_factory.mktemp("clip")), "pretrained": True, "head_init": "zero_shot"}


def own_logits(root, member, images=IMAGES):
    return Classifier(member.checkpoint(root))(images if torch.is_tensor(images) else floats(images)).cpu()


def assert_close(ours, expected, atol=1e-4):
    torch.testing.assert_close(ours, torch.as_tensor(expected).to(ours), rtol=0, atol=atol)


@pytest.mark.parametrize(("filter_k", "theirs"), [(1, 1), (3, 3), (-1, 1000)])
def test_t3a_is_the_authors(root, members, filter_k, theirs):
    logits = applied("t3a", root, members[:1], IMAGES, filter_k=filter_k, batch_size=4)
    assert_close(logits, measured(f"t3a {theirs}"))


@pytest.mark.parametrize(("lr", "steps"), [(0.01, 1), (0.003, 3), (0.0, 1)])
def test_tent_on_folded_batch_norm_is_the_authors_on_plain(root, members, lr, steps):
    logits = applied("tent", root, members[:1], IMAGES, lr=lr, steps=steps, batch_size=8)
    assert_close(logits, measured(f"tent {lr} {steps}"), atol=2e-3)


@pytest.mark.parametrize("tuning", ["full", "head", "lora"])
def test_tent_trains_layer_norm_after_it_predicts(tmp_path, clip, tuning):
    member, twice = saved(tmp_path, **clip, tuning=tuning), Images("twice", IMAGES.pixels, np.tile(np.arange(8), 2))
    first, second = applied("tent", tmp_path, [member], twice, batch_size=8).split(8)
    assert_close(first, own_logits(tmp_path, member)[:8])
    before, after = (torch.distributions.Categorical(logits=own).entropy().mean() for own in (first, second))
    assert after < before


@pytest.mark.parametrize("tuning", ["full", "head"])
def test_adabn_in_one_batch_is_batch_norm_in_training_mode(tmp_path, tuning):
    member, images = saved(tmp_path, tuning=tuning), pictures(256, seed=1)
    model = Classifier(member.checkpoint(tmp_path)).merged()
    for norm in batch_norms(model.algorithm.featurizer):
        norm.train()
    expected = model.algorithm.infer(floats(images).to(model.device))[1]
    # The stored variance is the unbiased one, which differs by 1/255 on the last layer's 1 x 1 maps.
    assert_close(applied("adabn", tmp_path, [member], images, batch_size=256), expected.detach(), atol=0.03)
    assert (expected.cpu() - own_logits(tmp_path, member, images)).abs().max() > 0.5


@pytest.mark.parametrize("name", ["adabn", "tent"])
def test_a_last_lone_image_joins_the_batch_before_it(root, members, name):
    whole = applied(name, root, members[:1], IMAGES, batch_size=22)
    assert_close(applied(name, root, members[:1], IMAGES, batch_size=21), whole)
    with pytest.raises(UserError, match="two or more images"):
        applied(name, root, members[:1], pictures(1))


def test_views_average_the_probabilities_of_torchvision_s_ten_crops(root, members):
    batch = floats(IMAGES)
    crops = [transforms.resize(crop, [16, 16]) for crop in transforms.ten_crop(batch, [14, 14])]
    for options, views in [({}, [batch, transforms.hflip(batch)]), ({"crops": True}, crops)]:
        expected = torch.stack([own_logits(root, members[0], view).softmax(dim=1) for view in views]).mean(dim=0)
        assert_close(applied("views", root, members[:1], IMAGES, **options).exp(), expected, atol=1e-5)


@pytest.mark.parametrize("sigma", [0.0, 0.7, 5.0])
def test_blur_is_scipy_s(root, members, sigma):
    expected = torch.from_numpy(gaussian_filter(floats(IMAGES).numpy(), (0, 0, sigma, sigma), mode="nearest"))
    if sigma:
        assert_close(blurred(sigma, floats(IMAGES)), expected, atol=1e-6)
    assert_close(applied("blur", root, members[:1], IMAGES, sigma=sigma), own_logits(root, members[0], expected))


@pytest.mark.parametrize(("side", "beta"), [(6, 0.2), (5, 0.45), (4, 0.0)])
def test_fda_is_the_authors(side, beta):
    image, reference = floats(pictures(2, side))[:, None, :1]
    assert_close(with_amplitudes(image, low_amplitudes(reference, beta))[0], measured(f"fda {side} {beta}"))


def test_fda_at_beta_0_gives_each_image_a_source_s_mean_colour(root, members):
    source, batch = Source([reference := pictures(1, seed=5)], [], None, None), floats(IMAGES)
    recoloured = (batch - batch.mean((2, 3), keepdim=True) + floats(reference).mean((2, 3), keepdim=True)).clamp(0, 1)
    assert_close(applied("fda", root, members[:1], IMAGES, source, beta=0.0), own_logits(root, members[0], recoloured))


def test_fda_treats_each_image_on_its_own(root, members):
    source, some = Source([pictures(9, seed=5)], [], None, None), np.array([7, 2, 11])
    together = applied("fda", root, members[:1], IMAGES, source, beta=0.1)
    assert_close(
        applied("fda", root, members[:1], Images("some", IMAGES.pixels, some), source, beta=0.1), together[some]
    )


def test_an_ensemble_averages_its_best_runs_logits(root, members):
    first, second, third = (own_logits(root, member) for member in members)
    assert_close(applied("ensemble", root, members, IMAGES), (first + second + third) / 3)
    assert_close(applied("ensemble", root, members, IMAGES, size=2), (first + second) / 2)


def test_the_uniform_soup_is_the_authors(root, members):
    assert_close(applied("diwa", root, members, IMAGES)[:4], measured("diwa"))


def test_the_restricted_soup_keeps_a_run_unless_validation_drops(tmp_path):
    """On one frozen backbone, the mean of linear heads gives the mean of their logits."""
    members = [saved(tmp_path, seed, tuning="head") for seed in range(4)]
    logits, asked, scores = [own_logits(tmp_path, member) for member in members], [], iter([0.7, 0.6, 0.7, 0.8])

    def score(logits_of):
        asked.append(logits_of(IMAGES))
        return next(scores)

    source = Source([], [], score, lambda member: members.index(member))
    soup = applied("diwa", tmp_path, members, IMAGES, source, soup="restricted")
    for ours, runs in zip([*asked, soup], [[3], [3, 2], [3, 1], [3, 1, 0], [3, 1, 0]], strict=True):
        assert_close(ours, sum(logits[run] for run in runs) / len(runs))


def test_a_soup_of_loras_averages_their_products(tmp_path, clip):
    members = [saved(tmp_path, seed, **clip, tuning="lora") for seed in range(2)]
    first, second = (Classifier(member.checkpoint(tmp_path)).merged() for member in members)
    theirs = second.algorithm.weights()
    first.algorithm.load_weights({name: (own + theirs[name]) / 2 for name, own in first.algorithm.weights().items()})
    assert_close(applied("diwa", tmp_path, members, IMAGES), first(floats(IMAGES)))


@pytest.mark.parametrize("tuning", ["full", "head", "lora"])
def test_wise_ft_runs_from_the_zero_shot_model_to_the_trained_one(tmp_path, clip, tuning):
    member, (blueprint, _) = saved(tmp_path, **clip, tuning=tuning), built(**clip, tuning="head")
    zero_shot, trained = blueprint.build(), own_logits(tmp_path, member)
    start = zero_shot.infer(floats(IMAGES).to(zero_shot.task.device))[1].detach().cpu()
    assert (start - trained).abs().max() > 0.5
    for alpha in [0.0, 1.0, *[0.3] * (tuning == "head")]:
        assert_close(applied("wise_ft", tmp_path, [member], IMAGES, alpha=alpha), start.lerp(trained, alpha))
