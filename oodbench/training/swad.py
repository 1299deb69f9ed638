"""Cha et al., SWAD: Domain Generalization by Seeking Flat Minima, NeurIPS 2021.

The weights of every step are averaged, from the validation loss's first optimum until it has stayed
above a tolerance for a while.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oodbench.algorithms import Algorithm, Batch
from oodbench.hparams import Hparams
from oodbench.networks.featurizer import batch_norms

Segment = dict[str, Any]
"""The mean weights over the steps from `first` to `last`, and the validation loss at its end."""


class Swad:
    def __init__(self, weights: list[Tensor], hparams: Hparams) -> None:
        self._weights = weights
        self._optimum_patience = hparams["swad_n_converge"]
        self._overfit_patience = hparams["swad_n_tolerance"]
        self._tolerance = 1 + hparams["swad_tolerance_ratio"]
        self.state: dict[str, Any] = {"open": None, "undecided": [], "accepted": None, "threshold": None, "over": False}

    def restore(self, state: dict[str, Any]) -> None:
        self.state = state
        for segment in filter(None, [state["open"], state["accepted"], *state["undecided"]]):
            segment["mean"] = [mean.to(live.device) for mean, live in zip(segment["mean"], self._weights, strict=True)]

    def add_step(self, step: int) -> None:
        self.state["open"] = _joined(self.state["open"], {"mean": self._weights, "first": step, "last": step})

    def end_segment(self, validation_loss: float) -> None:
        state, undecided = self.state, self.state["undecided"]
        undecided.append({**state["open"], "loss": validation_loss})
        state["open"] = None
        if state["threshold"] is None:
            del undecided[: -self._optimum_patience]
            losses = [segment["loss"] for segment in undecided]
            if len(losses) == self._optimum_patience and losses[0] == min(losses):
                state["threshold"] = self._tolerance * sum(losses) / len(losses)
            return
        recent = undecided[-self._overfit_patience :]
        if len(recent) == self._overfit_patience and min(s["loss"] for s in recent) > state["threshold"]:
            del undecided[-self._overfit_patience :]
            state["over"] = True
        while len(undecided) >= self._overfit_patience:
            state["accepted"] = _joined(state["accepted"], undecided.pop(0))

    def adopt_average(self) -> tuple[int, int]:
        """Load the average into the model; return its first and last step. With no optimum, the last segment's."""
        average = self.state["accepted"]
        for segment in self.state["undecided"][-1 if self.state["threshold"] is None else 0 :]:
            average = _joined(average, segment)
        torch._foreach_copy_(self._weights, average["mean"])
        return average["first"], average["last"]


def _joined(earlier: Segment | None, later: Segment) -> Segment:
    if earlier is None:
        return {**later, "mean": [tensor.clone() for tensor in later["mean"]]}
    share = (later["last"] - later["first"] + 1) / (later["last"] - earlier["first"] + 1)
    torch._foreach_lerp_(earlier["mean"], later["mean"], share)
    return {**earlier, "last": later["last"]}


@torch.no_grad()
def refresh_batch_norm(algorithm: Algorithm, batches: Iterable[Batch]) -> None:
    """Averaged weights have statistics that none of the averaged models had. Layers in eval() keep theirs."""
    live = [norm for norm in batch_norms(algorithm.modules()) if norm.training]
    for norm in live:
        norm.reset_running_stats()
        norm.momentum = None
    for batch in batches if any(norm.track_running_stats for norm in live) else ():
        algorithm.infer(batch.x)
