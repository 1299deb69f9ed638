"""Domain-adversarial training.

Ganin et al., Domain-Adversarial Training of Neural Networks, JMLR 2016, and Li et al., Deep Domain
Generalization via Conditional Invariant Adversarial Networks, ECCV 2018.
"""

from typing import ClassVar

from oodbench.algorithms import optimisation, penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs
from oodbench.core.deferred import F, nn, torch
from oodbench.datasets import Dataset
from oodbench.hparams import Hparam, Hparams, Space, choice, log2_uniform, log10_uniform
from oodbench.networks import heads


@ALGORITHMS.register
class DANN(Algorithm):
    space: ClassVar[Space] = {
        "lambda": Hparam(1.0, log10_uniform(-2, 2)),
        "weight_decay_d": Hparam(0.0, log10_uniform(-6, -2)),
        "d_steps_per_g_step": Hparam(1, log2_uniform(0, 3), minimum=1),
        "grad_penalty": Hparam(0.0, log10_uniform(-2, 1)),
        "beta1": Hparam(0.5, choice(0.0, 0.5), maximum=0.999),
        "mlp_width": Hparam(256, log2_uniform(6, 10), minimum=1),
        "mlp_depth": Hparam(3, choice(3, 4, 5), minimum=2),
        "mlp_dropout": Hparam(0.0, choice(0.0, 0.1, 0.5), maximum=1),
    }
    min_domains = 2
    replayable = True
    acts_on = "features"
    uses_unlabeled = True

    @classmethod
    def search_space(cls, dataset: Dataset) -> Space:
        lr, weight_decay = dataset.hparams["lr"], dataset.hparams["weight_decay"]
        return {**super().search_space(dataset), "lr_g": lr, "lr_d": lr, "weight_decay_g": weight_decay}

    @classmethod
    def check(cls, hparams: Hparams, n_domains: int) -> None:
        super().check(hparams, n_domains)
        optimisation.require_betas(cls.__name__, optimisation.setting(cls, hparams, "optimizer"))

    def build(self) -> None:
        n_domains = self.task.n_domains + self.uses_unlabeled * self.task.n_unlabeled_domains
        self.discriminator = heads.discriminator(self.n_features, n_domains, self.hparams)
        self.discriminator_optimizer = self._adam_for("d", self.adversary_parameters())

    def adversary_parameters(self) -> list[nn.Parameter]:
        return list(self.discriminator.parameters())

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return self._adam_for("g", parameters)

    def _adam_for(self, player: str, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        lr, weight_decay = self.hparams[f"lr_{player}"], self.hparams[f"weight_decay_{player}"]
        return self.adam(parameters, lr=lr, weight_decay=weight_decay, betas=(self.hparams["beta1"], 0.9))

    def discriminator_input(self, batch: Batch, features: torch.Tensor) -> torch.Tensor:
        return features

    def average(self, batch: Batch, losses: torch.Tensor) -> torch.Tensor:
        return losses.mean()

    def phase(self) -> bool:
        """Whether it is the discriminator's turn."""
        return is_discriminator_step(self)

    def train_step(self, batch: Batch) -> Logs:
        x, domains = self._images_and_domains(batch)
        if self.phase():
            with torch.no_grad():
                features = self.featurizer(x)
            loss = self._discriminator_loss(batch, features, domains)
            self.descend(loss, self.discriminator_optimizer)
            return {"disc_loss": loss}
        features, logits = self.forward(x)
        risk = self.label_loss(logits[: len(batch.y)], batch.y)
        loss = risk - self.hparams["lambda"] * self._discriminator_loss(batch, features, domains)
        self.descend(loss)
        return {"gen_loss": loss}

    def _images_and_domains(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Each test domain is one more for the discriminator to recognise."""
        if batch.unlabeled is None or not self.uses_unlabeled:
            return batch.x, batch.domain_labels
        tested = torch.arange(len(batch.unlabeled), device=batch.y.device) // (len(batch.y) // batch.n_domains)
        return torch.cat([batch.x, batch.unlabeled]), torch.cat([batch.domain_labels, self.task.n_domains + tested])

    def _discriminator_loss(self, batch: Batch, features: torch.Tensor, domains: torch.Tensor) -> torch.Tensor:
        inputs = self.discriminator_input(batch, features).requires_grad_()
        losses = F.cross_entropy(self.discriminator(inputs), domains, reduction="none")
        loss = self.average(batch, losses)
        if self.hparams["grad_penalty"]:
            (slopes,) = torch.autograd.grad(losses.sum(), inputs, create_graph=True)
            loss = loss + self.hparams["grad_penalty"] * slopes.square().sum(dim=1).mean()
        return loss


@ALGORITHMS.register
class CDANN(DANN):
    """The discriminator is told the class, and the classes weigh the same. Unlabelled images have no class."""

    replayable = True

    def build(self) -> None:
        self.class_embeddings = nn.Embedding(self.task.n_classes, self.n_features)
        super().build()

    def adversary_parameters(self) -> list[nn.Parameter]:
        return [*super().adversary_parameters(), *self.class_embeddings.parameters()]

    def discriminator_input(self, batch: Batch, features: torch.Tensor) -> torch.Tensor:
        return features + self.class_embeddings(batch.y)

    def average(self, batch: Batch, losses: torch.Tensor) -> torch.Tensor:
        return (losses / (penalties.same_value(batch.y).sum(dim=1) * (batch.y.max() + 1))).sum()


def is_discriminator_step(algorithm: Algorithm) -> bool:
    turns = algorithm.hparams["d_steps_per_g_step"]
    return bool((algorithm.step + 1) % (turns + 1) < turns)
