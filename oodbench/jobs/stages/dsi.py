"""DSI's jobs for one cell. Its last one is a post-hoc job like any other, but reads stored logits and needs no GPU."""

from collections.abc import Iterator
from typing import Any

from oodbench.core import layout
from oodbench.dsi.settings import Variant
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.source_models import SourceModels
from oodbench.jobs.planning.trial_plan import Cell, TrialPlan
from oodbench.jobs.stages.diffusion import DIFFUSION
from oodbench.jobs.stages.posthoc import Posthoc
from oodbench.jobs.stages.select import SELECT
from oodbench.jobs.stages.transfer import TRANSFER


class DSIStage(Posthoc):
    name = "dsi"
    records = (layout.DSI_RESULTS,)
    uses_gpu = False
    is_light = True

    def cell_jobs(self, trial: TrialPlan, cell: Cell, name: str, method: str, options: dict[str, Any]) -> Iterator[Job]:
        models = SourceModels(trial.plan, Variant.parse(options, f"dsi.{name}"))
        groups = models.groups(cell.holdout)
        fits = {
            source: DIFFUSION.job(trial, models, source, envs)
            for source, envs in groups.items()
            if source not in models.given
        }
        sources = [[source, fits[source].id if source in fits else models.given[source]] for source in groups]
        options = {"variant": models.variant.model_dump(exclude_unset=True), "sources": sources}
        row = self.row(trial, cell, name, method, models.determinants())
        tuned = len(models.variant.settings(list(groups))) > 1
        format_1 = trial.holdings.format_1
        earlier = format_1.adopt_dsi(row, models.variant) if self.revision == TRANSFER.revision == 1 else []
        for rule in trial.plan.sweep.rules:
            select = SELECT.job(trial, cell, rule)
            if any(
                format_1.dsi_serves(own, rule, cell.target, select.needs, cell.row.rule_settings) for own in earlier
            ):
                continue
            spec = self.spec(cell, row, options, rule, select, tuned)
            needs = [select.key, *(fit.key for fit in fits.values())]
            shards = TRANSFER.jobs(trial, cell, models, spec, row.recipe, needs)
            yield from (select, *fits.values(), *shards)
            yield self.job(trial, cell, row, spec, [shard.key for shard in shards])


DSI = DSIStage()
