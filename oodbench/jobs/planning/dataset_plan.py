"""The prepare and train jobs of one dataset."""

import logging
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from oodbench.compute.machine import default_cache_dir
from oodbench.core.errors import UserError
from oodbench.core.hashing import digest, model_checksum, seed_hash
from oodbench.core.plugins import code_version
from oodbench.core.wording import counted
from oodbench.datasets import Contents, DatasetRef, open_dataset
from oodbench.hparams import Hparams
from oodbench.jobs.graph import Job
from oodbench.jobs.sweep_file import Sweep
from oodbench.networks import check_backbone
from oodbench.results.protocol import MIN_BF16_IMAGE_SIZE, NETWORK_HPARAMS, Protocol
from oodbench.training.spec import SWAD_SUFFIX, algorithm_class

log = logging.getLogger(__name__)


class Holdout(NamedTuple):
    train_envs: list[int]
    test_envs: list[int]
    auxiliary: bool = False


class DatasetPlan:
    """Without `read_data` no image is touched, and the ids are placeholders."""

    def __init__(self, sweep: Sweep, name: str, read_data: bool) -> None:
        self.sweep = sweep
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
        self.read_data = read_data
        self._ref = self.dataset.ref.model_dump()
        self._contents: dict[int, Contents] = {}
        self._protocols: dict[tuple[Any, ...], tuple[str, dict[str, Any]]] = {}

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
        fingerprint = self.contents(trial_seed).fingerprint
        holdout_fraction = self.sweep.holdout_fraction
        return {
            "ref": self._ref,
            "fingerprint": fingerprint,
            "trial_seed": trial_seed,
            "holdout_fraction": holdout_fraction,
        }

    def holdouts(self) -> list[Holdout]:
        dataset, sweep = self.dataset, self.sweep
        fixed = [self.names.index(name) for name in (dataset.validation_domain, dataset.test_domain) if name]
        sources = [env for env in range(len(self.names)) if env not in fixed]
        possible_targets = fixed[-1:] or sources
        targets = self.indices(sweep.test_envs) or possible_targets
        if not set(targets) <= set(possible_targets):
            raise UserError(f"{dataset.name}'s test domain is always {dataset.test_domain}")
        if sweep.split == "single_source":
            chosen = self.indices(sweep.train_envs) or sources
            if not set(chosen) <= set(sources):
                raise UserError(f"{dataset.name} trains on {', '.join(self.names[env] for env in sources)} only")
            holdouts = [Holdout([env], [t for t in targets if t != env]) for env in chosen if targets != [env]]
        else:
            holdouts = [Holdout([env for env in sources if env != target], [target]) for target in targets]
        if not holdouts:
            raise UserError("train_envs and test_envs leave nothing to test on")
        if len(holdouts[0].train_envs) < 2:
            if "variation" in sweep.rules or sweep.variation.expansion:
                raise UserError("variation is undefined with one training domain")
            if "leave_one_out" in sweep.rules:
                raise UserError("the leave_one_out rule needs two or more training domains")
        if "leave_one_out" in sweep.rules:
            for pair in combinations(sorted({*sources, *targets}), 2):
                if set(pair) & set(targets):
                    holdouts.append(Holdout([env for env in sources if env not in pair], list(pair), auxiliary=True))
        return holdouts

    def indices(self, domains: list[int | str]) -> list[int]:
        return sorted({self.dataset.domain_index(domain) for domain in domains})

    def prepare_job(self, trial_seed: int, augmented: bool) -> Job:
        trial_seed *= self.dataset.varies_by_trial
        spec = {"augmented": augmented}
        data = self.data(trial_seed)
        job_id = digest("prepare", self.dataset.name, data["fingerprint"], trial_seed, self.dataset.image_size, spec)
        label = self.dataset.name + f", trial {trial_seed}" * self.dataset.varies_by_trial
        return Job("prepare", job_id, label, spec, data, [])

    def train_job(
        self,
        algorithm: str,
        holdout: Holdout,
        trial_seed: int,
        hparams_seed: int,
        hparams: Hparams,
        search: str,
        needs: list[str],
        seed: int | None = None,
    ) -> Job:
        sweep, cls = self.sweep, algorithm_class(algorithm)
        cls.check(hparams, len(holdout.train_envs))
        protocol_id, protocol = self._protocol(hparams, trial_seed)
        if seed is None:
            # An algorithm and its SWAD version share a seed, so that they are compared on the same batches.
            key = (self.dataset.name, algorithm.removesuffix(SWAD_SUFFIX), holdout.test_envs, hparams_seed, trial_seed)
            seed = seed_hash(*key, sweep.seed) if sweep.seed else seed_hash(*key)
        # The leave-one-out rule can pick any step, by figures that this run never sees.
        keep = "all" if sweep.dsi and "leave_one_out" in sweep.rules else sweep.keep_checkpoints
        spec = {
            "algorithm": algorithm,
            "code": code_version(cls),
            "hparams": hparams,
            "hparams_seed": hparams_seed,
            "trial_seed": trial_seed,
            "seed": seed,
            **holdout._asdict(),
            "keep": "none" if holdout.auxiliary else keep,
            "score_training_splits": sweep.score_training_splits,
        }
        job_id = digest("train", protocol_id, spec)
        label = f"{algorithm} on {self.describe(holdout)}, draw {hparams_seed}, trial {trial_seed}"
        # Delta stays out of the id: the per-feature measures are stored, and any delta can be applied to them.
        spec |= {"protocol": protocol, "delta": sweep.variation.delta, "search": search}
        return Job("train", job_id, label, spec, self.data(trial_seed), needs)

    def describe(self, holdout: Holdout) -> str:
        if self.sweep.split == "single_source":
            return f"{self.dataset.name} from {self.names[holdout.train_envs[0]]}"
        return f"{self.dataset.name} without {' and '.join(self.names[env] for env in holdout.test_envs)}"

    def _protocol(self, hparams: Hparams, trial_seed: int) -> tuple[str, dict[str, Any]]:
        network = {name: hparams[name] for name in NETWORK_HPARAMS}
        key = tuple(network.values())
        if key not in self._protocols:
            check_backbone(network["backbone"], network["pretrained"], Path(self.dataset.ref.cache_dir))
            if (folder := network["backbone"].removeprefix("local-dir:")) != network["backbone"]:
                if not Path(folder).is_dir():
                    raise UserError(f"the backbone's folder {folder} does not exist")
                network["weights"] = model_checksum(Path(folder))
            sweep, dataset, contents = self.sweep, self.dataset, self.contents(trial_seed)
            protocol = Protocol(
                dataset=dataset.name,
                data=contents.fingerprint,
                domains=self.names,
                origin=contents.origin,
                differences=list(contents.differences),
                image_size=dataset.image_size,
                network=network,
                steps=sweep.steps or dataset.steps,
                checkpoint_freq=sweep.checkpoint_freq or dataset.checkpoint_freq,
                first_checkpoint=sweep.first_checkpoint,
                holdout_fraction=sweep.holdout_fraction,
                max_test_images=sweep.max_test_images,
                max_validation_images=sweep.max_validation_images,
                precision=sweep.precision,
                variation_distance=sweep.variation.distance,
                variation_samples=sweep.variation.samples,
            )
            self._protocols[key] = protocol.key, protocol.model_dump()
        return self._protocols[key]
