"""A transfer job: the logits that every setting's cascade needs, for one shard of the images."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oodbench.compute import interruption
from oodbench.compute.clock import clock
from oodbench.compute.tensor_files import save_tensors, save_tree
from oodbench.core import progress
from oodbench.core.errors import UserError
from oodbench.datasets.trial import TrialData
from oodbench.diffusion.sampling import as_pixels, resized
from oodbench.dsi.alignment import Head, head_path, outputs_of
from oodbench.dsi.cached_translators import Block, CachedTranslators, blocks_of
from oodbench.dsi.cascade import cascade
from oodbench.dsi.gate import CALIBRATION_FILE, CALIBRATION_IMAGES, Errors, load_calibration
from oodbench.dsi.logit_blocks import LogitBlock
from oodbench.dsi.options import Options, samples_file
from oodbench.dsi.rates import PASS, note_rates
from oodbench.results.parts import Portion, portions
from oodbench.results.posthoc import Member
from oodbench.results.protocol import Protocol
from oodbench.training.models import Classifier

_SAMPLES = 10
_SAMPLE_SIDE = 128
log = logging.getLogger(__name__)


class Transfers:
    """For one classifier, which was trained on `train_envs`."""

    def __init__(
        self,
        options: Options,
        root: Path,
        data: TrialData,
        protocol: Protocol,
        train_envs: Sequence[int],
        model: Member,
    ) -> None:
        self._options, self._root, self._data, self._protocol = options, root, data, protocol
        self._train_envs, self._model = train_envs, model
        self._variant, self._sources, self._settings = options.variant, options.names, options.settings()
        self._folder = root / options.logit_folder(root, model)
        self._translators = CachedTranslators(options, root, data, protocol.precision)
        self._head = cache(self._fitted_head)

    def classify_shard(self, parts: Mapping[str, Sequence[Portion]], shard: int, start: int) -> None:
        """One block is in memory at a time, and finished blocks are skipped, which is all that resuming takes.

        Jobs that share transfers give different values of `start`, instead of waiting for each other's blocks.
        """
        blocks = [block for own in parts.values() for block in blocks_of(list(own))][shard :: self._variant.shards]
        for position in progress.count("Transferring", len(blocks)):
            interruption.check()
            block = blocks[(position + start) % len(blocks)]
            part, path = block.portion.part, self._folder / f"{block.portion.name}-{block.number}.safetensors"
            if path.exists():
                continue
            logits = self._logits(block, sum(len(portion.indices) for portion in parts[part]))
            if (part, block.number, self._data.trial_seed) == ("test", 0, 0):
                self._save_samples(block, logits)
            logits.save(path)
        if self._variant.align and shard == 0:  # New pictures may reach a level that none of these did.
            for start_time in self._variant.transfer_times(self._sources):
                for source in range(len(self._sources)):
                    self._head(source, start_time)
        log.info("Made %d new transfers", self._translators.n_transferred)

    @cached_property
    def _classifier(self) -> Classifier:
        return Classifier(self._model.checkpoint(self._root))

    @cached_property
    def _calibration(self) -> Errors:
        """From the training domains' held-out images, which no denoiser was fitted to."""
        if not (times := self._variant.gate_times(self._sources)):
            return {}
        if not (self._folder / CALIBRATION_FILE).exists():
            held_out = portions("validation", self._data, self._protocol, self._train_envs, None)
            if not (blocks := blocks_of(_evenly(held_out, CALIBRATION_IMAGES))):
                raise UserError("the reconstruction gate needs validation images of the training domains")
            errors = {time: torch.cat([self._translators.errors(block, time) for block in blocks]) for time in times}
            save_tree(self._folder / CALIBRATION_FILE, {"errors": errors})
        return load_calibration(self._folder)

    def _training_blocks(self, count: int) -> list[Block]:
        inside = [Portion("training", env, self._data.split(env).inside) for env in self._train_envs]
        return blocks_of(_evenly(inside, count))

    def _fitted_head(self, source: int, start_time: float) -> Head:
        if not (path := head_path(self._folder, source, start_time)).exists():
            blocks, translators = self._training_blocks(self._variant.align_images), self._translators
            batches = (translators.transfers(block, translators.images(block), start_time, source) for block in blocks)
            labels = np.concatenate([self._data.labels(block.portion.env)[block.indices] for block in blocks])
            Head.fit((outputs_of(self._classifier, batch) for batch in batches), torch.from_numpy(labels)).save(path)
        return Head.load(path)

    def _logits(self, block: Block, part_size: int) -> LogitBlock:
        images, variant, sources = self._translators.images(block), self._variant, self._sources
        classifier, started = self._classifier, clock()
        original = _finite(classifier(images))
        pass_seconds = (clock() - started) / len(images)
        result = LogitBlock(
            part_size,
            torch.from_numpy(block.indices),
            torch.from_numpy(self._data.labels(block.portion.env)[block.indices]),
            original,
            errors={time: self._translators.errors(block, time) for time in self._calibration},
            schedule_steps=self._translators.schedule_steps,
        )

        @cache
        def table(start_time: float) -> Tensor:
            shape = (len(images), len(sources), result.original.shape[1])
            return result.transferred.setdefault(start_time, torch.full(shape, torch.nan))

        def transferred(start_time: float, source: int, rows: Tensor) -> Tensor:
            known = table(start_time)[:, source]
            if len(missing := rows[known[rows, 0].isnan()]):
                moved = self._translators.transfers(block, images, start_time, source, missing)
                head = self._head(source, start_time) if variant.align else None
                known[missing] = _finite(head.logits(self._classifier, moved) if head else self._classifier(moved))
            return known[rows]

        for start_time in variant.transfer_times(sources) if variant.exhaustive else ():
            for source in range(len(sources)):
                transferred(start_time, source, torch.arange(len(images)))
        # The highest threshold needs the most, so taking it first makes the batches large.
        for setting in sorted(self._settings, key=lambda setting: -setting.threshold):
            atypical = result.atypical(setting, sources, lambda: self._calibration)
            cascade(result.original, transferred, setting, sources, atypical)
        note_rates(self._folder, {PASS: pass_seconds} | self._translators.rates())
        return result

    def _save_samples(self, block: Block, logits: LogitBlock) -> None:
        """The first test images that were transferred, for the figures. It makes no new transfer."""
        images = self._translators.images(block)
        side = min(_SAMPLE_SIDE, images.shape[-1])
        training = [self._translators.images(own) for own in self._training_blocks(_SAMPLES)]
        samples = {"training": torch.cat(training)[:_SAMPLES]}
        for start_time, table in logits.transferred.items():
            made = ~table[:, :, 0].isnan()
            sources = made.any(dim=0).nonzero()[:, 0]
            rows = made[:, sources].all(dim=1).nonzero()[:_SAMPLES, 0]
            if len(rows):
                samples[f"{start_time}/"] = images[rows]
                for source in sources.tolist():
                    name = f"{start_time}/{self._sources[source]}"
                    samples[name] = self._translators.transfers(block, images, start_time, source, rows)
        pixels = {name: as_pixels(resized(batch, (side, side))).cpu().contiguous() for name, batch in samples.items()}
        save_tensors(self._folder / samples_file(block.portion.name), pixels)


def _evenly(domains: Sequence[Portion], count: int) -> list[Portion]:
    """About so many images, in equal shares as far as each domain has them."""
    return [portion._replace(indices=portion.indices[: -(-count // len(domains))]) for portion in domains]


def _finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise UserError("the selected classifier gave logits that are not finite")
    return logits.cpu()
