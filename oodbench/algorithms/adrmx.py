"""Demirel, Aptoula and Ozkan, ADRMX: Additive Disentanglement of Domain Features with Remix Loss, 2023."""

from typing import Any, ClassVar

from oodbench.algorithms import optimisation, penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs
from oodbench.algorithms.dann import is_discriminator_step
from oodbench.core.deferred import F, nn, torch
from oodbench.datasets import Dataset
from oodbench.hparams import Hparam, Hparams, Space, choice
from oodbench.networks import heads

_TEMPERATURE = 0.07


@ALGORITHMS.register
class ADRMX(Algorithm):
    """The label features minus a second network's domain features should not reveal the domain."""

    space: ClassVar[Space] = {
        "cnt_lambda": Hparam(1.0),
        "dclf_lambda": Hparam(1.0),
        "disc_lambda": Hparam(0.75),
        "rmxd_lambda": Hparam(1.0),
        "d_steps_per_g_step": Hparam(2, minimum=1),
        "beta1": Hparam(0.5, maximum=0.999),
        "mlp_width": Hparam(256, minimum=1),
        "mlp_depth": Hparam(9, choice(8, 9, 10), minimum=2),
        "mlp_dropout": Hparam(0.0, maximum=1),
    }
    min_domains = 2
    replayable = True
    n_backbones = 2
    acts_on = "features"
    refuses: ClassVar[dict[str, str]] = {"head_init": "its classifier is not linear"}

    @classmethod
    def search_space(cls, dataset: Dataset) -> Space:
        small, large = (Hparam(3e-3, choice(5e-4, 1e-3, 2e-3, 3e-3)), Hparam(3e-5, choice(2e-5, 3e-5, 4e-5, 5e-5)))
        return {**super().search_space(dataset), "lr": small if dataset.small_images else large}

    @classmethod
    def check(cls, hparams: Hparams, n_domains: int) -> None:
        super().check(hparams, n_domains)
        optimisation.require_betas(cls.__name__, optimisation.setting(cls, hparams, "optimizer"))

    def make_classifier(self) -> nn.Module:
        return heads.classifier(self.n_features, self.task.n_classes, nonlinear=True)

    def build(self) -> None:
        self.domain_featurizer = self.make_featurizer()
        self.invariant_classifier = self.make_classifier()
        self.domain_classifier = heads.classifier(self.n_features, self.task.n_domains, nonlinear=True)
        self.discriminator = heads.discriminator(self.n_features, self.task.n_domains, self.hparams)
        self.discriminator_optimizer = self.make_optimizer(list(self.discriminator.parameters()))

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return self.adam(parameters, weight_decay=0.0, betas=(self.hparams["beta1"], 0.9))

    def draw(self, batch: Batch) -> dict[str, Any]:
        return {"order": penalties.shuffled_within_class(batch)}

    def phase(self) -> bool:
        """Whether it is the discriminator's turn."""
        return is_discriminator_step(self)

    def train_step(self, batch: Batch) -> Logs:
        with torch.set_grad_enabled(not self.phase()):
            label_features, domain_features = self.featurizer(batch.x), self.domain_featurizer(batch.x)
        invariant = label_features - domain_features
        discriminator_loss = F.cross_entropy(self.discriminator(invariant), batch.domain_labels)
        if self.phase():
            self.descend(discriminator_loss, self.discriminator_optimizer)
            return {"loss_disc": discriminator_loss}

        terms = {
            "loss_clf_int": (1.0, self.label_loss(self.classifier(label_features), batch.y)),
            "loss_clf_fin": (1.0, self.label_loss(self.invariant_classifier(invariant), batch.y)),
            "loss_dmn": (
                self.hparams["dclf_lambda"],
                F.cross_entropy(self.domain_classifier(domain_features), batch.domain_labels),
            ),
            "loss_remixed": (self.hparams["rmxd_lambda"], self.remix_loss(batch, invariant, domain_features)),
            "loss_cnt_int": (self.hparams["cnt_lambda"], contrastive_loss(batch, label_features)),
            "loss_cnt_final": (self.hparams["cnt_lambda"], contrastive_loss(batch, invariant)),
            "loss_disc": (-self.hparams["disc_lambda"], discriminator_loss),
        }
        loss = torch.stack([weight * term for weight, term in terms.values()]).sum()
        self.descend(loss)
        return {"loss_total": loss, **{name: term for name, (_, term) in terms.items()}}

    def remix_loss(self, batch: Batch, invariant: torch.Tensor, domain_features: torch.Tensor) -> torch.Tensor:
        """For one random pair per class: the first's invariant features plus the second's domain features."""
        order = batch.draws["order"]
        labels = batch.y[order]
        opens_class = F.pad(labels[1:] != labels[:-1], (1, 0), value=True)
        opens_pair = opens_class[:-1] & ~opens_class[1:]
        logits = self.classifier(invariant[order[:-1]] + domain_features[order[1:]])
        return (self.label_loss(logits, labels[:-1], reduction="none") * opens_pair).sum() / self.task.n_classes


def contrastive_loss(batch: Batch, features: torch.Tensor) -> torch.Tensor:
    """The supervised contrastive loss of Khosla et al., 2020, over the rows that have a partner."""
    unit = F.normalize(features, dim=1)
    similarity, others = unit @ unit.T / _TEMPERATURE, penalties.other_rows(batch)
    partners = penalties.same_value(batch.y) & others
    attraction = (similarity * partners).sum(dim=1) / partners.sum(dim=1).clamp(min=1)
    return penalties.masked_mean(penalties.masked_logsumexp(similarity, others) - attraction, partners.any(dim=1))
