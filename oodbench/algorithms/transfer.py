"""Zhang et al., Quantifying and Improving Transferability in Domain Generalization, NeurIPS 2021."""

import copy
from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs
from oodbench.core.deferred import nn, torch
from oodbench.core.errors import UserError
from oodbench.hparams import Hparam, Hparams, Space, choice, log10_uniform, uniform


@ALGORITHMS.register
class Transfer(Algorithm):
    """Narrows the gap between domains' risks under the worst head near the classifier."""

    space: ClassVar[Space] = {
        "t_lambda": Hparam(1.0, log10_uniform(-2, 1)),
        "delta": Hparam(2.0, uniform(0.1, 3)),
        "d_steps_per_g": Hparam(10, choice(1, 2, 5)),
        "lr_d": Hparam(1e-3, log10_uniform(-4.5, -2.5)),
        "gda": Hparam(False),
        # DomainBed draws these two and never reads them. They are accepted so that its settings load.
        "weight_decay_d": Hparam(0.0, log10_uniform(-6, -2)),
        "beta1": Hparam(0.5, choice(0.0, 0.5)),
    }
    min_domains = 2
    replayable = True
    acts_on = "features"

    @classmethod
    def check(cls, hparams: Hparams, n_domains: int) -> None:
        super().check(hparams, n_domains)
        if hparams["gda"] and hparams.get("optimizer", "adam") != "adam":
            raise UserError("Transfer with gda = true has an optimiser of its own, so leave out optimizer")

    def build(self) -> None:
        self.adversary = copy.deepcopy(self.classifier)
        self.adversary_optimizer = torch.optim.SGD(self.adversary.parameters(), self.hparams["lr_d"])

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, self.hparams["lr"]) if self.hparams["gda"] else self.adam(parameters)

    def gap(self, batch: Batch, features: torch.Tensor) -> torch.Tensor:
        risks = self.domain_risks(batch, self.adversary(features))
        return self.hparams["t_lambda"] * (risks.max() - risks.min())

    def train_step(self, batch: Batch) -> Logs:
        loss = self.risk(batch.x, batch.y)
        self.descend(loss)
        gap = self.gap(batch, self.featurizer(batch.x))
        self.descend(gap)

        with torch.no_grad():
            features = self.featurizer(batch.x)
        self.adversary.load_state_dict(self.classifier.state_dict())
        for _ in range(self.hparams["d_steps_per_g"]):
            gap = self.gap(batch, features)
            self.descend(-gap, self.adversary_optimizer)
            self._keep_adversary_near()
        return {"loss": loss, "gap": gap}

    def _keep_adversary_near(self) -> None:
        pairs = list(zip(self.adversary.parameters(), self.classifier.parameters(), strict=True))
        with torch.no_grad():
            distance = torch.stack([(moved - centre).square().sum() for moved, centre in pairs]).sum().sqrt()
            excess = (1 - self.hparams["delta"] / distance.clamp(min=1e-12)).clamp(min=0)
            for moved, centre in pairs:
                moved.lerp_(centre, excess)
