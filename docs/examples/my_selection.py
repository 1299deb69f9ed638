"""A metric and a selection rule of your own."""

import numpy as np

from oodbench.results.metrics import metric
from oodbench.results.rules import held_out, rule


@metric("Brier score", lower_is_better=True, percent=False, needs_probabilities=True)
def brier(predictions):
    truth = np.eye(predictions.n_classes)[predictions.labels]
    return np.average(((predictions.probabilities - truth) ** 2).sum(axis=1), weights=predictions.weights)


@rule("training-domain validation {metric} at the last checkpoint", picks_any_step=False)
def last_step(runs, target, settings):
    return [pick for run in runs for pick in held_out(run, run.checkpoints[-1:], run.slot.train_envs, settings.metric)]
