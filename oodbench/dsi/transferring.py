"""A transfer job: the logits that every setting's cascade needs, for one shard of the images."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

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
from oodbench.dsi.logit_blocks import BLOCK_SIZE, LogitBlock
from oodbench.dsi.options import Options
from oodbench.dsi.transfer_cache import cached_transfers
from oodbench.results.parts import Portion
from oodbench.results.posthoc import Member
from oodbench.results.protocol import Protocol
from oodbench.training.batches import as_floats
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


class Transfers:
    def __init__(
        self, options: Options, root: Path, data: TrialData, protocol: Protocol, train_envs: Sequence[int]
    ) -> None:
        self._options, self._root, self._data, self._train_envs = options, root, data, train_envs
        self._variant, self._sources, self._settings = options.variant, options.names, options.settings()
        self._versions = options.model_versions(root)
        self._hardware = choose_hardware(protocol.precision)
        self._n_transferred = 0

    def classify_shard(self, model: Member, parts: Mapping[str, Sequence[Portion]], shard: int, start: int) -> None:
        """One block is in memory at a time, and finished blocks are skipped, which is all that resuming takes.

        Jobs that share transfers give different values of `start`, instead of waiting for each other's blocks.
        """
        folder = self._root / self._options.logit_folder(self._root, model)
        classifier = cache(lambda: Classifier(model.checkpoint(self._root)))
        blocks = [block for portions in parts.values() for block in _blocks(portions)][shard :: self._variant.shards]
        for position in progress.count("Transferring", len(blocks)):
            interruption.check()
            block = blocks[(position + start) % len(blocks)]
            path = folder / f"{block.part}-{block.env}-{block.number}.safetensors"
            if path.exists():
                continue
            logits = self._logits(block, classifier())
            if (block.part, block.number, self._data.trial_seed) == ("test", 0, 0):
                self._save_samples(block, logits, folder / layout.SAMPLES)
            logits.save(path)
        log.info("Made %d new transfers", self._n_transferred)

    @cached_property
    def _translators(self) -> list[Translator]:
        """Not loaded at all when every transfer is in the cache."""
        denoisers = load_denoisers(self._variant.denoiser, self._options.model_folders(self._root), self._hardware)
        return [Translator(denoisers[name], self._variant.sampler, self._data.trial_seed) for name in self._sources]

    def _images(self, env: int, indices: np.ndarray) -> Tensor:
        return as_floats(torch.from_numpy(self._data.images(env)[indices]), self._hardware.device)

    def _transfers(self, block: _Block, images: Tensor, start_time: float, source: int, rows: Tensor) -> Tensor:
        def transfer(missing: Tensor) -> Tensor:
            self._n_transferred += len(missing)
            return self._translators[source].transfer(images[missing], start_time)

        data = self._data
        model = [self._versions[source], self._variant.sampler.model_dump(), start_time, data.trial_seed]
        pixels = [data.contents.domains[block.env].fingerprint, data.dataset.image_size, block.indices.tolist()]
        path = self._root / layout.TRANSFER_CACHE / digest(model) / f"{digest(pixels)}.safetensors"
        return restored(cached_transfers(path, rows, transfer), images)

    def _logits(self, block: _Block, classifier: Classifier) -> LogitBlock:
        images = self._images(block.env, block.indices)

        def classify(batch: Tensor) -> Tensor:
            logits = classifier(batch).cpu()
            if not logits.isfinite().all():
                raise UserError("the selected classifier gave logits that are not finite")
            return logits

        labels = torch.from_numpy(self._data.labels(block.env)[block.indices])
        result = LogitBlock(block.part_size, torch.from_numpy(block.indices), labels, classify(images))

        @cache
        def table(start_time: float) -> Tensor:
            shape = (len(images), len(self._sources), result.original.shape[1])
            return result.transferred.setdefault(start_time, torch.full(shape, torch.nan))

        def transferred(start_time: float, source: int, rows: Tensor) -> Tensor:
            known = table(start_time)[:, source]
            if len(missing := rows[known[rows, 0].isnan()]):
                known[missing] = classify(self._transfers(block, images, start_time, source, missing))
            return known[rows]

        if self._variant.exhaustive:
            for start_time in sorted({time for setting in self._settings for time in setting.start_times}):
                for source in range(len(self._sources)):
                    transferred(start_time, source, torch.arange(len(images)))
        # The highest threshold needs the most, so taking it first makes the batches large.
        for setting in sorted(self._settings, key=lambda setting: -setting.threshold):
            cascade(result.original, transferred, setting, self._sources)
        return result

    def _save_samples(self, block: _Block, logits: LogitBlock, path: Path) -> None:
        """The first test images that were transferred, for the figures. It makes no new transfer."""
        images = self._images(block.env, block.indices)
        side = min(_SAMPLE_SIDE, images.shape[-1])
        envs = self._train_envs
        training = [self._images(env, self._data.split(env).inside[: -(-_SAMPLES // len(envs))]) for env in envs]
        samples = {"training": torch.cat(training)[:_SAMPLES]}
        for start_time, table in logits.transferred.items():
            made = ~table[:, :, 0].isnan()
            sources = made.any(dim=0).nonzero()[:, 0]
            rows = made[:, sources].all(dim=1).nonzero()[:_SAMPLES, 0]
            if len(rows):
                samples[f"{start_time}/"] = images[rows]
                for source in sources.tolist():
                    name = f"{start_time}/{self._sources[source]}"
                    samples[name] = self._transfers(block, images, start_time, source, rows)
        pixels = {name: as_pixels(resized(batch, (side, side))).cpu().contiguous() for name, batch in samples.items()}
        save_tensors(path, pixels)


def _blocks(portions: Sequence[Portion]) -> Iterator[_Block]:
    part_size = sum(len(portion.indices) for portion in portions)
    for part, env, indices in portions:
        for number, start in enumerate(range(0, len(indices), BLOCK_SIZE)):
            yield _Block(part, env, number, indices[start : start + BLOCK_SIZE], part_size)
