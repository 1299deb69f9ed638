"""Confidence scores in [0, 1], from an ensemble's [image, member, class] logits. None reads a label."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def max_prob(members: Tensor) -> Tensor:
    return members.mean(dim=1).softmax(dim=1).amax(dim=1)


def kl_uniform(members: Tensor) -> Tensor:
    """KL(p ‖ uniform), over its largest value log K."""
    entropy = torch.special.entr(members.mean(dim=1).softmax(dim=1)).sum(dim=1)
    return (1 - entropy / math.log(members.shape[2])).clamp(0, 1)


def likelihood(members: Tensor) -> Tensor:
    return members.softmax(dim=2).mean(dim=1).amax(dim=1)


CONFIDENCES: dict[str, Callable[[Tensor], Tensor]] = {
    "max_prob": max_prob,
    "kl_uniform": kl_uniform,
    "likelihood": likelihood,
}
