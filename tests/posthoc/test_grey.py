import numpy as np
import torch
from PIL import Image

from oodbench.posthoc.deploying import logits_for, network_for
from oodbench.posthoc.grey import in_grey
from oodbench.results.choosing import Query, choose
from tests.helpers import run_here, tiny_sweep


def test_grey_is_pillow_s():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
    ours = in_grey(torch.from_numpy(pixels).permute(2, 0, 1)[None].float())[0].permute(1, 2, 0)
    np.testing.assert_allclose(ours, Image.fromarray(pixels).convert("L").convert("RGB"), atol=0.51)


def test_its_head_fits_the_grey_training_images_and_is_exported(images, tmp_path):
    variants = {"grey": {"method": "grey", "with_original": False}, "both": {"method": "grey"}}
    run_here(tiny_sweep(images, tmp_path, test_envs=["c"], posthoc=variants))
    paths = sorted(images.glob("[ab]/*/*"))
    pixels, labels = np.stack([Image.open(path) for path in paths]), [path.parent.name == "dog" for path in paths]
    pictures, logits = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, {}
    for name in variants:
        choice = choose(tmp_path, Query(name))
        logits[name], network = logits_for(choice, pixels), network_for(choice)
        torch.testing.assert_close(network(pictures).detach().cpu(), logits[name], atol=1e-4, rtol=0)
    model = network.models[0]
    torch.testing.assert_close(logits["both"], (logits["grey"] + model(pictures).cpu()) / 2)

    def accuracy(own):
        return np.mean(own.argmax(dim=1).cpu().numpy() == labels)

    assert accuracy(logits["grey"]) > accuracy(model(in_grey(pictures))) + 0.15
