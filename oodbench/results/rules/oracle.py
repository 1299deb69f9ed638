"""DomainBed's test-domain validation, with one query per run."""

from collections.abc import Sequence

from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Run
from oodbench.results.rules.base import Candidate, held_out, rule


@rule(
    "the oracle, which reads the test domain's held-out split at the last checkpoint",
    no_candidate="no run reached its last step with a score on the test domain's held-out split",
    tunes_on="test_out",
    picks_any_step=False,
    needs_target=True,
    applies_to=lambda run: any(f"env{env}_out_acc" in run.checkpoints[-1].values for env in run.slot.test_envs),
    order=9,
)
def oracle(runs: Sequence[Run], target: int | None, settings: RuleSettings) -> list[Candidate]:
    if target is None:
        return []
    whole = (run for run in runs if not run.diverged)
    return [candidate for run in whole for candidate in held_out(run, run.checkpoints[-1:], [target], settings.metric)]
