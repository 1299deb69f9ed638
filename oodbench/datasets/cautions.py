"""What makes a sweep's figures untrustworthy, given the domains that its runs train and are tested on."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oodbench.core.errors import UserError
from oodbench.datasets.base import Caution, some_of, training_key
from oodbench.datasets.trial import TrialData

MAX_OF_A_KIND = 6
"""Every line of every record holds the cautions, so more than these are summed up in one."""
Roles = Sequence[tuple[Sequence[int], Sequence[int]]]
"""For each holdout, its training domains and its test domains."""
_SHARED = {
    "checksums": "are identical to images of the training domains",
    "subjects": "share a subject with the training domains",
}


class _Finding(NamedTuple):
    train_envs: Sequence[int]
    env: int
    values: np.ndarray
    """One for each of the domain's images that is concerned."""
    total: int


def cautions_of(data: TrialData, roles: Roles, validating: Sequence[int]) -> list[Caution]:
    """`data` is the first trial's. A test domain with none of the training classes is refused."""
    classes = data.contents.classes
    cautions = []
    unseen = list(_findings(data, roles, validating, "labels", wanted=False))
    _refuse_strangers(data, roles, unseen)
    cautions += _worded(
        data,
        unseen,
        validating,
        "are of classes that training never saw",
        lambda labels: some_of([classes[i] for i in np.unique(labels)]),
    )
    for field, claim in _SHARED.items():
        if all(getattr(domain, field) is not None for domain in data.contents.domains):
            cautions += _worded(data, list(_findings(data, roles, validating, field, wanted=True)), validating, claim)
            cautions += _on_both_sides(data, sorted({env for train_envs, _ in roles for env in train_envs}), field)
    return cautions


def _findings(data: TrialData, roles: Roles, validating: Sequence[int], field: str, wanted: bool) -> Iterator[_Finding]:
    """The tested and validating images whose value in `field` is among the training domains', or is not."""
    domains = data.contents.domains
    values, numbers = np.unique_inverse(np.concatenate([getattr(domain, field) for domain in domains]))
    by_env = np.split(numbers, np.cumsum([len(domain) for domain in domains])[:-1])
    trained = [np.unique(own[np.concatenate(data.split(env))]) for env, own in enumerate(by_env)]
    n_domains_with = np.bincount(np.concatenate(trained), minlength=len(values))
    is_real = (values != -1) | (field != "subjects")
    for train_envs, test_envs in roles:
        # Subtracting the few domains that are left out keeps leave-one-out linear in the images.
        left_out = [trained[env] for env in set(range(len(domains))) - set(train_envs)]
        counts = n_domains_with.copy()
        for own in left_out:
            counts[own] -= 1
        for env in (*test_envs, *validating):
            own = by_env[env][data.validation_images(env) if env in validating else data.tested_images(env)]
            concerned = own[((counts[own] > 0) == wanted) & is_real[own]]
            if len(concerned):
                yield _Finding(train_envs, env, values[concerned], len(own))


def _refuse_strangers(data: TrialData, roles: Roles, unseen: Sequence[_Finding]) -> None:
    """Among many test cameras, one that saw only a single rare class is no mistake."""
    strangers = {(training_key(one.train_envs), one.env): one for one in unseen if len(one.values) == one.total}
    for train_envs, test_envs in roles if strangers else ():
        key = training_key(train_envs)
        found = [strangers[key, env] for env in test_envs if (key, env) in strangers]
        for one in found:
            if len(found) == len(test_envs) or len(set(one.values)) > 1:
                domains, classes = data.contents.domains, data.contents.classes
                trained = np.unique(np.concatenate([domains[env].labels for env in train_envs]))
                raise UserError(
                    f"{domains[one.env].name} has no class in common with the training domains: it has "
                    f"{some_of([classes[i] for i in np.unique(one.values)])}, and they have "
                    f"{some_of([classes[i] for i in trained])}; name the classes alike, or choose other test_envs"
                )


def _worded(
    data: TrialData,
    findings: Sequence[_Finding],
    validating: Sequence[int],
    claim: str,
    detail: Callable[[np.ndarray], str] | None = None,
) -> list[Caution]:
    def text(one: _Finding) -> str:
        name = data.contents.domains[one.env].name
        return f"{len(one.values):,} of the {one.total:,} images of {name} {claim}" + (
            f" ({detail(one.values)})" if detail else ""
        )

    if len(findings) > MAX_OF_A_KIND:
        worst = max(findings, key=lambda one: len(one.values) / one.total)
        envs = {one.env for one in findings}
        return [Caution(text=f"In {len(envs):,} of the held-out domains some images {claim}; at worst, {text(worst)}")]
    return [
        Caution(
            text=text(one), target=None if one.env in validating else one.env, training=training_key(one.train_envs)
        )
        for one in findings
    ]


def _on_both_sides(data: TrialData, envs: Sequence[int], field: str) -> list[Caution]:
    """Only a published split has any."""
    columns = [getattr(data.contents.domains[env], field) for env in envs]
    splits = [data.split(env) for env in envs]
    inside, outside = (
        np.concatenate([column[split[side]] for column, split in zip(columns, splits, strict=True)]) for side in (0, 1)
    )
    if not (count := int((np.isin(outside, inside) & (outside != -1)).sum())):
        return []
    claim = "are identical to" if field == "checksums" else "share a subject with"
    text = f"In the first trial's split, {count:,} of {len(outside):,} held-out images {claim} one on the other side"
    return [Caution(text=text)]
