"""Quantities that several algorithms share."""

from collections.abc import Sequence

from oodbench.algorithms.base import Batch
from oodbench.core.deferred import F, torch

MMD_GAMMAS = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)


def coral(features: torch.Tensor, groups: torch.Tensor, n_groups: int) -> torch.Tensor:
    """Mean over pairs of groups of the mean squared difference of their means, and of their covariances."""
    members = one_hot(groups, n_groups, features).T
    sizes = members.sum(dim=1, keepdim=True)
    means = members @ features / sizes
    centred = features - means[groups]
    # <cov A, cov B> is the sum of squared row products, so no d x d matrix is ever formed.
    weights = members / (sizes - 1)
    covariance_products = weights @ (centred @ centred.T).square() @ weights.T
    means = means - means.mean(dim=0)
    width = features.shape[1]
    return _mean_pair_distance(means @ means.T / width + covariance_products / width**2)


def mmd(
    features: torch.Tensor, groups: torch.Tensor, n_groups: int, gammas: Sequence[float] = MMD_GAMMAS
) -> torch.Tensor:
    """Mean over pairs of groups of the squared maximum mean discrepancy, with a sum of Gaussian kernels."""
    centred = features - features.mean(dim=0)
    distances = _squared_distances(centred @ centred.T).clamp(min=0)
    kernel = torch.stack([torch.exp(-gamma * distances) for gamma in gammas]).sum(dim=0)
    members = one_hot(groups, n_groups, features).T
    weights = members / members.sum(dim=1, keepdim=True)
    return _mean_pair_distance(weights @ kernel @ weights.T)


def _squared_distances(products: torch.Tensor) -> torch.Tensor:
    """Norms come from the same matrix, which makes the diagonal exactly zero."""
    norms = products.diagonal()
    return norms[:, None] + norms - 2 * products


def _mean_pair_distance(products: torch.Tensor) -> torch.Tensor:
    return _squared_distances(products).sum() / max(1, len(products) * (len(products) - 1))


def one_hot(indices: torch.Tensor, count: int, like: torch.Tensor) -> torch.Tensor:
    return (indices[..., None] == torch.arange(count, device=indices.device)).to(like.dtype)


def logit_gradients(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each row's gradient of its own cross-entropy with respect to its logits."""
    return F.softmax(logits, dim=-1) - one_hot(labels, logits.shape[-1], logits)


def irm(batch: Batch, logits: torch.Tensor) -> torch.Tensor:
    """Mean over domains of the product of two half-batch gradients with respect to a scale on the logits."""
    slopes = batch.by_domain((logits * logit_gradients(logits, batch.y)).sum(dim=1))
    return (slopes[:, ::2].mean(dim=1) * slopes[:, 1::2].mean(dim=1)).mean()


def masked_logsumexp(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """By row. An empty row gives a finite value and gradient, for the caller to leave out."""
    return scores.masked_fill(~mask, -1e30).logsumexp(dim=1)


def masked_mean(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def same_value(values: torch.Tensor) -> torch.Tensor:
    return values[:, None] == values


def other_rows(batch: Batch) -> torch.Tensor:
    return ~torch.eye(len(batch.y), dtype=torch.bool, device=batch.y.device)


def shuffled_within_class(batch: Batch) -> torch.Tensor:
    """The rows sorted by label, in random order within each label."""
    return (batch.y * len(batch.y) + batch.tensor(batch.random.permutation(len(batch.y)))).argsort()
