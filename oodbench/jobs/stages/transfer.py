"""Transferring one shard of a cell's images, and storing the selected classifier's logits for them."""

from collections.abc import Sequence

from oodbench.datasets import Dataset
from oodbench.diffusion.weights import denoiser_checksum
from oodbench.dsi.options import Options
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.source_models import SourceModels
from oodbench.jobs.planning.trial_plan import Cell, TrialPlan
from oodbench.jobs.stages.base import Stage, Work, pixel_bytes, refuse_changed
from oodbench.jobs.stages.posthoc import PosthocSpec, describe
from oodbench.jobs.stages.select import selected_models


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
        transfers = Transfers(options, work.root, work.data, spec.protocol, spec.train_envs)
        for pick in selected_models(work.root, spec.selection, "picked"):
            transfers.classify_shard(pick, spec.portions(work), spec.shard, start=int(work.job.id, 16))

    def disk_bytes(self, specs: Sequence[TransferSpec], dataset: Dataset) -> int:
        """All rows share the transfers. This counts a whole target once for each source model."""
        sizes: dict[tuple[str, int], int] = {}
        for spec in specs:
            side = spec.options["variant"]["denoiser"].get("image_size")
            sizes |= {
                (model, spec.target): pixel_bytes(dataset, [spec.target], side) for _, model in spec.options["sources"]
            }
        return sum(sizes.values())


TRANSFER = Transfer()
