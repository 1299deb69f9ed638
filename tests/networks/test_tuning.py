"""Frozen backbones, adapters, LoRA and zero-shot heads, against the libraries that they come from."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from oodbench.algorithms import Batch
from oodbench.core.errors import UserError
from oodbench.datasets.shared_hparams import PHOTO_HPARAMS, RECIPE_DEFAULTS
from oodbench.networks import frozen, pretraining
from oodbench.networks.backbones import create_backbone, heights
from oodbench.networks.featurizer import batch_norms
from oodbench.networks.outline import outline
from oodbench.networks.prompts import prompts_by_class
from oodbench.networks.weights import needs_quick_gelu
from oodbench.training.models import Blueprint, Classifier, save_model
from tests.networks.tiny_clip import save_clip

DEFAULTS = {name: hparam.default for name, hparam in PHOTO_HPARAMS.items()}
CLASSES = ["guinea_pig", "dog", "alarm_clock"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return save_clip(tmp_path_factory.mktemp("clip"))


def blueprint(backbone, algorithm="ERM", side=16, **hparams):
    values = DEFAULTS | {"backbone": backbone, "pretrained": backbone.startswith("open_clip:"), "lr": 0.01} | hparams
    return Blueprint(algorithm, values, CLASSES, 2, 3, side, "fp32")


def trained(plan, steps=2):
    torch.manual_seed(0)
    algorithm = plan.build(steps)
    for _ in range(steps):
        images = torch.rand(6, 3, plan.image_size, plan.image_size)
        algorithm.update(Batch(images, torch.arange(6) % 3, 2, np.random.default_rng(0)))
    algorithm.modules().eval()
    return algorithm


def test_zero_shot_logits_are_open_clip_s_own(clip):
    import open_clip

    name = clip.replace("open_clip:", "local-dir:")
    model, _, transform = open_clip.create_model_and_transforms(name)
    tokenizer = open_clip.get_tokenizer(name)
    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    images = torch.stack([transform(Image.fromarray(picture)) for picture in pixels])
    templates = ["a photo of a {}.", "a sketch of a {}"]
    texts = open_clip.build_zero_shot_classifier(model.eval(), tokenizer, ["guinea pig", "dog", "clock"], templates)
    expected = model.logit_scale.exp() * model.encode_image(images, normalize=True) @ texts
    shared = {"head_init": "zero_shot", "prompts": "|".join(templates), "class_names": "alarm_clock=clock"}
    for algorithm, tuning, steps in [("ZeroShot", "head", 1), ("ERM", "lora", 0), ("ERM", "full", 0)]:
        ours = trained(blueprint(clip, algorithm, tuning=tuning, **shared), steps)
        logits = ours.infer(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)[1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("classes", [["0", "1"], ["n01440764", "dog"], ["class_1", "class_2"], ["a_b", "A b"]])
def test_classes_that_a_text_tower_cannot_read_need_names(classes):
    with pytest.raises(UserError, match="class_names"):
        prompts_by_class(RECIPE_DEFAULTS, classes)
    named = RECIPE_DEFAULTS | {"class_names": f"{classes[0]}=cat | {classes[1]} = {{x}}"}
    assert prompts_by_class(named, classes) == [["a photo of a cat."], ["a photo of a {x}."]]


@pytest.mark.parametrize("backbone", ["cnn7", "test_efficientnet", "test_vit"])
def test_a_frozen_backbone_equals_the_plain_one_in_evaluation_mode(backbone, monkeypatch):
    def with_statistics(*arguments):
        created = create_backbone(*arguments)
        for norm in batch_norms(created.network):
            for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
                tensor.uniform_(0.5, 1)
        return created

    monkeypatch.setattr(frozen, "create_backbone", with_statistics)
    featurizer = blueprint(backbone, side=48, tuning="head", freeze_bn=False).build().featurizer
    network, mean, std = featurizer.frozen.create()
    images = torch.rand(3, 3, 48, 48)
    expected = network((images - mean) / std)
    torch.testing.assert_close(featurizer.train()(images), expected, atol=1e-4, rtol=1e-4)
    assert (featurizer.frozen.embed(images, bf16=True) - expected).norm() < 0.03 * expected.norm()
    frozen._streamlined.cache_clear()


def test_training_on_embeddings_never_builds_the_backbone(clip, monkeypatch):
    plan = blueprint(clip, tuning="adapter", head_init="zero_shot")
    images = torch.rand(4, 3, 16, 16)
    embeddings = plan.build().featurizer.embed(images)
    frozen._streamlined.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr("open_clip.create_model", None)
        algorithm = plan.build()
        head = algorithm.classifier.weight.clone()
        algorithm.update(Batch(embeddings, torch.arange(4) % 3, 2, np.random.default_rng(0)))
    assert torch.equal(algorithm.classifier.weight, head)
    down, up = (layer.weight for layer in algorithm.featurizer.adapter.children())
    blended = 0.8 * embeddings + 0.2 * ((embeddings @ down.T).relu() @ up.T).relu()
    torch.testing.assert_close(algorithm.infer(images)[1], F.normalize(blended) @ head.T * 12**0.5)


def test_a_checkpoint_leaves_out_a_frozen_backbone_and_notices_another(tmp_path):
    plan, path = blueprint(save_clip(tmp_path / "clip"), tuning="head"), tmp_path / "model.safetensors"
    algorithm, images = trained(plan), torch.rand(2, 3, 16, 16)
    assert algorithm.weights().keys() == {"classifier.weight", "classifier.bias"}
    save_model(path, plan, algorithm)
    (exported := Classifier(path)).standalone()
    for classifier in (Classifier(path), Classifier(path).merged(), exported):
        torch.testing.assert_close(classifier(images), algorithm.infer(images)[1])
    assert "featurizer.backbone.proj" in classifier.algorithm.weights()
    save_clip(tmp_path / "clip", seed=1)
    with pytest.raises(UserError, match="are not those"):
        Classifier(path)


def test_a_checkpoint_from_before_the_recipes_loads(tmp_path):
    values = {name: value for name, value in blueprint("cnn7").hparams.items() if name not in RECIPE_DEFAULTS}
    plan, images = Blueprint("ERM", values, CLASSES, 2, 3, 16, "fp32"), torch.rand(2, 3, 16, 16)
    save_model(tmp_path / "model", plan, algorithm := trained(plan))
    torch.testing.assert_close(Classifier(tmp_path / "model")(images), algorithm.infer(images)[1])


@pytest.mark.parametrize("backbone", ["clip", "test_vit", "cnn7"])
def test_lora_adds_a_low_rank_change_that_merges_into_the_plain_network(backbone, clip, tmp_path):
    plan = blueprint(clip if backbone == "clip" else backbone, side=32, tuning="lora", lora_rank=2)
    weights, images = [], torch.rand(2, 3, 32, 32)
    for steps in (0, 3):
        save_model(tmp_path / "model", plan, algorithm := trained(plan, steps))
        merged = Classifier(tmp_path / "model").merged()
        weights.append(merged.algorithm.weights())
    plain = merged.blueprint.build()
    plain.load_weights(weights[1])
    with plain.evaluating():
        torch.testing.assert_close(plain.infer(images)[1], algorithm.infer(images)[1], atol=1e-4, rtol=1e-4)
    changes = {name: weights[1][name] - old for name, old in weights[0].items() if name.startswith("featurizer")}
    changes = {name: change for name, change in changes.items() if change.any()}
    assert len(changes) == {"clip": 2, "test_vit": 6, "cnn7": 7}[backbone]
    assert {int(torch.linalg.matrix_rank(change.flatten(1), atol=1e-5)) for change in changes.values()} == {2}


def test_quick_gelu_goes_to_exactly_the_weights_that_timm_notes():
    for name in [*timm.list_pretrained("*clip*"), *timm.list_models("*_clip_*", pretrained=False)]:
        notes = str(getattr(timm.models.get_pretrained_cfg(name), "notes", ""))
        assert needs_quick_gelu(name) == ("QuickGELU" in notes and "quickgelu" not in name), name
    with torch.device("meta"):
        network = create_backbone("vit_base_patch32_clip_224.openai", False, 3, 224).network
    assert type(network.blocks[0].mlp.act).__name__ == "QuickGELU"


def test_layer_heights_are_those_of_mae(clip):
    with torch.device("meta"):
        timms = create_backbone("vit_base_patch32_clip_224", False, 3, 224).network
    towers = {
        timms: {"cls_token": 13, "norm_pre.bias": 13, "blocks.0.norm1.bias": 12, "blocks.11.mlp.fc1.bias": 1},
        create_backbone(clip, False, 3, 16).network: {"ln_pre.bias": 3, "transformer.resblocks.1.ln_1.bias": 1},
    }
    for (network, expected), top in zip(towers.items(), ["norm.bias", "proj"], strict=True):
        found = heights(network)
        assert {name: found[network.get_parameter(name)] for name in [*expected, top]} == expected | {top: 0}


def test_an_outline_measures_a_backbone_or_refuses_its_size(clip, tmp_path):
    network = timm.create_model("test_vit", num_classes=0, img_size=32)
    assert outline("test_vit", False, 3, 32, tmp_path)[:2] == (64, sum(p.numel() for p in network.parameters()))
    for name in ("cnn7", "mnist_cnn", "digits_cnn", "resnet18.tv_in1k", "efficientnet_b0.ra_in1k"):
        assert outline(name, False, 3, 32, None).width == blueprint(name, side=32).build().n_features
    for name, side in [("levit_128s", 100), (clip, 18)]:
        with pytest.raises(UserError, match="image_size"):
            outline(name, False, 3, side, tmp_path)


@pytest.mark.parametrize(
    ("backbone", "kind"),
    [
        ("cnn7", "none"),
        ("resnet50.tv_in1k", "ImageNet"),
        ("hf-hub:timm/vit_base_patch16_224.augreg_in21k_ft_in1k", "ImageNet"),
        ("vit_base_patch16_clip_224.openai_ft_in1k", "web-scale"),
        ("resnet50.fb_swsl_ig1b_ft_in1k", "web-scale"),
        ("vit_small_patch14_dinov2.lvd142m", "web-scale"),
        ("open_clip:timm/vit_base_patch32_clip_224.openai", "web-scale"),
        ("local-dir:/models/resnet50.tv_in1k", "unknown"),
    ],
)
def test_the_kind_of_pretraining(backbone, kind):
    assert pretraining(backbone, True).startswith(kind)
    assert pretraining(backbone, False) == "none"


def test_dropout_on_embeddings_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    featurizer = blueprint("cnn7", tuning="head", resnet_dropout=0.2).build().featurizer
    dropped = featurizer(ones := torch.ones(999, 63))
    assert dropped.unique().tolist() == [0, 1.25]
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(featurizer.eval()(ones), ones)
