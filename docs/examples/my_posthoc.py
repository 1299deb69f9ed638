"""A post-hoc method and a selection rule."""

import torch

from oodbench.posthoc import METHODS, Method, Settings
from oodbench.results.rules import Candidate, rule


@METHODS.register
class Brighten(Method):
    class Setting(Settings):
        gamma: float = 0.8

    def logits(self, images, setting):
        return torch.cat([self.model(batch**setting.gamma) for batch in images.batches(64, self.model.device)])


@rule("the lowest validation accuracy among the training domains")
def worst_domain(runs, target, settings):
    return [
        Candidate(run, checkpoint, min(checkpoint.accuracy(env, "out") for env in run.slot.train_envs))
        for run in runs
        for checkpoint in run.checkpoints
    ]
