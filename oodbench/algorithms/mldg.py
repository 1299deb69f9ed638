"""Li et al., Learning to Generalize: Meta-Learning for Domain Generalization, AAAI 2018."""

from itertools import cycle
from typing import Any, ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs, parameters_of
from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.hparams import Hparam, Hparams, Space, choice, log10_uniform

_ADAM_EPSILON = 1e-8


@ALGORITHMS.register
class MLDG(Algorithm):
    space: ClassVar[Space] = {
        "mldg_beta": Hparam(1.0, log10_uniform(-1, 1)),
        "n_meta_test": Hparam(2, choice(1, 2), minimum=1),
    }
    min_domains = 2
    replayable = True
    acts_on = "logits"
    refuses: ClassVar[dict[str, str]] = dict.fromkeys(["optimizer", "layer_decay"], "its inner step is plain Adam's")

    @classmethod
    def check(cls, hparams: Hparams, n_domains: int) -> None:
        super().check(hparams, n_domains)
        if hparams.get("tuning") == "lp_ft":
            raise UserError("MLDG does not work with tuning = 'lp_ft': its inner step would move the backbone")

    def draw(self, batch: Batch) -> dict[str, Any]:
        return {"domain_order": batch.random.permutation(batch.n_domains)}

    def train_step(self, batch: Batch) -> Logs:
        order = batch.draws["domain_order"]
        domains = list(zip(batch.by_domain(batch.x)[order], batch.by_domain(batch.y)[order], strict=True))
        n_meta_train = max(1, batch.n_domains - self.hparams["n_meta_test"])
        weights = [parameter.detach() for parameter in parameters_of(self.optimizer)]
        start = [weight.clone() for weight in weights]
        total = [torch.zeros_like(weight) for weight in weights]
        loss, beta = batch.x.new_zeros(()), self.hparams["mldg_beta"]
        for meta_train, meta_test in zip(domains[:n_meta_train], cycle(domains[n_meta_train:])):
            inner_risk = self.risk(*meta_train)
            gradients = self.gradients(inner_risk)
            torch._foreach_add_(total, gradients, alpha=1 / batch.n_domains)
            self._first_adam_step(weights, gradients)
            outer_risk = self.risk(*meta_test)
            torch._foreach_add_(total, self.gradients(outer_risk), alpha=beta / batch.n_domains)
            torch._foreach_copy_(weights, start)
            loss = loss + (inner_risk + beta * outer_risk) / batch.n_domains
        self.apply_gradients(total)
        return {"loss": loss}

    def _first_adam_step(self, weights: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
        """What a new Adam would do: its bias correction cancels both moments' decay."""
        decayed = torch._foreach_add(gradients, weights, alpha=self.hparams["weight_decay"])
        sizes = torch._foreach_abs(decayed)
        torch._foreach_add_(sizes, _ADAM_EPSILON)
        torch._foreach_addcdiv_(weights, decayed, sizes, value=-self.hparams["lr"])
