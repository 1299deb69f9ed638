import math

import numpy as np
import pytest
import torch
from torch import nn

from oodbench.core.errors import UserError
from oodbench.dsi import DSI


def confidence_of(name, members):
    """From a list of one image's logits, in plain arithmetic."""

    def softmax(logits):
        return np.exp(logits) / np.exp(logits).sum()

    p = softmax(np.mean(members, axis=0))
    if name == "kl_uniform":
        return sum(share * math.log(share * len(p)) for share in p) / math.log(len(p))
    return (p if name == "max_prob" else np.mean([softmax(logits) for logits in members], axis=0)).max()


def algorithm_1(x, f, models, start_times, threshold, confidence, members, fallback):
    h0 = f(x[None])[0].numpy()
    if confidence_of(confidence, [h0]) > threshold:
        return h0, 0
    for level, start_time in enumerate(start_times, start=1):
        ensemble = [h0] if "original" in members else []
        for name, g in models.items():
            if name in members or "sources" in members:
                ensemble.append(f(g(x[None], start_time))[0].numpy())
        h = np.mean(ensemble, axis=0)
        if confidence_of(confidence, ensemble) > threshold:
            return h, level
    return h if fallback == "last" else h0, len(start_times)


class Counting:
    def __init__(self, phase):
        self.phase, self.images = phase, 0

    def __call__(self, images, start_time):
        self.images += len(images)
        return images + 4 * start_time * torch.sin(3 * images + self.phase)


def parts(seed=0):
    torch.manual_seed(seed)
    weights = torch.randn(5, 4, dtype=torch.float64)
    return (
        torch.randn(60, 5, dtype=torch.float64),
        lambda x: x @ weights,
        {name: Counting(n) for n, name in enumerate("abc")},
    )


@pytest.mark.parametrize("seed", range(36))
def test_the_cascade_is_algorithm_1_for_each_image(seed):
    random = np.random.default_rng(seed)
    setting = {
        "start_times": sorted(random.uniform(0.05, 1, random.integers(1, 5)).tolist()),
        "threshold": [0.6, 0.8, 0.95, 1.0][random.integers(4)],
        "confidence": ["max_prob", "kl_uniform", "likelihood"][seed % 3],
        "members": [["original", "sources"], ["sources"], ["original", "b"], ["a", "c"]][seed % 4],
        "fallback": ["last", "original"][random.integers(2)],
    }
    images, classifier, models = parts(seed)
    prediction = DSI(classifier, models, **setting)(images)
    logits, levels = zip(*(algorithm_1(image, classifier, models, **setting) for image in images), strict=True)
    np.testing.assert_allclose(prediction.logits, logits, atol=1e-12)
    assert prediction.levels.tolist() == list(levels)


@pytest.mark.parametrize("confidence", ["max_prob", "kl_uniform", "likelihood"])
def test_k_0_is_the_base_method_and_calls_no_denoiser(confidence):
    images, classifier, models = parts()
    images[0] = 0
    assert torch.equal(DSI(classifier, models, threshold=0, confidence=confidence)(images).logits, classifier(images))
    assert [model.images for model in models.values()] == [0, 0, 0]


def test_k_1_transfers_even_a_certain_image_and_only_once():
    images, classifier, models = parts()
    prediction = DSI(classifier, list(models.values()), threshold=1)(1000 * images)
    assert [model.images for model in models.values()] == [60, 60, 60]
    torch.testing.assert_close(prediction.transferred["source1"], models["b"](1000 * images, 0.6))


def test_only_unconfident_images_go_on():
    images, classifier, models = parts()
    levels = DSI(classifier, models, threshold=0.8)(images).levels
    assert set(levels.tolist()) == {0, 1, 2, 3}
    assert models["a"].images == levels.sum()


def test_a_module_in_training_mode_is_evaluated_and_left_as_it_was():
    images, _, models = parts()
    network = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout()).double()
    logits = DSI(network, models)(images).logits
    assert network[2].training
    assert network[1].num_batches_tracked == 0
    assert torch.equal(logits, DSI(network.eval(), models)(images).logits)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"treshold": 0.5}, "did you mean 'threshold'"),
        ({"start_times": (0.4, 0.2)}, "should rise"),
        ({"members": ["orignal"]}, "did you mean 'original'"),
    ],
)
def test_bad_settings(setting, message):
    with pytest.raises(UserError, match=message):
        DSI(*parts()[1:], **setting)
