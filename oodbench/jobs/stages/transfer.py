"""Transferring one shard of a cell's images, and storing the selected classifier's logits for them."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from oodbench.datasets import Dataset
from oodbench.diffusion.weights import denoiser_checksum
from oodbench.dsi.options import Options
from oodbench.dsi.settings import Variant
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.source_models import SourceModels
from oodbench.jobs.planning.trial_plan import Cell, TrialPlan
from oodbench.jobs.stages.base import Stage, Work, refuse_changed
from oodbench.jobs.stages.posthoc import PosthocSpec, describe
from oodbench.results.parts import LEAVE_ONE_OUT

_LOGIT_BYTES = 40
"""Of one image, with ten classes."""


class TransferSpec(PosthocSpec):
    shard: int
    pretrained: str | None
    """A checksum of the base model, which a LoRA needs again."""


class Transfer(Stage[TransferSpec]):
    name = "transfer"
    Spec = TransferSpec

    def jobs(
        self, trial: TrialPlan, cell: Cell, models: SourceModels, spec: PosthocSpec, recipe: str, needs: list[str]
    ) -> list[Job]:
        n_shards, jobs = models.variant.shards, []
        for shard in range(n_shards):
            job_id = self.job_id(recipe, models.variant.exhaustive, spec.parts, needs, shard, n_shards)
            label = describe(cell, spec) + f", shard {shard}" * (n_shards > 1)
            own = TransferSpec(**dict(spec), shard=shard, pretrained=models.pretrained)
            jobs.append(self.make_job(job_id, label, own, trial.data, needs))
        return jobs

    def run(self, spec: TransferSpec, work: Work) -> None:
        from oodbench.dsi.transferring import Transfers

        spec.check_code()
        options = Options.parse(spec.options)
        given = [
            (options.variant.models[name], checksum)
            for name, checksum in options.sources
            if name in options.variant.models
        ]
        if options.variant.denoiser.kind == "stable_diffusion":
            given.append((options.variant.denoiser.pretrained, spec.pretrained or ""))
        for model, checksum in given:
            refuse_changed(f"the weights of {model}", denoiser_checksum(model), checksum)
        for fold in spec.folds(work):
            own = Options.parse(fold.options)
            transfers = Transfers(own, work.root, work.data, spec.protocol, fold.train_envs, fold.members[0])
            transfers.classify_shard(fold.parts, spec.shard, start=int(work.job.id, 16))

    def disk_bytes(self, specs: Sequence[TransferSpec], dataset: Dataset) -> int:
        """All rows share the transfers. It counts each image at each start time, as a gate's verdicts are unknown."""
        stored: dict[tuple[Any, ...], int] = {}
        for spec in specs:
            options = Options.parse(spec.options)
            variant, times = options.variant, options.variant.transfer_times(options.names)
            counts = _image_counts(spec, variant, dataset)
            transfer = (variant.denoiser.image_size or dataset.image_size) ** 2 * dataset.channels
            for (images, count), (_, model), time in product(counts.items(), options.sources, times):
                stored[images, model, time, variant.sampler] = count * transfer
            logits = _LOGIT_BYTES * (1 + len(times) * len(options.sources))
            stored[spec.selection, spec.name] = sum(counts.values()) * logits
        return sum(stored.values())


def _image_counts(spec: TransferSpec, variant: Variant, dataset: Dataset) -> dict[tuple[str, int], int]:
    """By part and domain, of the images that the job may transfer."""
    protocol, sizes = spec.protocol, dict(enumerate(dataset.expected_sizes))
    held_out, counts = protocol.holdout_fraction, {}

    def add(part: str, envs: Iterable[int], share: float, limit: int | None) -> None:
        for env in envs:
            counts[part, env] = min(int(share * sizes.get(env, 0)), limit or sizes.get(env, 0))

    for part in spec.parts:
        if part == "test" and spec.target is not None:
            add(part, [spec.target], 1 - held_out, protocol.max_test_images)
        elif part == "test_out" and spec.target is not None:
            add(part, [spec.target], held_out, protocol.max_validation_images)
        elif part == "validation_domain":
            add(part, protocol.validating_envs, 1, protocol.max_validation_images)
        elif part == LEAVE_ONE_OUT:
            add(part, spec.train_envs, 1 - held_out, protocol.max_test_images)
        else:
            add(part, spec.train_envs, held_out, protocol.max_validation_images)
    if variant.align:
        add("training", spec.train_envs, 1 - held_out, -(-variant.align_images // len(spec.train_envs)))
    return counts


TRANSFER = Transfer()
