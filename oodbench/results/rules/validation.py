"""DomainBed's training-domain validation."""

from collections.abc import Sequence

from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Run
from oodbench.results.rules.base import Candidate, held_out, rule


@rule(
    "training-domain validation {metric}",
    no_candidate="no checkpoint has a validation score",
    picks_any_step=False,
    applies_to=lambda run: True,
    order=0,
)
def validation(runs: Sequence[Run], target: int | None, settings: RuleSettings) -> list[Candidate]:
    return [
        candidate for run in runs for candidate in held_out(run, run.checkpoints, run.slot.train_envs, settings.metric)
    ]
