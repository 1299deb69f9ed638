"""One dataset of a sweep: its contents, its holdouts, and the protocols that its runs follow."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from oodbench.compute.machine import default_cache_dir
from oodbench.core.errors import UserError
from oodbench.core.wording import counted
from oodbench.datasets import Contents, DatasetRef, open_dataset
from oodbench.datasets.base import some_of
from oodbench.datasets.cautions import cautions_of
from oodbench.datasets.trial import TrialData
from oodbench.jobs.planning.holdouts import Holdout, holdouts_of, indices
from oodbench.jobs.planning.stated_roles import overruled, with_stated_roles
from oodbench.jobs.sweep_file import Sweep
from oodbench.networks import check_backbone
from oodbench.networks.weights import initial_weights
from oodbench.results.protocol import MIN_BF16_IMAGE_SIZE, Protocol
from oodbench.results.recipes import RuleSettings
from oodbench.results.rules import RULES

log = logging.getLogger(__name__)


class DatasetPlan:
    """Without `read_data` no image or weight is touched, and the ids are placeholders."""

    def __init__(self, sweep: Sweep, name: str, read_data: bool) -> None:
        self.read_data = read_data
        self.dataset = open_dataset(
            DatasetRef(
                name=name,
                data_dir=sweep.data_dir and str(Path(sweep.data_dir).expanduser().absolute()),
                cache_dir=str(Path(sweep.cache_dir or default_cache_dir()).expanduser().absolute()),
                # A corruption is applied to test images later, and changes no training job.
                options={key: value for key, value in sweep.dataset_options.items() if key != "corruption"},
            )
        )
        self.sweep = with_stated_roles(sweep, self.dataset)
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
        if self._contents:
            return contents
        log.info("%s", contents.summary(self.dataset.name))
        for remark in (*contents.differences, *contents.remarks):
            log.info("  note: %s", remark)
        # Always the first trial's split, so that all runs word a caution alike.
        data = TrialData(self.dataset, contents, 0, self.sweep.holdout_fraction)
        own = self.dataset.validation_domain
        validating = indices(self.dataset, [own] if own else self.sweep.validation_envs)
        self._refuse_empty_splits(data, validating)
        roles = [(holdout.train_envs, holdout.test_envs) for holdout in self.holdouts if not holdout.auxiliary]
        cautions = [
            *contents.cautions,
            *overruled(self.sweep, self.dataset, self.holdouts),
            *cautions_of(data, roles, validating),
        ]
        for caution in cautions:
            log.info("  caution: %s", caution.text)
        return replace(contents, cautions=cautions)

    def _refuse_empty_splits(self, data: TrialData, validating: list[int]) -> None:
        """A domain may be too small to hold images out, so long as each rule has some to read."""
        reads = {RULES[rule].tunes_on for rule in self.sweep.rules}
        needs_held_out = "validation" in reads or not validating
        splits = [data.split(env) for env in range(len(self.names))]
        for holdout in self.holdouts:
            if empty := [self.names[env] for env in holdout.train_envs if not len(splits[env].inside)]:
                raise UserError(
                    f"{some_of(empty)} cannot be trained on: every image has a copy that is marked val or test"
                )
            if needs_held_out and not any(len(splits[env].outside) for env in holdout.train_envs):
                domains = [data.contents.domains[env] for env in holdout.train_envs]
                sizes = some_of([f"{domain.name} has {counted(len(domain), 'image')}" for domain in domains])
                cause = "too few for a validation split"
                if any(domain.bundles is not None for domain in domains):
                    cause += " that keeps subjects and identical images together"
                if any(domain.stated_split is not None for domain in domains):
                    cause += ", and none is marked val"
                raise UserError(f"{self.describe(holdout)} has nothing to validate on: {sizes}, {cause}")
            has_oracle_images = any(len(data.test_split(env).outside) for env in holdout.test_envs)
            if "test_out" in reads and not holdout.auxiliary and not has_oracle_images:
                raise UserError(
                    f"the oracle has nothing to read in {some_of([self.names[env] for env in holdout.test_envs])}: "
                    "every image is scored, being marked test or one of too few to split"
                )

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
                stated_split=any(domain.stated_split is not None for domain in contents.domains),
                bit_depth=contents.bit_depth,
                cautions=list(contents.cautions),
            )
        return self._protocols[key]
