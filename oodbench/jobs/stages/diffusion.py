"""Fitting one source model. It depends on its own domains' in-splits, and on no target or algorithm."""

from collections.abc import Sequence

from oodbench.core.errors import UserError
from oodbench.core.hashing import seed_hash
from oodbench.datasets import Dataset
from oodbench.diffusion.settings import MAX_EXACT_BYTES, DDPMSettings, DenoiserSettings, FitSpec
from oodbench.diffusion.weights import denoiser_checksum
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.dataset_plan import DatasetPlan
from oodbench.jobs.planning.source_models import SourceModels
from oodbench.jobs.planning.trial_plan import TrialPlan
from oodbench.jobs.stages.base import Stage, Work, pixel_bytes, refuse_changed
from oodbench.jobs.stages.prepare import PREPARE

_STABLE_DIFFUSION_BYTES = 3_440_000_000
_LORA_BYTES_PER_RANK = 800_000
_CIFAR_10_UNET_BYTES = 143_000_000
_PIXEL_BYTES_PER_LATENT_BYTE = 6
"""8 x 8 RGB pixels become a mean and a deviation of four floats each."""
_IN_SPLIT = 0.8


class Diffusion(Stage[FitSpec]):
    name = "diffusion"
    Spec = FitSpec

    def job(self, trial: TrialPlan, models: SourceModels, source: str, envs: list[int]) -> Job:
        plan, dataset, denoiser = trial.plan, trial.plan.dataset, models.variant.denoiser
        domains = [domain for env, domain in enumerate(plan.contents(trial.trial_seed).domains) if env in envs]
        _check(plan, denoiser, source, sum(map(len, domains)))
        seed = seed_hash("diffusion", envs, trial.trial_seed)
        spec = FitSpec(
            denoiser=denoiser, weights=models.pretrained, envs=envs, seed=seed, precision=plan.sweep.precision
        )
        run = spec.model_dump(include={"envs", "seed", "precision"})
        fingerprints = [domain.fingerprint for domain in domains]
        images = [dataset.name, fingerprints, dataset.image_size, plan.sweep.holdout_fraction]
        job_id = self.job_id(run, models.denoiser_determinants(), images)
        if self.revision == 1:
            job_id = trial.holdings.format_1.fit_id(job_id, run, models.variant, images, models.pretrained)
        label = f"{denoiser.kind} on {dataset.name} {source}, trial {trial.trial_seed}"
        return self.make_job(job_id, label, spec, trial.data, [PREPARE.job(trial).key])

    def run(self, spec: FitSpec, work: Work) -> None:
        from oodbench.diffusion.fitting import fit

        if pretrained := getattr(spec.denoiser, "pretrained", None):
            refuse_changed(f"the weights of {pretrained}", denoiser_checksum(pretrained), spec.weights)
        fit(spec, work.data, work.folder, work.snapshots())

    def disk_bytes(self, specs: Sequence[FitSpec], dataset: Dataset) -> int:
        return sum(_model_bytes(spec, dataset) for spec in specs)


def _check(plan: DatasetPlan, denoiser: DenoiserSettings, source: str, n_images: int) -> None:
    dataset = plan.dataset
    if denoiser.kind == "stable_diffusion" and dataset.channels != 3:
        raise UserError(f"Stable Diffusion needs RGB images, which {dataset.name}'s are not")
    size = denoiser.image_size or dataset.image_size
    if denoiser.kind == "ddpm" and not denoiser.pretrained and size % 2 ** (len(denoiser.widths) - 1):
        raise UserError(
            f"a ddpm of {len(denoiser.widths)} widths cannot halve {size} pixels evenly; set its image_size"
        )
    if denoiser.kind == "ddpm" and denoiser.crop:
        if denoiser.crop > size:
            raise UserError(f"a crop of {denoiser.crop} pixels is larger than the images, which have {size}")
        if not denoiser.pretrained and denoiser.crop % 2 ** (len(denoiser.widths) - 1):
            raise UserError(f"a ddpm of {len(denoiser.widths)} widths cannot halve a crop of {denoiser.crop} evenly")
    stored = n_images * size**2 * dataset.channels
    if denoiser.kind == "exact" and stored * (1 - plan.sweep.holdout_fraction) > MAX_EXACT_BYTES:
        raise UserError(
            f"the exact denoiser of {source} would hold over {MAX_EXACT_BYTES >> 30} GiB; lower its image_size"
        )


def _model_bytes(spec: FitSpec, dataset: Dataset) -> int:
    denoiser = spec.denoiser
    pixels = int(_IN_SPLIT * pixel_bytes(dataset, spec.envs, denoiser.image_size))
    if denoiser.kind == "exact":
        return pixels
    if denoiser.kind == "ddpm":
        return _CIFAR_10_UNET_BYTES if denoiser.pretrained else 4 * _unet_weights(denoiser)
    unet = _LORA_BYTES_PER_RANK * denoiser.lora_rank if denoiser.lora_rank else _STABLE_DIFFUSION_BYTES
    return unet + pixels // _PIXEL_BYTES_PER_LATENT_BYTE


def _unet_weights(settings: DDPMSettings) -> int:
    """Its 3 x 3 convolutions, which hold nearly all of them."""
    widths, layers = settings.widths, settings.layers_per_block
    inputs, outputs = [widths[0], *widths[:-1]], [*widths[1:], widths[-1]]
    levels = zip(inputs, widths, outputs, strict=True)
    residual = sum(width * (2 * finer + coarser + 5 * layers * width) for finer, width, coarser in levels)
    resampling = sum(width**2 for width in (*widths[:-1], *widths[1:]))
    return 9 * (residual + resampling + 4 * widths[-1] ** 2)


DIFFUSION = Diffusion()
