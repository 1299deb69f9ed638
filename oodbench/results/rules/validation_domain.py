"""Validation on domains that are neither trained nor tested on, as WILDS does."""

from collections.abc import Sequence

from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Run
from oodbench.results.rules.base import Candidate, held_out, rule


@rule(
    "{metric} on a labelled validation domain that is not trained on",
    no_candidate="the sweep has no validation domain",
    tunes_on="validation_domain",
    picks_any_step=False,
    applies_to=lambda run: bool(run.protocol.validating_envs),
    order=3,
)
def validation_domain(runs: Sequence[Run], target: int | None, settings: RuleSettings) -> list[Candidate]:
    return [
        candidate
        for run in runs
        if run.protocol.validating_envs
        for candidate in held_out(run, run.checkpoints, run.protocol.validating_envs, settings.metric)
    ]
