"""DomainBed's leave-one-domain-out cross-validation."""

from collections.abc import Sequence

from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Run
from oodbench.results.rules.base import Candidate, rule


@rule(
    "leave-one-domain-out cross-validation",
    no_candidate="the runs that hold out a second domain are missing",
    reads_auxiliary_runs=True,
    min_domains=2,
    needs_target=True,
    applies_to=lambda run: run.slot.auxiliary,
    order=2,
)
def leave_one_out(runs: Sequence[Run], target: int | None, settings: RuleSettings) -> list[Candidate]:
    """The score is the accuracy on each training domain of the runs that also held that domain out."""
    held_out_accuracy = {}
    for run in (run for run in runs if run.slot.auxiliary):
        (other,) = set(run.slot.test_envs) - {target}
        for checkpoint in run.checkpoints:
            held_out_accuracy[draw_of(run), checkpoint.step, other] = checkpoint.accuracy(other, "in")
    scored = []
    for run in (run for run in runs if not run.slot.auxiliary):
        for checkpoint in run.checkpoints:
            keys = [(draw_of(run), checkpoint.step, env) for env in run.slot.train_envs]
            if all(key in held_out_accuracy for key in keys):
                scored.append(Candidate(run, checkpoint, sum([held_out_accuracy[key] for key in keys]) / len(keys)))
    return scored


def draw_of(run: Run) -> tuple[str, str, int, str]:
    """Equal for a run and for those that stand in for it with a second domain held out."""
    return run.algorithm, run.protocol.key, run.slot.hparams_seed, run.hparams_text
