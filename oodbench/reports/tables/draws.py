"""Each cell's hyperparameter draws, ranked by a rule."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from oodbench.reports.sheets import Sheet
from oodbench.reports.tables import captions
from oodbench.reports.tables.accuracy import title
from oodbench.reports.tables.estimates import MISSING, written
from oodbench.reports.tables.notes import table_notes
from oodbench.reports.tables.table import Table
from oodbench.reports.view import View
from oodbench.results.collection import Group
from oodbench.results.metrics import METRICS
from oodbench.results.predictions import Unavailable
from oodbench.results.rules import Candidate, best_of_each_run

DRAW_COLUMNS = (
    *("dataset", "row", "selection", "train_domains", "test_domain", "trial", "rank", "draw", "run_id", "step"),
    *("score", "metric", "test", "hparams"),
)


class Draw(NamedTuple):
    pick: Candidate
    """Its best checkpoint."""
    score: float
    """The rule's, in the direction of the metric that it selects by."""
    test: float | None


def ranked_draws(group: Group, rule: str, metric: str) -> list[Draw]:
    """The best first. Figures are fractions, as in the records."""
    sign, draws = METRICS[group.rule_settings.metric].sign, []
    for pick in best_of_each_run(group.candidates(rule)):
        test = math.nan
        if not group.protocol.corruption:  # A run scores clean images only.
            with suppress(Unavailable):
                test = pick.test_value(metric, group.target)
        draws.append(Draw(pick, sign * pick.score, None if math.isnan(test) else test))
    return draws


def draw_records(view: View) -> Iterator[dict[str, Any]]:
    """With `DRAW_COLUMNS`, and figures on the tables' scale."""
    sheet = view.sheet
    for row in sheet.rows:
        chooser, shown = METRICS[sheet.rule_settings[row].metric], METRICS[view.metric]
        for column in sheet.columns:
            for trial, outcome in sheet.cell(view.rule, row, None, column).outcomes.items():
                place = [sheet.title, row, view.rule, sheet.train_domains(column), sheet.test_domain(column), trial]
                for rank, (pick, score, test) in enumerate(ranked_draws(outcome.group, view.rule, view.metric), 1):
                    values = [*place, rank, pick.run.slot.hparams_seed, pick.run.id, pick.checkpoint.step]
                    values += [chooser.scale * score, view.metric, test and shown.scale * test, pick.run.hparams]
                    yield dict(zip(DRAW_COLUMNS, values, strict=True))


def draws_table(view: View) -> Table:
    sheet = view.sheet
    caption = (
        f"Each draw's best checkpoint, ranked by {captions.describe_rule(sheet, view.rule)}. Test is its"
        f" {captions.describe_metric(view.metric)} on {captions.scored_images(sheet)}; choosing by that column would"
        " spoil the result. Hyperparameters that never vary are left out."
    )
    header = ["Algorithm", "Test domain", "Trial", "Rank", "Draw", "Run", "Step", "Settings", "Score", "Test"]
    table = Table(f"{title(view)}, the draws ranked", caption, header, notes=table_notes(view), label_columns=8)
    varying = {row: varying_hparams(sheet, row) for row in sheet.rows}
    labels = {(sheet.train_domains(column), sheet.test_domain(column)): sheet.label(column) for column in sheet.columns}
    for draw in draw_records(view):
        table.add(
            draw["row"],
            labels[draw["train_domains"], draw["test_domain"]],
            *(str(draw[key]) for key in ("trial", "rank", "draw", "run_id", "step")),
            written_hparams(draw["hparams"], varying[draw["row"]]),
            written(draw["score"], sheet.rule_settings[draw["row"]].metric),
            MISSING if draw["test"] is None else written(draw["test"], view.metric),
        )
    return table


def varying_hparams(sheet: Sheet, row: str) -> list[str]:
    drawn = [run.hparams for run in sheet.runs(row)]
    names = dict.fromkeys(name for hparams in drawn[:1] for name in hparams)
    return [name for name in names if any(hparams.get(name) != drawn[0][name] for hparams in drawn)]


def written_hparams(hparams: dict[str, Any], names: list[str]) -> str:
    values = {name: hparams.get(name) for name in names}
    return ", ".join(f"{name} {own:.3g}" if isinstance(own, float) else f"{name} {own}" for name, own in values.items())
