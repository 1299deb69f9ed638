"""Which domains each of a sweep's runs trains on, and which it is tested on."""

from itertools import combinations
from typing import NamedTuple

from oodbench.core.errors import UserError
from oodbench.datasets import Dataset
from oodbench.jobs.sweep_file import Sweep
from oodbench.results.rules import RULES


class Holdout(NamedTuple):
    train_envs: list[int]
    test_envs: list[int]
    auxiliary: bool = False

    @property
    def n_training(self) -> int:
        return len(self.train_envs) + self.auxiliary

    def stands_in_for(self, other: "Holdout", target: int) -> bool:
        """Whether it is `other` with one more domain held out, as the leave-one-out rule needs."""
        domains = {*self.train_envs, *self.test_envs}
        return self.auxiliary and target in self.test_envs and domains == {*other.train_envs, target}


def indices(dataset: Dataset, domains: list[int | str]) -> list[int]:
    return sorted({dataset.domain_index(domain) for domain in domains})


def holdouts_of(sweep: Sweep, dataset: Dataset) -> list[Holdout]:
    names = list(dataset.domain_names)
    fixed = [names.index(name) for name in (dataset.validation_domain, dataset.test_domain) if name]
    sources = [env for env in range(len(names)) if env not in fixed]
    possible_targets = [names.index(dataset.test_domain)] if dataset.test_domain else sources
    targets = indices(dataset, sweep.test_envs) or possible_targets
    if not set(targets) <= set(possible_targets):
        raise UserError(f"{dataset.name}'s test domain is always {dataset.test_domain}")
    if sweep.split == "single_source":
        chosen = indices(dataset, sweep.train_envs) or sources
        if not set(chosen) <= set(sources):
            raise UserError(f"{dataset.name} trains on {', '.join(names[env] for env in sources)} only")
        holdouts = [Holdout([env], [t for t in targets if t != env]) for env in chosen if targets != [env]]
    else:
        holdouts = [Holdout([env for env in sources if env != target], [target]) for target in targets]
    if not holdouts:
        raise UserError("train_envs and test_envs leave nothing to test on")
    _check_rules(sweep, len(holdouts[0].train_envs))
    if any(RULES[rule].reads_auxiliary_runs for rule in sweep.rules):
        for pair in combinations(sorted({*sources, *targets}), 2):
            if set(pair) & set(targets):
                holdouts.append(Holdout([env for env in sources if env not in pair], list(pair), auxiliary=True))
    return holdouts


def _check_rules(sweep: Sweep, n_training: int) -> None:
    if n_training < 2 and ("variation" in sweep.rules or sweep.variation.expansion):
        raise UserError("variation is undefined with one training domain")
    for rule in sweep.rules:
        if n_training < RULES[rule].min_domains:
            raise UserError(f"the {rule} rule needs {RULES[rule].min_domains} or more training domains")
