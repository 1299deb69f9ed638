"""The hyperparameters that every algorithm has, with their defaults on photographs and on small images."""

from oodbench.hparams import Hparam, Space, choice, log2_uniform, log10_uniform, with_defaults

ADAM_LIKE = (
    *("adam", "adamw", "adamp", "adamax", "nadam", "nadamw", "radam", "radamw", "cadamw", "adabelief", "adopt"),
    *("adoptw", "lamb", "lambw", "laprop", "lion", "mars", "muon", "novograd", "adafactor"),
)
"""The optimisers that have two betas."""
OPTIMIZERS = (
    *ADAM_LIKE,
    *("adadelta", "adan", "adanw", "lars", "madgrad", "rmsprop", "rmsproptf"),
    *("sgd", "momentum", "sgdp", "sgdw"),
)
"""Timm's names. Listing them here lets planning check one without importing timm."""

RECIPE_HPARAMS: Space = {
    "tuning": Hparam("full", options=["full", "head", "adapter", "lora", "lp_ft"]),
    "head_init": Hparam("random", options=["random", "zero_shot"]),
    "prompts": Hparam("a photo of a {}."),
    "class_names": Hparam(""),
    "shared_head": Hparam(False),
    "adapter_reduction": Hparam(4, minimum=1),
    "adapter_ratio": Hparam(0.2, minimum=1e-6, maximum=1),
    "lora_rank": Hparam(8, minimum=1),
    "lora_alpha": Hparam(8.0, minimum=1e-6),
    "probe_steps": Hparam(500, minimum=1),
    "probe_lr": Hparam(1e-3),
    "optimizer": Hparam("adam", options=OPTIMIZERS),
    "lr_schedule": Hparam("constant", options=["constant", "cosine"]),
    "warmup_steps": Hparam(0),
    "layer_decay": Hparam(1.0, minimum=1e-6, maximum=1),
    "grad_clip": Hparam(0.0),
    "label_smoothing": Hparam(0.0, maximum=1),
    "augmentation": Hparam(
        "domainbed", options=["domainbed", "randaugment", "trivialaugment", "autoaugment", "augmix"]
    ),
    "feature_views": Hparam(4, minimum=1),
    "domains_per_step": Hparam(0),
}
"""At their defaults these give DomainBed's training. docs/recipes.md describes them."""
RECIPE_DEFAULTS = {name: hparam.default for name, hparam in RECIPE_HPARAMS.items()}

TUNING_RATES = {
    "head": Hparam(1e-3, log10_uniform(-4, -2)),
    "adapter": Hparam(1e-3, log10_uniform(-4, -2.5)),
    "lora": Hparam(2e-4, log10_uniform(-4.5, -3)),
    "lp_ft": Hparam(1e-5, log10_uniform(-6.5, -4.5)),
}
"""Each takes the place of the dataset's `lr`, which is for training a whole network."""

PHOTO_HPARAMS: Space = {
    "backbone": Hparam("resnet50.tv_in1k"),
    "pretrained": Hparam(True),
    "freeze_bn": Hparam(True),
    "frozen_stages": Hparam(0),
    "nonlinear_classifier": Hparam(False),
    "resnet_dropout": Hparam(0.0, choice(0.0, 0.1, 0.5), maximum=1),
    "data_augmentation": Hparam(True),
    "class_balanced": Hparam(False),
    "lr": Hparam(5e-5, log10_uniform(-5, -3.5)),
    "weight_decay": Hparam(0.0, log10_uniform(-6, -2)),
    "batch_size": Hparam(32, log2_uniform(3, 5.5), minimum=1),
    **RECIPE_HPARAMS,
}

SMALL_IMAGE_HPARAMS: Space = {
    **with_defaults(PHOTO_HPARAMS, backbone="mnist_cnn", pretrained=False, freeze_bn=False, data_augmentation=False),
    "resnet_dropout": Hparam(0.0, maximum=1),
    "lr": Hparam(1e-3, log10_uniform(-4.5, -2.5)),
    "weight_decay": Hparam(0.0),
    "batch_size": Hparam(64, log2_uniform(3, 9), minimum=1),
}
