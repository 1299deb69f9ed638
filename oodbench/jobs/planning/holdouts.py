"""Which domains each of a sweep's runs trains on, and which it is tested on."""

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

    def stands_in_for(self, other: Holdout, target: int | None) -> bool:
        """Whether it is `other` with one more domain held out, as the leave-one-out rule needs."""
        domains = {*self.train_envs, *self.test_envs}
        return self.auxiliary and target in self.test_envs and domains == {*other.train_envs, target}


def indices(dataset: Dataset, domains: list[int | str]) -> list[int]:
    return sorted({dataset.domain_index(domain) for domain in domains})


def holdouts_of(sweep: Sweep, dataset: Dataset) -> list[Holdout]:
    names = list(dataset.domain_names)
    validating = _validating_envs(sweep, dataset)
    own_targets = [env for env, name in enumerate(names) if name in (dataset.test_domain, *dataset.test_domains)]
    sources = [env for env in range(len(names)) if env not in (*validating, *own_targets)]
    targets, chosen = indices(dataset, sweep.test_envs), indices(dataset, sweep.train_envs)
    if both := set(validating) & {*targets, *chosen}:
        raise UserError(f"{names[min(both)]} is a validation domain, so it cannot be trained or tested on")
    if own_targets and not set(targets) <= set(own_targets):
        raise UserError(f"{dataset.name}'s test domain is always {' or '.join(names[env] for env in own_targets)}")
    if not set(chosen) <= set(sources):
        raise UserError(f"{dataset.name} trains on {', '.join(names[env] for env in sources)} only")

    if sweep.split == "all":
        holdouts = [Holdout([env for env in range(len(names)) if env not in validating], [])]
    elif sweep.split == "single_source":
        targets = targets or own_targets or sources
        holdouts = [Holdout([env], [t for t in targets if t != env]) for env in chosen or sources if targets != [env]]
    elif sweep.split == "fixed" or own_targets:
        holdouts = [_fixed(names, chosen, sources, targets or own_targets)]
    else:
        holdouts = [Holdout([env for env in sources if env != target], [target]) for target in targets or sources]
    if not holdouts:
        raise UserError("train_envs and test_envs leave nothing to test on")
    if not holdouts[0].train_envs:
        raise UserError("test_envs and validation_envs leave no domain to train on")
    _check_rules(sweep, holdouts[0], bool(validating))
    needs_auxiliary = any(RULES[rule].reads_auxiliary_runs for rule in sweep.rules)
    return holdouts + _auxiliary(holdouts) if needs_auxiliary else holdouts


def _validating_envs(sweep: Sweep, dataset: Dataset) -> list[int]:
    if sweep.validation_envs and dataset.validation_domain:
        raise UserError(
            f"{dataset.name}'s validation domain is always {dataset.validation_domain}; drop validation_envs"
        )
    return indices(dataset, [dataset.validation_domain] if dataset.validation_domain else sweep.validation_envs)


def _fixed(names: list[str], chosen: list[int], sources: list[int], targets: list[int]) -> Holdout:
    if not targets:
        raise UserError("split = 'fixed' needs test_envs; to train on every domain, use split = 'all'")
    if both := set(chosen) & set(targets):
        raise UserError(f"{names[min(both)]} is in both train_envs and test_envs")
    return Holdout(chosen or [env for env in sources if env not in targets], targets)


def _auxiliary(holdouts: list[Holdout]) -> list[Holdout]:
    """Each holdout without one more of its training domains. Two targets share the run that holds out both."""
    pairs = {
        (tuple(sorted([target, other])), tuple(env for env in holdout.train_envs if env != other))
        for holdout in holdouts
        for target in holdout.test_envs
        for other in holdout.train_envs
    }
    return [Holdout(list(train_envs), list(pair), auxiliary=True) for pair, train_envs in sorted(pairs)]


def _check_rules(sweep: Sweep, holdout: Holdout, has_validation_domain: bool) -> None:
    if len(holdout.train_envs) < 2 and ("variation" in sweep.rules or sweep.variation.expansion):
        raise UserError("variation is undefined with one training domain")
    if sweep.variation.expansion and not holdout.test_envs:
        raise UserError("the expansion function needs a test domain")
    for name in sweep.rules:
        rule = RULES[name]
        if len(holdout.train_envs) < rule.min_domains:
            raise UserError(f"the {name} rule needs {rule.min_domains} or more training domains")
        if rule.needs_target and not holdout.test_envs:
            raise UserError(f"the {name} rule needs a test domain, and split = 'all' has none")
        if rule.tunes_on == "validation_domain" and not has_validation_domain:
            raise UserError(f"the {name} rule needs validation_envs")
        if rule.reads_auxiliary_runs and sweep.task == "domain_adaptation":
            raise UserError(f"the {name} rule does not go with domain_adaptation")
