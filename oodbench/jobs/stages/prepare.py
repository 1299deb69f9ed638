"""Decoding a dataset into the image cache."""

import logging
import math
from collections.abc import Sequence

from oodbench.core.settings import Settings
from oodbench.datasets import Dataset
from oodbench.datasets.cache import augmentation_side, fits
from oodbench.datasets.reading import decoding
from oodbench.datasets.trial import TrialData
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.trial_plan import TrialPlan
from oodbench.jobs.stages.base import Stage, Work, pixel_bytes
from oodbench.training.spec import reads_features

_WITH_AUGMENTED_COPY = 2.3
log = logging.getLogger(__name__)


class PrepareSpec(Settings):
    augmented: bool


class Prepare(Stage[PrepareSpec]):
    name = "prepare"
    Spec = PrepareSpec
    uses_gpu = False
    fills_a_cache = True

    def job(self, trial: TrialPlan) -> Job:
        dataset = trial.plan.dataset
        trial_seed = trial.trial_seed * dataset.varies_by_trial
        data = trial.plan.data(trial_seed)
        on_pixels = (hparams for _, draws in trial.draws for _, hparams in draws if not reads_features(hparams))
        spec = PrepareSpec(augmented=any(hparams["data_augmentation"] for hparams in on_pixels))
        job_id = self.job_id(dataset.name, data["fingerprint"], trial_seed, dataset.image_size, spec.model_dump())
        return self.make_job(job_id, dataset.name + f", trial {trial_seed}" * dataset.varies_by_trial, spec, data, [])

    def run(self, spec: PrepareSpec, work: Work) -> None:
        fill_cache(work.data, spec.augmented)

    def disk_bytes(self, specs: Sequence[PrepareSpec], dataset: Dataset) -> int:
        view = pixel_bytes(dataset, range(len(dataset.domain_names)))
        copies = sum(_WITH_AUGMENTED_COPY if spec.augmented and not dataset.small_images else 1 for spec in specs)
        return round(view * copies) if fits(view, math.inf) else 0


def fill_cache(data: TrialData, augmented: bool) -> None:
    size = data.dataset.image_size
    decoding.truncated_files.clear()
    for domain in data.contents.domains:
        data.cache.prepare(domain, [size, augmentation_side(domain, size) if augmented else size])
    if decoding.truncated_files:
        log.warning("%d truncated JPEGs were loaded as far as they go", len(decoding.truncated_files))


PREPARE = Prepare()
