"""One dataset of a sweep: its contents, its holdouts, and the protocols that its runs follow."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from oodbench.compute.machine import default_cache_dir
from oodbench.core.errors import UserError
from oodbench.core.wording import counted
from oodbench.datasets import Contents, DatasetRef, open_dataset
from oodbench.jobs.planning.holdouts import Holdout, holdouts_of, indices
from oodbench.jobs.sweep_file import Sweep
from oodbench.networks import check_backbone
from oodbench.networks.weights import initial_weights
from oodbench.results.protocol import MIN_BF16_IMAGE_SIZE, Protocol
from oodbench.results.recipes import RuleSettings

log = logging.getLogger(__name__)


class DatasetPlan:
    """Without `read_data` no image or weight is touched, and the ids are placeholders."""

    def __init__(self, sweep: Sweep, name: str, read_data: bool) -> None:
        self.sweep, self.read_data = sweep, read_data
        self.dataset = open_dataset(
            DatasetRef(
                name=name,
                data_dir=sweep.data_dir and str(Path(sweep.data_dir).expanduser().absolute()),
                cache_dir=str(Path(sweep.cache_dir or default_cache_dir()).expanduser().absolute()),
                options=sweep.dataset_options,
            )
        )
        if sweep.precision == "bf16" and self.dataset.image_size < MIN_BF16_IMAGE_SIZE:
            raise UserError(f"bf16 gradients are unreliable on images under {MIN_BF16_IMAGE_SIZE} pixels; use auto")
        self.names = list(self.dataset.domain_names)
        self._ref = self.dataset.ref.model_dump()
        self._contents: dict[int, Contents] = {}
        self._protocols: dict[tuple[Any, ...], Protocol] = {}
        self._weights: dict[tuple[str, bool], str | None] = {}

    @cached_property
    def holdouts(self) -> list[Holdout]:
        return holdouts_of(self.sweep, self.dataset)

    @cached_property
    def rule_settings(self) -> RuleSettings:
        variation = self.sweep.variation
        return RuleSettings(delta=variation.delta, r0=variation.r0, metric=self.sweep.metric or self.dataset.metric)

    def contents(self, trial_seed: int) -> Contents:
        trial_seed *= self.dataset.varies_by_trial
        if trial_seed not in self._contents:
            self._contents[trial_seed] = self._load(trial_seed) if self.read_data else Contents((), (), "")
        return self._contents[trial_seed]

    def _load(self, trial_seed: int) -> Contents:
        contents = self.dataset.load(trial_seed)
        for domain in contents.domains:
            if int(len(domain) * self.sweep.holdout_fraction) == 0:
                raise UserError(f"{domain.name} has {counted(len(domain), 'image')}, too few for a validation split")
        if not self._contents:
            log.info("%s", contents.summary(self.dataset.name))
            for remark in (*contents.differences, *contents.remarks):
                log.info("  note: %s", remark)
        return contents

    def data(self, trial_seed: int) -> dict[str, Any]:
        """What a job needs to open the same data, and to notice if it has changed."""
        return {
            "ref": self._ref,
            "fingerprint": self.contents(trial_seed).fingerprint,
            "trial_seed": trial_seed,
            "holdout_fraction": self.sweep.holdout_fraction,
        }

    def describe(self, holdout: Holdout) -> str:
        if self.sweep.split == "single_source":
            return f"{self.dataset.name} from {self.names[holdout.train_envs[0]]}"
        if not holdout.test_envs:
            return f"all of {self.dataset.name}"
        return f"{self.dataset.name} without {' and '.join(self.names[env] for env in holdout.test_envs)}"

    def weights(self, backbone: str, pretrained: bool) -> str | None:
        """A checksum of a backbone's initial weights. They are fetched here, as compute nodes may be offline."""
        if (backbone, pretrained) not in self._weights:
            cache_dir = Path(self.dataset.ref.cache_dir)
            check_backbone(backbone, pretrained, cache_dir)
            checksum = initial_weights(backbone, pretrained, cache_dir) if self.read_data else None
            self._weights[backbone, pretrained] = checksum
        return self._weights[backbone, pretrained]

    def protocol(self, network: Mapping[str, Any], steps: int | None = None) -> Protocol:
        sweep, dataset = self.sweep, self.dataset
        key = (steps, *network.items())
        if key not in self._protocols:
            contents = next(iter(self._contents.values()), None) or self.contents(0)
            self._protocols[key] = Protocol(
                dataset=dataset.name,
                data=contents.fingerprint,
                domains=self.names,
                origin=contents.origin,
                differences=list(contents.differences),
                image_size=dataset.image_size,
                network=dict(network),
                steps=steps or sweep.steps or dataset.steps,
                checkpoint_freq=sweep.checkpoint_freq or dataset.checkpoint_freq,
                first_checkpoint=sweep.first_checkpoint,
                holdout_fraction=sweep.holdout_fraction,
                max_test_images=sweep.max_test_images,
                max_validation_images=sweep.max_validation_images,
                precision=sweep.precision,
                variation_distance=sweep.variation.distance,
                variation_samples=sweep.variation.samples,
                validation_envs=indices(dataset, sweep.validation_envs),
                validation_domain=dataset.validation_domain,
                task=sweep.task,
                uda_holdout_fraction=sweep.uda_holdout_fraction,
                cautions=list(contents.cautions),
            )
        return self._protocols[key]
