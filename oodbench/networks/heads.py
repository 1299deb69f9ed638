"""Fully connected networks on top of the features."""

from itertools import pairwise

from oodbench.core.deferred import nn
from oodbench.hparams import Hparams


def mlp(widths: list[int], dropout: float = 0.0, leak: float = 0.0) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.Sequential(nn.Dropout(dropout), nn.LeakyReLU(leak))]
    return nn.Sequential(*layers[:-1])


def classifier(n_features: int, n_classes: int, nonlinear: bool) -> nn.Module:
    if nonlinear:
        return mlp([n_features, n_features // 2, n_features // 4, n_classes])
    return nn.Linear(n_features, n_classes)


def discriminator(n_features: int, n_domains: int, hparams: Hparams) -> nn.Module:
    hidden = [hparams["mlp_width"]] * (hparams["mlp_depth"] - 1)
    return mlp([n_features, *hidden, n_domains], hparams["mlp_dropout"])
