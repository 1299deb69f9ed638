"""Building an algorithm, and saving it with all that is needed to load it again."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor

from oodbench.algorithms import Algorithm, Task
from oodbench.algorithms.assembly import move_to_device
from oodbench.algorithms.state import Attributes
from oodbench.compute.hardware import Hardware, choose_hardware
from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.hashing import seed_hash
from oodbench.hparams import Hparams
from oodbench.networks import has_frozen_backbone
from oodbench.networks.featurizer import PLAIN_GELU, Featurizer
from oodbench.networks.prompts import zero_shot_weights
from oodbench.results.protocol import MIN_BF16_IMAGE_SIZE
from oodbench.training.evaluation import EVALUATION_BATCH
from oodbench.training.spec import TrainSpec, algorithm_class


@dataclass(frozen=True)
class Blueprint:
    algorithm: str
    hparams: Hparams
    classes: Sequence[str]
    n_domains: int
    channels: int
    image_size: int
    precision: str

    def hardware(self) -> Hardware:
        safe = algorithm_class(self.algorithm).tolerates_bf16 and self.image_size >= MIN_BF16_IMAGE_SIZE
        return choose_hardware("fp32" if self.precision == "auto" and not safe else self.precision)

    def build(self, steps: int | None = None, n_unlabeled_domains: int = 0, cache_dir: Path | None = None) -> Algorithm:
        """For a run of so many steps. What is slow to find out about the backbone is kept in `cache_dir`."""
        head = None
        if self.hparams.get("head_init") == "zero_shot":
            head = partial(_zero_shot_head, self.hparams, self.classes, cache_dir)
        return self._built({}, cache_dir, steps=steps, n_unlabeled_domains=n_unlabeled_domains, zero_shot_head=head)

    def _built(self, overrides: Hparams, cache_dir: Path | None, **run: Any) -> Algorithm:
        hardware, kind = self.hardware(), algorithm_class(self.algorithm)
        hparams = self.hparams | overrides
        compiled = hardware.compiles and kind.replayable
        if compiled:
            torch.compiler.reset()  # After a few shapes, such as earlier jobs' batches, torch would stop compiling.

        def make_featurizer(channels: int) -> Featurizer:
            return Featurizer(hparams, channels, self.image_size, hardware.bf16, compiled, cache_dir)

        task = Task(
            len(self.classes), self.n_domains, self.channels, make_featurizer, hardware.device, torch.float32, **run
        )
        return kind(task, hparams)


def _zero_shot_head(hparams: Hparams, classes: Sequence[str], cache_dir: Path | None) -> dict[str, Tensor]:
    weight, bias = map(torch.tensor, zero_shot_weights(hparams, classes, cache_dir))
    return {"weight": weight / weight.shape[1] ** 0.5, "bias": bias}  # The featurizer's vectors have that length.


def initial_seed(spec: TrainSpec) -> int:
    """With `shared_head`, all draws of one trial on the same domains start from the same weights."""
    return seed_hash(spec.train_envs, spec.trial_seed) if spec.hparams.get("shared_head") else spec.seed


def save_model(path: Path, blueprint: Blueprint, algorithm: Algorithm) -> None:
    attributes = {name: value for name, value in Attributes(algorithm).save().items() if name != "hparams"}
    model: dict[str, Any] = {"blueprint": asdict(blueprint), "weights": algorithm.weights(), "attributes": attributes}
    if has_frozen_backbone(blueprint.hparams):
        model["frozen_weights"] = algorithm.featurizer.weights_identity()
    save_tree(path, {"format_version": layout.FORMAT_VERSION, **model})


class Classifier:
    """A saved checkpoint as a function from images in [0, 1] to logits."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise UserError(f"the checkpoint {path} was not kept; set keep_checkpoints = 'all' and launch again")
        try:
            saved = load_tree(path)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}); delete its folder and launch again") from None
        self.blueprint = Blueprint(**saved["blueprint"])
        hparams = self.blueprint.hparams
        is_frozen, is_format_1 = has_frozen_backbone(hparams), saved.get("format_version", 1) == 1
        self.algorithm = self.blueprint._built(
            {} if is_frozen else {"pretrained": False, PLAIN_GELU: is_format_1}, None
        )
        if is_frozen and self.algorithm.featurizer.weights_identity() != saved["frozen_weights"]:
            raise UserError(
                f"the weights of {hparams['backbone']} are not those that {path} was trained on; "
                "restore them, or launch again"
            )
        self.algorithm.load_weights(saved["weights"])
        Attributes(self.algorithm).restore(saved.get("attributes", {}))  # Format 1 has none.
        self.algorithm.modules().eval()
        self.device = self.algorithm.task.device

    def merged(self) -> Self:
        """A copy whose `algorithm.weights()` are all there is: LoRA's products added in, a frozen backbone included."""
        plain = copy.deepcopy(self)
        plain._make_plain()
        return plain

    def standalone(self) -> None:
        """Become such a model, in fp32 on the CPU, which can be traced for export."""
        self.device = torch.device("cpu")
        self.algorithm.task = replace(self.algorithm.task, device=self.device)
        move_to_device(self.algorithm)
        for featurizer in self._make_plain():
            featurizer.bf16 = False

    def _make_plain(self) -> list[Featurizer]:
        featurizers = [module for module in self.algorithm.modules().modules() if isinstance(module, Featurizer)]
        for featurizer in featurizers:
            featurizer.make_plain(self.device)
        if self.blueprint.hparams.get("tuning") == "lora":
            self.blueprint = replace(self.blueprint, hparams=self.blueprint.hparams | {"tuning": "full"})
        return featurizers

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        batches = images.to(self.device).split(EVALUATION_BATCH)
        return torch.cat([self.algorithm.infer(batch)[1] for batch in batches])
