"""A transfer job: the logits that every setting's cascade needs, for one shard of the images."""

import logging
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oodbench.compute import interruption
from oodbench.compute.hardware import choose_hardware
from oodbench.compute.tensor_files import save_tensors
from oodbench.core import layout, progress
from oodbench.core.errors import UserError
from oodbench.core.hashing import digest
from oodbench.datasets.trial import TrialData
from oodbench.diffusion.loading import load_denoisers
from oodbench.diffusion.sampling import Translator, as_pixels, resized, restored
from oodbench.dsi.cascade import cascade
from oodbench.dsi.logit_blocks import BLOCK_SIZE, LogitBlock, model_folder
from oodbench.dsi.spec import DSISpec
from oodbench.dsi.transfer_cache import cached_transfers
from oodbench.results.protocol import Protocol
from oodbench.training.batches import as_floats
from oodbench.training.evaluation import scored_split
from oodbench.training.models import Classifier

_SAMPLES = 10
_SAMPLE_SIDE = 128
log = logging.getLogger(__name__)


class _Block(NamedTuple):
    part: str
    env: int
    number: int
    indices: np.ndarray
    part_size: int


def transfer_shard(values: dict[str, Any], data: TrialData, root: Path, folder: Path) -> None:
    """One block is in memory at a time, and finished blocks are skipped, which is all that resuming takes."""
    spec = DSISpec(values, root)
    shard = _Shard(spec, data)
    for model in spec.models:
        classifier = Classifier(layout.checkpoint(root / model.run_id, model.step))
        blocks = [block for part in spec.parts(model) for block in shard.blocks(part)]
        blocks = blocks[values["shard"] :: values["n_shards"]]
        # Jobs that share transfers start at different blocks, instead of waiting for each other's.
        offset = int(folder.name, 16)
        for position in progress.count("Transferring", len(blocks)):
            interruption.check()
            block = blocks[(position + offset) % len(blocks)]
            path = (
                model_folder(folder, model.run_id, model.step) / f"{block.part}-{block.env}-{block.number}.safetensors"
            )
            if path.exists():
                continue
            logits = shard.logits(block, classifier)
            if (block.part, block.number, data.trial_seed) == ("test", 0, 0):
                shard.save_samples(block, logits, path.with_name(layout.SAMPLES))
            logits.save(path)
    log.info("Made %d new transfers", shard.n_transferred)


class _Shard:
    def __init__(self, spec: DSISpec, data: TrialData) -> None:
        self._spec, self._data = spec, data
        self._protocol = Protocol.parse(spec.values["protocol"])
        self._hardware = choose_hardware(self._protocol.precision)
        self.n_transferred = 0

    @cached_property
    def _translators(self) -> list[Translator]:
        """Not loaded at all when every transfer is in the cache."""
        variant = self._spec.variant
        denoisers = load_denoisers(variant.denoiser, self._spec.model_folders(), self._hardware)
        return [Translator(denoisers[name], variant.sampler, self._data.trial_seed) for name in self._spec.sources]

    def blocks(self, part: str) -> Iterator[_Block]:
        dataset, envs = self._data.dataset, [self._spec.values["target"]]
        if part == "validation":
            own = dataset.validation_domain
            envs = [dataset.domain_index(own)] if own else self._spec.values["train_envs"]
        splits = [scored_split(self._data, env, self._protocol) for env in envs]
        chosen = [split.inside if part == "test" else split.outside for split in splits]
        for env, indices in zip(envs, chosen, strict=True):
            for number, start in enumerate(range(0, len(indices), BLOCK_SIZE)):
                yield _Block(part, env, number, indices[start : start + BLOCK_SIZE], sum(map(len, chosen)))

    def _images(self, env: int, indices: np.ndarray) -> Tensor:
        return as_floats(torch.from_numpy(self._data.images(env)[indices]), self._hardware.device)

    def _transfers(self, block: _Block, images: Tensor, start_time: float, source: int, rows: Tensor) -> Tensor:
        def transfer(missing: Tensor) -> Tensor:
            self.n_transferred += len(missing)
            return self._translators[source].transfer(images[missing], start_time)

        spec, data = self._spec, self._data
        model = [spec.source_ids[spec.sources[source]], spec.variant.sampler.model_dump(), start_time, data.trial_seed]
        pixels = [data.contents.domains[block.env].fingerprint, data.dataset.image_size, block.indices.tolist()]
        path = spec.root / layout.TRANSFER_CACHE / digest(model) / f"{digest(pixels)}.safetensors"
        return restored(cached_transfers(path, rows, transfer), images)

    def logits(self, block: _Block, classifier: Classifier) -> LogitBlock:
        spec, images = self._spec, self._images(block.env, block.indices)

        def classify(batch: Tensor) -> Tensor:
            logits = classifier(batch).cpu()
            if not logits.isfinite().all():
                raise UserError("the selected classifier gave logits that are not finite")
            return logits

        labels = torch.from_numpy(self._data.labels(block.env)[block.indices])
        result = LogitBlock(block.part_size, torch.from_numpy(block.indices), labels, classify(images))

        @cache
        def table(start_time: float) -> Tensor:
            shape = (len(images), len(spec.sources), result.original.shape[1])
            return result.transferred.setdefault(start_time, torch.full(shape, torch.nan))

        def transferred(start_time: float, source: int, rows: Tensor) -> Tensor:
            known = table(start_time)[:, source]
            if len(missing := rows[known[rows, 0].isnan()]):
                known[missing] = classify(self._transfers(block, images, start_time, source, missing))
            return known[rows]

        if spec.variant.exhaustive:
            for start_time in sorted({time for setting in spec.settings for time in setting.start_times}):
                for source in range(len(spec.sources)):
                    transferred(start_time, source, torch.arange(len(images)))
        # The highest threshold needs the most, so taking it first makes the batches large.
        for setting in sorted(spec.settings, key=lambda setting: -setting.threshold):
            cascade(result.original, transferred, setting, spec.sources)
        return result

    def save_samples(self, block: _Block, logits: LogitBlock, path: Path) -> None:
        """The first test images that were transferred, for the figures. It makes no new transfer."""
        images = self._images(block.env, block.indices)
        side = min(_SAMPLE_SIDE, images.shape[-1])
        envs = self._spec.values["train_envs"]
        training = [self._images(env, self._data.split(env).inside[: -(-_SAMPLES // len(envs))]) for env in envs]
        samples = {"training": torch.cat(training)[:_SAMPLES]}
        for start_time, table in logits.transferred.items():
            made = ~table[:, :, 0].isnan()
            sources = made.any(dim=0).nonzero()[:, 0]
            rows = made[:, sources].all(dim=1).nonzero()[:_SAMPLES, 0]
            if len(rows):
                samples[f"{start_time}/"] = images[rows]
                for source in sources.tolist():
                    name = f"{start_time}/{self._spec.sources[source]}"
                    samples[name] = self._transfers(block, images, start_time, source, rows)
        pixels = {name: as_pixels(resized(batch, (side, side))).cpu().contiguous() for name, batch in samples.items()}
        save_tensors(path, pixels)
