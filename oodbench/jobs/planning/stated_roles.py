"""The roles that a file's stated split gives to whole domains, where the sweep gives them none."""

from collections.abc import Sequence
from typing import Any

from oodbench.datasets.base import TEST, TRAIN, VALIDATION, Caution, Dataset, some_of
from oodbench.jobs.planning.holdouts import Holdout, indices
from oodbench.jobs.sweep_file import Sweep


def with_stated_roles(sweep: Sweep, dataset: Dataset) -> Sweep:
    """Otherwise a hospital that is all `val` or `test` would be trained on."""
    names, parts = dataset.domain_names, dataset.stated_parts
    untrained = _untrained(dataset)
    if sweep.split == "all" or not untrained:
        return sweep
    targets, validating = indices(dataset, sweep.test_envs), indices(dataset, sweep.validation_envs)
    named = {*targets, *validating, *indices(dataset, sweep.train_envs)}
    update: dict[str, Any] = {}
    if not validating:
        validating = [env for env in untrained if env not in named and parts[names[env]] == {VALIDATION}]
        update["validation_envs"] = [names[env] for env in validating]
    # Where domains have both train and test rows, one without train rows is merely small.
    if not targets and not any({TRAIN, TEST} <= own for own in parts.values()):
        targets = [env for env in untrained if env not in named and TEST in parts[names[env]]]
        update["test_envs"] = [names[env] for env in targets]
    if "split" not in sweep.model_fields_set and targets and set(targets) <= set(untrained):
        update["split"] = "fixed"
    if update.get("split", sweep.split) != "leave_one_out" and not sweep.train_envs:
        left_out = {*untrained, *validating, *(() if sweep.split == "single_source" else targets)}
        update["train_envs"] = [name for env, name in enumerate(names) if env not in left_out]
    return sweep.model_copy(update=update)


def overruled(sweep: Sweep, dataset: Dataset, holdouts: Sequence[Holdout]) -> list[Caution]:
    trained = {env for holdout in holdouts for env in holdout.train_envs}
    names = [dataset.domain_names[env] for env in _untrained(dataset) if env in trained]
    if not names or sweep.split == "all":
        return []
    return [Caution(text=f"The sweep trains on {some_of(names)}, where no image is marked train")]


def _untrained(dataset: Dataset) -> list[int]:
    """None, if the file marks no image at all for training."""
    parts = dataset.stated_parts
    found = [env for env, name in enumerate(dataset.domain_names) if name in parts and TRAIN not in parts[name]]
    return found if len(found) < len(dataset.domain_names) else []
