"""Krishnamachari, Ng and Foo, Uniformly Distributed Feature Representations, TMLR 2024."""

from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs
from oodbench.core.deferred import F, torch
from oodbench.datasets import Dataset
from oodbench.hparams import Hparam, Space, choice, log10_uniform, uniform
from oodbench.networks import heads

_DISCRIMINATOR_WIDTH = 100
_LOWEST_FEATURE = {"tanh": -1.0, "sigmoid": 0.0, "relu": 0.0}


@ALGORITHMS.register
class URM(Algorithm):
    """A discriminator pushes the features toward the uniform distribution."""

    space: ClassVar[Space] = {
        "urm": Hparam("adversarial", options=["adversarial"]),
        "urm_adv_lambda": Hparam(0.1, uniform(0, 0.2)),
        "urm_discriminator_label_smoothing": Hparam(0.0, maximum=1),
        "urm_discriminator_optimizer": Hparam("adam", options=["adam", "sgd"]),
        "urm_discriminator_hidden_layers": Hparam(1, choice(1, 2, 3)),
        "urm_generator_output": Hparam("tanh", choice("tanh", "relu"), options=list(_LOWEST_FEATURE)),
    }
    replayable = True
    acts_on = "features"
    refuses: ClassVar[dict[str, str]] = {"head_init": "it squashes the features that the text vectors fit"}

    @classmethod
    def search_space(cls, dataset: Dataset) -> Space:
        small, large = Hparam(1e-3, log10_uniform(-5.5, -3.5)), Hparam(5e-5, log10_uniform(-6, -4.5))
        return {**super().search_space(dataset), "urm_discriminator_lr": small if dataset.small_images else large}

    def build(self) -> None:
        hidden = [_DISCRIMINATOR_WIDTH] * (self.hparams["urm_discriminator_hidden_layers"] + 1)
        self.discriminator = heads.mlp([self.n_features, *hidden, 1], leak=0.01)
        parameters, lr = self.discriminator.parameters(), self.hparams["urm_discriminator_lr"]
        self.discriminator_optimizer = (
            self.adam(parameters, lr=lr)
            if self.hparams["urm_discriminator_optimizer"] == "adam"
            else torch.optim.SGD(parameters, lr, momentum=0.9, weight_decay=self.hparams["weight_decay"])
        )

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = getattr(torch, self.hparams["urm_generator_output"])(self.featurizer(x))
        return features, self.classifier(features)

    def train_step(self, batch: Batch) -> Logs:
        weight = self.hparams["urm_adv_lambda"]
        features, logits = self.forward(batch.x)
        loss = self.label_loss(logits, batch.y) + weight * self._judged(features, as_noise=True, smoothing=0.0)
        self.descend(loss)

        noise = torch.empty_like(features).uniform_(_LOWEST_FEATURE[self.hparams["urm_generator_output"]], 1)
        smoothing = self.hparams["urm_discriminator_label_smoothing"]
        on_noise = self._judged(noise, as_noise=True, smoothing=smoothing)
        discriminator_loss = on_noise + weight * self._judged(features.detach(), as_noise=False, smoothing=smoothing)
        self.descend(discriminator_loss, self.discriminator_optimizer)
        return {"loss": loss, "disc_loss": discriminator_loss}

    def _judged(self, features: torch.Tensor, as_noise: bool, smoothing: float) -> torch.Tensor:
        logits = self.discriminator(features)
        doubt = smoothing * torch.rand_like(logits)
        return F.binary_cross_entropy_with_logits(logits, 1 - doubt if as_noise else doubt)
