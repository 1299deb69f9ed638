"""DomainBed's training-domain validation."""

from collections.abc import Sequence

from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Run
from oodbench.results.rules.base import Candidate, rule
from oodbench.results.scores import validation_accuracy


@rule(
    "training-domain validation accuracy",
    no_candidate="no checkpoint was recorded",
    picks_any_step=False,
    applies_to=lambda run: True,
    order=0,
)
def validation(runs: Sequence[Run], target: int | None, settings: RuleSettings) -> list[Candidate]:
    return [
        Candidate(run, checkpoint, validation_accuracy(checkpoint, run.slot.train_envs))
        for run in runs
        for checkpoint in run.checkpoints
    ]
