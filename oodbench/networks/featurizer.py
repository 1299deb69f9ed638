"""Images in [0, 1] to fp32 feature vectors, through any backbone and any way of tuning it."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oodbench.core.errors import UserError
from oodbench.core.hashing import digest
from oodbench.hparams import Hparams
from oodbench.networks import has_frozen_backbone, lora
from oodbench.networks.adapter import Adapter
from oodbench.networks.backbones import Backbone, create_backbone, features_of, layers_of, width_of
from oodbench.networks.folding import fold_frozen_batch_norm
from oodbench.networks.frozen import FrozenBackbone
from oodbench.networks.outline import outline
from oodbench.networks.weights import initial_weights

StageHook = Callable[[int, Tensor], Tensor | None]
PLAIN_GELU = "plain_gelu"
"""Set among the hyperparameters of a format 1 checkpoint, whose CLIP backbone was trained with that activation."""


class Featurizer(nn.Module):
    """Only the backbone runs in bf16. The weights that train, and everything after the backbone, stay in fp32.

    A frozen backbone is no part of this module, nor therefore of checkpoints and snapshots.
    """

    backbone: Any
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        hparams: Hparams,
        channels: int,
        image_size: int,
        bf16: bool,
        compiled: bool = False,
        cache_dir: Path | None = None,
    ) -> None:
        super().__init__()
        self.name, self.bf16, self.tuning = hparams["backbone"], bf16, hparams.get("tuning", "full")
        self.compiled = compiled and self.tuning == "full"
        self.freeze_bn = hparams["freeze_bn"]
        self.normalises = hparams.get("head_init") == "zero_shot"
        self.is_held_still = False
        """While it is set, no gradient reaches the backbone."""
        self.frozen: FrozenBackbone | None = None
        if has_frozen_backbone(hparams):
            checksum = initial_weights(self.name, hparams["pretrained"], cache_dir)
            self.frozen = FrozenBackbone(self.name, hparams["pretrained"], channels, image_size, checksum)
            self.n_outputs = outline(self.name, hparams["pretrained"], channels, image_size, cache_dir).width
        else:
            plain_gelu = hparams.get(PLAIN_GELU, False)
            self._hold(create_backbone(self.name, hparams["pretrained"], channels, image_size, plain_gelu))
            self.n_outputs = width_of(self.backbone)
            if hparams["frozen_stages"]:
                _freeze_stages(self.backbone, hparams["frozen_stages"])
            if self.tuning == "lora":
                with _own_random_stream():
                    example = torch.zeros(1, channels, image_size, image_size)
                    lora.add_lora(self.backbone, hparams["lora_rank"], hparams["lora_alpha"], example)
            elif self.freeze_bn:
                fold_frozen_batch_norm(self.backbone)
        self.adapter: Adapter | None = None
        if self.tuning == "adapter":
            with _own_random_stream():
                self.adapter = Adapter(self.n_outputs, hparams["adapter_reduction"], hparams["adapter_ratio"])
        self.dropout = (_QuickDropout if self.frozen else nn.Dropout)(hparams["resnet_dropout"])
        self.train()

    def _hold(self, backbone: Backbone) -> None:
        self.backbone = backbone.network
        self.register_buffer("mean", backbone.mean, persistent=False)
        self.register_buffer("std", backbone.std, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is images, or what `embed` made of them."""
        features = x if x.ndim == 2 else self.embed(x)
        if self.adapter is not None:
            features = self.adapter(features)
        if self.normalises:  # At this length the entries are of the usual size, so the usual rates suit the head.
            features = F.normalize(features, dim=1) * self.n_outputs**0.5
        return self.dropout(features)

    def embed(self, images: Tensor) -> Tensor:
        """The backbone's output. A frozen one is always in evaluation mode."""
        if self.frozen:
            return self.frozen.embed(images, self.bf16)
        if self.is_held_still:
            with torch.no_grad():
                return self._features(images)
        compiled = self.compiled and self.training and torch.is_grad_enabled()
        return (_compiled_features() if compiled else Featurizer._features)(self, images)

    def _features(self, images: Tensor) -> Tensor:
        return features_of(Backbone(self.backbone, self.mean, self.std), images, self.bf16)

    def make_plain(self, device: torch.device) -> None:
        """From now on hold one ordinary network, for averaging or export: LoRA merged, or the frozen one's copy."""
        if self.frozen:
            self._hold(self.frozen.create())
            self.frozen, self.freeze_bn = None, True
        elif self.tuning == "lora":
            lora.merge_lora(self.backbone)
            self.tuning = "full"
        self.to(device).train(self.training)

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
        if self.frozen:
            raise UserError(f"this algorithm needs feature maps, which tuning = {self.tuning!r} does not compute")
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
        if self.frozen:
            return self.frozen.checksum or digest(self.name, "random")
        checksum = hashlib.sha256()
        for name, parameter in self.backbone.named_parameters():
            if ".lora_A." not in name and ".lora_B." not in name:
                checksum.update(parameter.detach().cpu().contiguous().numpy().data)
        return checksum.hexdigest()[:20]


class _QuickDropout(nn.Dropout):
    """On a CPU, torch's own takes longer to draw its mask than the rest of a step on cached features."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or not self.training or not 0 < self.p < 1:
            return super().forward(x)
        words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: x.numel()].view(x.shape).float()  # Only floats are compared quickly.
        return x * draws.ge_(int(self.p * 2**16) - 2**15).div_(1 - self.p).to(x.dtype)


@contextmanager
def _own_random_stream() -> Iterator[None]:
    """So that the classifier, which is made next, does not depend on how many numbers are drawn here."""
    seed = int(torch.randint(2**62, ()))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@cache
def _compiled_features() -> Callable[[Featurizer, Tensor], Tensor]:
    return torch.compile(Featurizer._features, dynamic=False)


def batch_norms(network: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [module for module in network.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def _freeze_stages(backbone: Any, count: int) -> None:
    """The stem and the first `count` stages after it."""
    stages = layers_of(backbone, coarse=True)
    if count >= len(stages):
        known = max(0, len(stages) - 1)
        raise UserError(f"frozen_stages is {count}, but the backbone has {known} stages after its stem")
    for stage in stages[: count + 1]:
        for parameter in stage:
            parameter.requires_grad_(False)
