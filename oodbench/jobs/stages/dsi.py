"""DSI's jobs for one cell. Its last one is a post-hoc job like any other, but reads stored logits and needs no GPU."""

from collections.abc import Iterator
from typing import Any

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.dsi.options import Options
from oodbench.dsi.settings import ORIGINAL, SOURCES, Variant
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.holdouts import Holdout
from oodbench.jobs.planning.source_models import SourceModels
from oodbench.jobs.planning.trial_plan import Cell, TrialPlan
from oodbench.jobs.stages.diffusion import DIFFUSION
from oodbench.jobs.stages.posthoc import Posthoc, PosthocSpec
from oodbench.jobs.stages.select import SELECT
from oodbench.jobs.stages.transfer import TRANSFER


class DSIStage(Posthoc):
    name = "dsi"
    records = (layout.DSI_RESULTS,)
    uses_gpu = False
    is_light = True

    def cell_jobs(self, trial: TrialPlan, cell: Cell, name: str, method: str, options: dict[str, Any]) -> Iterator[Job]:
        models = SourceModels(trial.plan, Variant.parse(options, f"dsi.{name}"))
        options, fits = _with_sources(trial, cell, models, cell.holdout)
        row = self.row(trial, cell, name, method, models.determinants())
        tuned = len(Options.parse(options).settings()) > 1
        format_1 = trial.holdings.format_1
        earlier = format_1.adopt_dsi(row, models.variant) if self.revision == TRANSFER.revision == 1 else []
        for rule in trial.plan.sweep.rules:
            select = SELECT.job(trial, cell, rule)
            if any(
                format_1.dsi_serves(own, rule, cell.target, select.needs, cell.row.rule_settings) for own in earlier
            ):
                continue
            spec = self.spec(cell, row, options, rule, select, tuned)
            without, more_fits = _without_each(trial, cell, models, spec)
            spec = spec.model_copy(update={"options_without": without}) if without else spec
            needed = {fit.key: fit for fit in (*fits, *more_fits)}
            needs = [select.key, *needed]
            shards = TRANSFER.jobs(trial, cell, models, spec, row.recipe, needs)
            yield from (select, *needed.values(), *shards)
            yield self.job(trial, cell, row, spec, [shard.key for shard in shards])


def _with_sources(
    trial: TrialPlan, cell: Cell, models: SourceModels, holdout: Holdout
) -> tuple[dict[str, Any], list[Job]]:
    """The `Options` for a classifier that is trained on these domains, and the fits that they name."""
    groups = models.groups(holdout)
    fits = {
        source: DIFFUSION.job(trial, models, source, envs)
        for source, envs in groups.items()
        if source not in models.given
    }
    sources = [[source, fits[source].id if source in fits else models.given[source]] for source in groups]
    options = {"variant": models.variant.model_dump(exclude_unset=True), "sources": sources}
    corruption = cell.row.recipe.protocol.corruption
    return options | ({"corruption": str(corruption)} if corruption else {}), list(fits.values())


def _without_each(
    trial: TrialPlan, cell: Cell, models: SourceModels, spec: PosthocSpec
) -> tuple[dict[str, dict[str, Any]], list[Job]]:
    """The same for each training domain that is treated as unseen. No denoiser may have seen it either."""
    variant, options, fits = models.variant, {}, []
    named = {name for members in variant.choose.members or [variant.members] for name in members} - {ORIGINAL, SOURCES}
    if spec.held_out_envs and (named or variant.choose.every_subset):
        raise UserError(
            f"dsi.{spec.name}: the {spec.rule} rule chooses settings without each source in turn, "
            f"so members may name only {ORIGINAL!r} and {SOURCES!r}, and every_subset cannot be used"
        )
    for env in spec.held_out_envs:
        holdout = Holdout([other for other in spec.train_envs if other != env], [*cell.holdout.test_envs, env])
        options[str(env)], own = _with_sources(trial, cell, models, holdout)
        fits += own
    return options, fits


DSI = DSIStage()
