"""The hyperparameters that every algorithm has, with their defaults on photographs and on small images."""

from oodbench.hparams import Hparam, Space, choice, log2_uniform, log10_uniform, with_defaults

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
}

SMALL_IMAGE_HPARAMS: Space = {
    **with_defaults(PHOTO_HPARAMS, backbone="mnist_cnn", pretrained=False, freeze_bn=False, data_augmentation=False),
    "resnet_dropout": Hparam(0.0, maximum=1),
    "lr": Hparam(1e-3, log10_uniform(-4.5, -2.5)),
    "weight_decay": Hparam(0.0),
    "batch_size": Hparam(64, log2_uniform(3, 9), minimum=1),
}
