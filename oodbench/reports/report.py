"""A results folder as tables, frames, figures and files."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oodbench.core.errors import UserError, unknown
from oodbench.core.files import safe_name, whole
from oodbench.core.plugins import load_plugins
from oodbench.reports.formats.escaping import csv_text
from oodbench.reports.formats.latex import as_booktabs, as_latex
from oodbench.reports.formats.markdown import as_markdown
from oodbench.reports.formats.text import as_text
from oodbench.reports.prediction_file import write_predictions
from oodbench.reports.sheets import Sheet, make_sheets
from oodbench.reports.tables import details, differences, draws, overviews
from oodbench.reports.tables.accuracy import accuracy_table, balanced_table
from oodbench.reports.tables.estimates import SpreadName
from oodbench.reports.tables.published import published_table
from oodbench.reports.tables.table import Table
from oodbench.reports.tidy import TIDY_COLUMNS, tidy, winners
from oodbench.reports.view import View, views_of
from oodbench.results.collection import Collection
from oodbench.results.launches import recalling_plugins
from oodbench.results.metrics import check_metric
from oodbench.results.posthoc import AS_TRAINED
from oodbench.results.rules import RULES

if TYPE_CHECKING:
    import pandas as pd

    from oodbench.reports.figures.plots import Plot

FORMATS = ("text", "markdown", "latex", "booktabs", "csv", "json", "html")
_WRITERS = {"text": as_text, "markdown": as_markdown, "latex": as_latex, "booktabs": as_booktabs}


class Report:
    """By default it has the sweep's metric and baseline, and its rules, or else all that its records allow."""

    def __init__(
        self,
        input_dir: str | Path,
        selection: Sequence[str] | None = None,
        delta: float | None = None,
        r0: float | None = None,
        spread: SpreadName = "stderr",
        every_recipe: bool = False,
        plugins: Sequence[str | Path] = (),
        metric: str | None = None,
        baseline: str | None = None,
        pictures: bool = True,
    ) -> None:
        load_plugins(plugins)
        self.pictures = pictures
        """Whether figures and the HTML report may show the data's pictures, and their names."""
        stated = {name: value for name, value in {"delta": delta, "r0": r0}.items() if value is not None}
        self.collection = Collection.read(Path(input_dir), every_recipe, stated)
        self.sheets, self.spread, self._metric = make_sheets(self.collection), spread, metric
        self._rules = {sheet: list(dict.fromkeys(selection or _default_rules(sheet))) for sheet in self.sheets}
        with recalling_plugins(self.collection.root):
            if strangers := {rule for rules in self._rules.values() for rule in rules} - set(RULES):
                raise RULES.unknown(min(strangers))
            for name in [metric or "accuracy", *(name for sheet in self.sheets for name in sheet.metrics)]:
                check_metric(name)
        if baseline is not None and baseline not in (rows := {row for sheet in self.sheets for row in sheet.rows}):
            raise unknown("baseline row", baseline, rows)
        self.views = [view for sheet, rules in self._rules.items() for view in views_of(sheet, rules, metric, baseline)]
        """One for each main table."""

    def tables(self, with_bold: bool = False) -> list[Table]:
        """Bold takes a paired comparison for every entry, so it is worked out only on request."""
        tables: list[Table | None] = []
        for views in _grouped(self.views, lambda view: view.rule):
            for view in views:
                tables.append(accuracy_table(view, self.spread, with_bold))
                lacks_balanced = self._metric is None and "balanced_accuracy" not in view.sheet.metrics
                if lacks_balanced and view.metric == view.sheet.metrics[0] and view.imbalanced_columns:
                    tables.append(balanced_table(view, self.spread, with_bold))
                tables += [differences.baseline_table(view), differences.posthoc_table(view)]
            tested = [view for view in views if view.sheet.has_targets]
            if len({view.sheet for view in tested}) > 1:
                tables.append(overviews.averages_table(tested, self.spread))
        for views in self._by_sheet():
            can_pool = len(views[0].sheet.metrics) == 1 and not views[0].sheet.corruption
            if can_pool and {"validation", "variation"} <= {view.rule for view in views}:
                tables.append(overviews.pooled_table(views, self.spread))
        return [table for table in tables if table]

    def detail_tables(self) -> list[Table]:
        tables: list[Table | None] = []
        for views in self._by_sheet():
            sheet, protocol = views[0].sheet, views[0].sheet.protocol
            if sheet.has_targets and not sheet.corruption:
                is_usual = not (protocol.stated_split or protocol.uda_holdout_fraction or protocol.validation_envs)
                if is_usual and {views[0].metric, *sheet.metrics} == {"accuracy"}:
                    tables.append(published_table(sheet, self._rules[sheet]))
                tables.append(details.rule_quality_table(views))
            tables += [*map(details.gains_table, views), *map(details.winners_table, views)]
        return [table for table in tables if table and table.rows]

    def _by_sheet(self) -> list[list[View]]:
        return _grouped(self.views, lambda view: (view.sheet, view.metric))

    def cells(self, with_winners: bool = False) -> list[dict[str, Any]]:
        """One row for each cell of the main tables, missing ones included."""
        return [
            tidy(view, line, column) | ({"trials": winners(view.cell(line, column))} if with_winners else {})
            for view in self.views
            for line in view.lines
            for column in view.sheet.columns
        ]

    def save_predictions(self, path: str | Path) -> list[str]:
        """As CSV. Returns notes on the models that stored none."""
        views = [same[0] for same in _grouped(self.views, lambda view: (view.sheet, view.rule))]
        return write_predictions(self.collection.root, views, Path(path))

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.cells(), columns=list(TIDY_COLUMNS))

    def records(self) -> pd.DataFrame:
        """One row for each checkpoint of each finished run."""
        import pandas as pd

        rows = []
        for run in self.collection.runs:
            shared = {
                "run_id": run.id,
                "dataset": run.protocol.dataset,
                "protocol": run.protocol.key,
                "algorithm": run.algorithm,
                **run.slot._asdict(),
            }
            shared |= {f"hparams.{name}": value for name, value in run.hparams.items()}
            rows += [shared | checkpoint.values for checkpoint in run.checkpoints]
        return pd.DataFrame(rows)

    def plots(self) -> Iterator[Plot]:
        from oodbench.reports.figures.gallery import all_plots

        return all_plots(self.views, self.collection.root, self.pictures)

    def save_figures(self, folder: str | Path) -> list[Path]:
        """Each figure as PNG and PDF. Returns the PNG files."""
        stems: list[str] = []
        for plot in self.plots():
            stem = safe_name(plot.title)[:200]
            stems.append(f"{stem}_{len(stems)}" if stem in stems else stem)
            for suffix in ("png", "pdf"):
                with whole(Path(folder, f"{stems[-1]}.{suffix}")) as scratch:
                    scratch.write_bytes(plot.rendered(suffix))
        return [Path(folder, f"{stem}.png") for stem in stems]

    def render(self, output_format: str = "text", with_details: bool = False) -> str:
        notes = self.collection.notes
        if output_format == "csv":
            return csv_text(TIDY_COLUMNS, self.cells())
        if output_format == "json":
            return json.dumps({"cells": self.cells(with_winners=True), "notes": notes}, indent=1) + "\n"
        if output_format == "html":
            from oodbench.reports.formats.page import as_html

            tables = self.tables(with_bold=True)
            return as_html(self.collection.root, self.views, tables, self.detail_tables(), notes, self.pictures)
        tables = self.tables(with_bold=output_format != "text")
        return _writer(output_format)(tables + (self.detail_tables() if with_details else []), notes)

    def render_top_hparams(self, output_format: str = "text") -> str:
        """Each cell's draws, ranked."""
        notes, records = self.collection.notes, (draw for view in self.views for draw in draws.draw_records(view))
        if output_format == "csv":
            return csv_text(draws.DRAW_COLUMNS, (draw | {"hparams": json.dumps(draw["hparams"])} for draw in records))
        if output_format == "json":
            return json.dumps({"draws": list(records), "notes": notes}, indent=1) + "\n"
        if output_format == "html":
            raise UserError("--top_hparams comes in every format but html")
        return _writer(output_format)([draws.draws_table(view) for view in self.views], notes)


def _writer(output_format: str) -> Callable[[Sequence[Table], Sequence[str]], str]:
    if output_format not in _WRITERS:
        raise unknown("format", output_format, FORMATS)
    return _WRITERS[output_format]


def _grouped(views: Sequence[View], key: Callable[[View], Hashable]) -> list[list[View]]:
    groups = defaultdict(list)
    for view in views:
        groups[key(view)].append(view)
    return list(groups.values())


def _default_rules(sheet: Sheet) -> list[str]:
    if AS_TRAINED in sheet.posthoc_rows:
        return sheet.posthoc_rows[AS_TRAINED].rules
    runs = [run for group in sheet.groups for run in group.runs]
    allowed = sorted(
        (rule for rule in RULES if any(map(RULES[rule].applies_to, runs))), key=lambda rule: RULES[rule].order
    )
    rows = {group.label: group.row for group in sheet.groups}
    return [rule for label in sheet.rows for rule in rows[label].selection or allowed or ["validation"]]
