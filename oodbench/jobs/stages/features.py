"""Embedding a dataset with a frozen backbone, into the feature cache."""

import math
from collections.abc import Sequence
from typing import Any

from oodbench.core.settings import Settings
from oodbench.datasets import Dataset
from oodbench.hparams import Hparams
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.trial_plan import TrialPlan
from oodbench.jobs.stages.base import Stage, Work
from oodbench.training.disk import feature_width
from oodbench.training.spec import FEATURES_REVISION, algorithm_class, needed_views

_IMAGES_PER_SHARD = 1300
_MAX_SHARDS = 32
_SMALLEST_SHARD, _SHARDS_OF_A_SMALL_DATASET = 250, 4
"""Each worker has only its share of the cores, so a single job would leave the others idle."""


class FeaturesSpec(Settings):
    algorithm: str
    hparams: dict[str, Any]
    precision: str
    """These three are of one of the runs that will read the embeddings."""
    trained_on: list[int]
    shard: int = 0
    shards: int = 1


class Features(Stage[FeaturesSpec]):
    name = "features"
    Spec = FeaturesSpec
    revision = FEATURES_REVISION
    fills_a_cache = True

    def jobs(self, trial: TrialPlan, algorithm: str, hparams: Hparams) -> list[Job]:
        """The shards that such a run needs. Other rows, draws, trials and targets get the same ones."""
        plan, dataset = trial.plan, trial.plan.dataset
        trial_seed = trial.trial_seed * dataset.varies_by_trial
        data = plan.data(trial_seed)
        n_images = sum(map(len, plan.contents(trial_seed).domains)) or sum(dataset.expected_sizes)
        fewest = min(_SHARDS_OF_A_SMALL_DATASET, n_images // _SMALLEST_SHARD) or 1
        shards = min(_MAX_SHARDS, max(fewest, math.ceil(n_images / _IMAGES_PER_SHARD)))
        trained_on = sorted({env for holdout in plan.holdouts for env in holdout.train_envs})
        spec = FeaturesSpec(algorithm=algorithm, hparams=hparams, precision=plan.sweep.precision, trained_on=trained_on)
        backbone = hparams["backbone"]
        network = (
            backbone,
            hparams["pretrained"],
            plan.weights(backbone, hparams["pretrained"]),
            spec.precision,
            algorithm_class(algorithm).tolerates_bf16,
        )
        views = [hparams["augmentation"], hparams["feature_views"], trained_on] if hparams["data_augmentation"] else []
        pixels = (dataset.name, data["fingerprint"], trial_seed, dataset.image_size)
        return [
            self.make_job(
                self.job_id(pixels, network, views, shard, shards),
                f"{dataset.name} through {backbone}, part {shard + 1} of {shards}",
                spec.model_copy(update={"shard": shard, "shards": shards}),
                data,
                [],
            )
            for shard in range(shards)
        ]

    def run(self, spec: FeaturesSpec, work: Work) -> None:
        from oodbench.training.features import FeatureCache
        from oodbench.training.models import Blueprint

        data, dataset = work.data, work.data.dataset
        blueprint = Blueprint(spec.algorithm, spec.hparams, (), 0, dataset.channels, dataset.image_size, spec.precision)
        cache = FeatureCache(data, spec.hparams, blueprint.hardware())
        cache.fill(needed_views(spec.hparams, len(data.contents.domains), spec.trained_on), spec.shard, spec.shards)

    def disk_bytes(self, specs: Sequence[FeaturesSpec], dataset: Dataset) -> int:
        sizes = dataset.expected_sizes
        # Rows on one backbone share their views.
        views = {
            (spec.hparams["backbone"], view and spec.hparams["augmentation"], view, env)
            for spec in specs
            for env, own in needed_views(spec.hparams, len(sizes), spec.trained_on).items()
            for view in own
        }
        return sum(4 * feature_width(backbone, dataset) * sizes[env] for backbone, *_, env in views)


FEATURES = Features()
