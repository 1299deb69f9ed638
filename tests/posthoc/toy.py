"""Saved models and pictures whose numbers come from NumPy alone, so that stored outputs outlast torch's versions."""

import json

import numpy as np
import torch

from oodbench.datasets.shared_hparams import PHOTO_HPARAMS
from oodbench.posthoc import METHODS, Images
from oodbench.results.posthoc import Member
from oodbench.training.models import Blueprint, save_model
from tests.helpers import ROOT

DEFAULTS = {name: hparam.default for name, hparam in PHOTO_HPARAMS.items()}
CPU = torch.device("cpu")


def measured(name):
    return json.loads((ROOT / "tests/data/posthoc_outputs.json").read_text())[name]


def built(seed=0, side=16, **hparams):
    """A blueprint and its algorithm, in which whatever can train is random. By default cnn7, frozen and folded."""
    values = DEFAULTS | {"backbone": "cnn7", "pretrained": False} | hparams
    blueprint = Blueprint("ERM", values, ["ant", "bee", "cat"], 2, 3, side, "fp32")
    algorithm = blueprint.build()
    for name, weight in sorted(algorithm.weights().items()):
        # Frozen statistics are the same in every run.
        random = np.random.default_rng([0 if "running_" in name else seed, *name.encode()])
        if weight.is_floating_point() and (values["tuning"] != "lora" or "lora_" in name or "classifier" in name):
            noise = random.standard_normal(weight.shape) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1)
            weight.copy_(torch.from_numpy(noise + (weight.ndim == 1 and name.endswith(("weight", "running_var")))))
    algorithm.modules().eval()
    with torch.no_grad():  # Otherwise one class would win on every picture.
        algorithm.classifier.bias -= algorithm.infer(floats(pictures(8, side)).to(algorithm.task.device))[1].mean(dim=0)
    return blueprint, algorithm


def saved(root, seed=0, **hparams):
    member = Member(f"run{seed}", 0)
    save_model(member.checkpoint(root), *built(seed, **hparams))
    return member


def pictures(count, side=16, seed=0):
    """Noise under a colour of its own, so that a random network tells them apart."""
    random = np.random.default_rng(seed)
    pixels = random.random((count, side, side, 3)) * random.random((count, 1, 1, 3))
    return Images("pictures", (255 * pixels).astype(np.uint8), np.arange(count))


def floats(images):
    return next(images.batches(len(images), CPU))


def applied(name, root, members, images, source=None, **options):
    """A method's logits. Where it is one network, that gives the same."""
    method = METHODS[name](root, members, options)
    (setting,) = method.settings(options)
    method.fits[setting.model_dump_json()] = method.fit(setting, source)
    logits = method.logits(images, setting).cpu()
    if method.sees == "image" and name != "fda":
        network = method.network(setting)
        torch.testing.assert_close(network(floats(images).to(network.device)).cpu(), logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(method.logits(images, setting).cpu(), logits, msg="it kept some state")
    return logits
