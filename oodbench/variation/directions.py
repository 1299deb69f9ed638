"""V^sup: the variation of the worst linear combination of the features."""

import torch
from torch import Tensor

from oodbench.variation.measures import measure

_PARENTS = 8
_CHILDREN = 32
_ROUNDS = 10


def sup_variation(features: Tensor, labels: Tensor, domains: Tensor, bandwidth: float | None = None) -> float:
    """A lower bound on V^sup: the largest total variation that a search over unit directions finds.

    It bounds the supremum for these samples. With more features than samples in a cell, some
    direction separates any two cells, and the figure says little about the population.
    """
    features = (features.cpu() if features.is_mps else features).detach().float()
    labels, domains = labels.to(features.device), domains.to(features.device)
    by_axis = measure(features, labels, domains, bandwidth)
    generator = torch.Generator(features.device).manual_seed(0)
    width = features.shape[1]
    axes = by_axis.variation.topk(min(_PARENTS, width)).indices
    best = torch.eye(width, device=features.device)[axes]
    starts = _mean_differences(features, labels, domains)
    found = by_axis.variation.max().item()
    for step in range(_ROUNDS):
        parents = best.repeat(_CHILDREN, 1)
        noise = torch.randn(parents.shape, generator=generator, device=features.device) / width**0.5
        directions = torch.nn.functional.normalize(torch.cat([best, starts, parents + 0.7**step * noise]), dim=1)
        top = measure(features @ directions.T, labels, domains, by_axis.bandwidth).variation.topk(len(best))
        best, starts, found = directions[top.indices], starts[:0], max(found, top.values[0].item())
    return found


def _mean_differences(features: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
    """From each class's mean to each of its domains' means."""
    differences = []
    for label in labels.unique():
        own, own_domains = features[labels == label], domains[labels == label]
        differences += [own[own_domains == domain].mean(dim=0) - own.mean(dim=0) for domain in own_domains.unique()]
    return torch.stack(differences)
