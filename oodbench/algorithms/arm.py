"""Zhang et al., Adaptive Risk Minimization: Learning to Adapt to Domain Shift, NeurIPS 2021."""

from oodbench.algorithms.base import ALGORITHMS
from oodbench.algorithms.erm import ERM
from oodbench.core.deferred import nn, torch
from oodbench.datasets import Dataset
from oodbench.hparams import Hparam, Space

_CONTEXT_WIDTH = 64


@ALGORITHMS.register
class ARM(ERM):
    """Each group of `batch_size` images gets an extra channel that summarises the group."""

    replayable = True
    acts_on = "images"
    extra_channels = 1

    @classmethod
    def search_space(cls, dataset: Dataset) -> Space:
        space = super().search_space(dataset)
        return space if dataset.small_images else {**space, "batch_size": Hparam(8, minimum=1)}

    def build(self) -> None:
        layers: list[nn.Module] = []
        for inputs in (self.task.channels, _CONTEXT_WIDTH):
            layers += [nn.Conv2d(inputs, _CONTEXT_WIDTH, 5, padding=2), nn.BatchNorm2d(_CONTEXT_WIDTH), nn.ReLU()]
        self.context_net = nn.Sequential(*layers, nn.Conv2d(_CONTEXT_WIDTH, 1, 5, padding=2))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.featurizer.bf16):
            summaries = self.context_net(x.contiguous(memory_format=torch.channels_last))
        groups = summaries.to(x.dtype).split(self.hparams["batch_size"])
        context = torch.cat([group.mean(dim=0).expand_as(group) for group in groups])
        return super().forward(torch.cat([x, context], dim=1))
