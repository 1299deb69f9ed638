"""Images in [0, 1] to fp32 feature vectors, through any backbone."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from oodbench.core.errors import UserError
from oodbench.hparams import Hparams
from oodbench.networks import SMALL_CNNS, small
from oodbench.networks.digits import DigitsCNN
from oodbench.networks.folding import fold_frozen_batch_norm
from oodbench.networks.weights import backbone_files

StageHook = Callable[[int, Tensor], Tensor | None]


class Featurizer(nn.Module):
    """Only the backbone runs in bf16. Its weights, and everything after it, stay in fp32."""

    mean: Tensor
    std: Tensor

    def __init__(self, hparams: Hparams, channels: int, image_size: int, bf16: bool, compiled: bool = False) -> None:
        super().__init__()
        self.backbone, mean, std = _create_backbone(hparams, channels, image_size)
        self.backbone.to(memory_format=torch.channels_last)
        self.n_outputs: int = getattr(self.backbone, "head_hidden_size", self.backbone.num_features)
        self.dropout = nn.Dropout(hparams["resnet_dropout"])
        self.name, self.bf16, self.compiled = hparams["backbone"], bf16, compiled
        self.freeze_bn = hparams["freeze_bn"]
        for name, values in (("mean", mean), ("std", std)):
            cycled = [values[channel % len(values)] for channel in range(channels)]
            self.register_buffer(name, torch.tensor(cycled)[:, None, None], persistent=False)
        if hparams["frozen_stages"]:
            _freeze_stages(self.backbone, hparams["frozen_stages"])
        if self.freeze_bn:
            fold_frozen_batch_norm(self.backbone)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        compiled = self.compiled and self.training and torch.is_grad_enabled()
        return self.dropout((_compiled_features() if compiled else Featurizer._features)(self, images))

    def _features(self, images: Tensor) -> Tensor:
        dtype = torch.bfloat16 if self.bf16 else images.dtype
        x = torch.addcmul(-self.mean / self.std, images, 1 / self.std).to(dtype, memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            features = self.backbone(x)
        return features.to(images.dtype)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_bn:
            for norm in batch_norms(self):
                norm.eval()
        return self

    @property
    def stage_widths(self) -> list[int]:
        return [stage["num_chs"] for stage in self.backbone.feature_info]

    @contextmanager
    def hooked(self, hook: StageHook) -> Iterator[None]:
        """Call `hook(stage, maps)` on each stage's output, as [n, channels, positions]. It may replace it."""

        unsuitable = UserError(f"this algorithm needs feature maps, which timm does not expose for {self.name}")
        modules, seen = dict(self.backbone.named_modules()), set()
        stages = [modules.get(info["module"]) for info in getattr(self.backbone, "feature_info", ())]

        def call(stage: int, _module: nn.Module, _inputs: Any, output: Any) -> Tensor | None:
            if not isinstance(output, Tensor):
                raise unsuitable
            seen.add(stage)
            channels_first = output.ndim == 4 and output.shape[1] == self.stage_widths[stage]
            maps = output if channels_first else output.movedim(-1, 1)
            replaced = hook(stage, maps.flatten(2))
            if replaced is None:
                return None
            replaced = replaced.reshape(maps.shape).to(output.dtype)
            return replaced if channels_first else replaced.movedim(1, -1)

        self.compiled = False  # Compiled code would not call the hooks.
        with ExitStack() as hooks:
            for stage, module in enumerate(stages):
                if module is not None:
                    hooks.enter_context(module.register_forward_hook(partial(call, stage)))
            yield
        if not stages or len(seen) < len(stages):
            raise unsuitable

    def weights_identity(self) -> str:
        """A checksum of the backbone as it stands."""
        checksum = hashlib.sha256()
        for parameter in self.backbone.parameters():
            checksum.update(parameter.detach().cpu().contiguous().numpy().data)
        return checksum.hexdigest()[:20]


@cache
def _compiled_features() -> Callable[[Featurizer, Tensor], Tensor]:
    return torch.compile(Featurizer._features, dynamic=False)


def batch_norms(network: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [module for module in network.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def _create_backbone(hparams: Hparams, channels: int, image_size: int) -> tuple[Any, list[float], list[float]]:
    name = hparams["backbone"]
    if name == "digits_cnn":
        return DigitsCNN(channels, image_size), [0.0], [1.0]
    if name in SMALL_CNNS:
        return getattr(small, name)(channels), [0.0], [1.0]
    import timm

    files = backbone_files(name, hparams["pretrained"])
    if files.config:
        name = f"local-dir:{files.config.parent}"
    create = partial(timm.create_model, name, num_classes=0, in_chans=channels)
    # A model from a folder or the hub states its size only once it exists.
    config = vars(timm.models.get_pretrained_cfg(name)) if timm.is_model(name) else create().pretrained_cfg
    size = {"img_size": image_size} if config.get("fixed_input_size") else {}
    # With no source of its own, timm reads this file and no other.
    overlay = {"source": "", "file": str(files.weights), "custom_load": files.custom_load} if files.weights else None
    backbone = create(pretrained=hparams["pretrained"], pretrained_cfg_overlay=overlay, **size)
    return backbone, backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"]


def _freeze_stages(backbone: Any, count: int) -> None:
    """The stem and the first `count` stages after it."""
    if isinstance(backbone, nn.Sequential):
        groups = [list(stage.parameters()) for stage in backbone.children()]
    else:
        from timm.models import group_parameters

        named = group_parameters(backbone, backbone.group_matcher(coarse=True))
        groups = [[backbone.get_parameter(name) for name in names] for names in named.values()]
    groups = [group for group in groups if group]
    if count >= len(groups):
        raise UserError(f"frozen_stages is {count}, but the backbone has {len(groups) - 1} stages after its stem")
    for group in groups[: count + 1]:
        for parameter in group:
            parameter.requires_grad_(False)
