"""DomainBed's leave-one-domain-out cross-validation."""

import math
from collections import defaultdict
from collections.abc import Sequence

from oodbench.results.metrics import METRICS
from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Run
from oodbench.results.rules.base import Candidate, rule
from oodbench.results.scores import run_value


@rule(
    "leave-one-domain-out cross-validation",
    no_candidate="the runs that hold out a second domain are missing",
    tunes_on="leave_one_out",
    reads_auxiliary_runs=True,
    min_domains=2,
    needs_target=True,
    applies_to=lambda run: run.slot.auxiliary,
    order=2,
)
def leave_one_out(runs: Sequence[Run], target: int | None, settings: RuleSettings) -> list[Candidate]:
    """The score is the mean, over training domains, of the metric of the runs that also held that domain out."""
    sign = METRICS[settings.metric].sign
    unseen: dict[tuple[object, int], dict[int, float]] = defaultdict(dict)
    for run in (run for run in runs if run.slot.auxiliary):
        (other,) = set(run.slot.test_envs) - {target}
        unseen[draw_of(run), other] |= {
            checkpoint.step: sign * run_value(settings.metric, run, checkpoint, [other], "in")
            for checkpoint in run.checkpoints
        }
    scored = []
    for run in (run for run in runs if not run.slot.auxiliary):
        curves = [unseen[draw_of(run), env] for env in run.slot.train_envs]
        for checkpoint in (own for own in run.checkpoints if all(own.step in curve for curve in curves)):
            if values := [curve[checkpoint.step] for curve in curves if not math.isnan(curve[checkpoint.step])]:
                scored.append(Candidate(run, checkpoint, sum(values) / len(values)))
    return scored


def draw_of(run: Run) -> tuple[str, str, int, str]:
    """Equal for a run and for those that stand in for it with a second domain held out."""
    return run.algorithm, run.protocol.key, run.slot.hparams_seed, run.hparams_text
