"""A results folder as tables, frames, figures and files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oodbench.core.errors import unknown
from oodbench.core.files import safe_name, whole
from oodbench.core.plugins import load_plugins
from oodbench.reports.formats.escaping import csv_text
from oodbench.reports.formats.latex import as_latex
from oodbench.reports.formats.markdown import as_markdown
from oodbench.reports.formats.text import as_text
from oodbench.reports.sheets import Cell, Column, Sheet, Spread, make_sheets
from oodbench.reports.tables import accuracy, details
from oodbench.reports.tables.published import published_table
from oodbench.reports.tables.table import Table
from oodbench.results.collection import Collection
from oodbench.results.launches import recalling_plugins
from oodbench.results.rules import RULES

if TYPE_CHECKING:
    import pandas as pd

    from oodbench.reports.figures.plots import Plot

FORMATS = ("text", "markdown", "latex", "csv", "json", "html")
TIDY_COLUMNS = (
    "dataset",
    "algorithm",
    "selection",
    "dsi",
    "train_domains",
    "test_domain",
    "n",
    "mean",
    "std",
    "stderr",
    "harness",
    "backbone",
    "steps",
    "protocol",
    "notes",
    "row",
    "posthoc",
)


class Report:
    """By default, the rules that the sweep named, or else all that its records allow."""

    def __init__(
        self,
        input_dir: str | Path,
        selection: Sequence[str] | None = None,
        delta: float | None = None,
        r0: float | None = None,
        spread: accuracy.SpreadName = "stderr",
        every_recipe: bool = False,
        plugins: Sequence[str | Path] = (),
    ) -> None:
        load_plugins(plugins)
        stated = {name: value for name, value in {"delta": delta, "r0": r0}.items() if value is not None}
        self.collection = Collection.read(Path(input_dir), every_recipe, stated)
        self.sheets, self.spread = make_sheets(self.collection), spread
        self._rules = {sheet: list(dict.fromkeys(selection or _default_rules(sheet))) for sheet in self.sheets}
        with recalling_plugins(self.collection.root):
            if strangers := {rule for rules in self._rules.values() for rule in rules} - set(RULES):
                raise RULES.unknown(min(strangers))

    def tables(self) -> list[Table]:
        tables = []
        for rule in dict.fromkeys(rule for rules in self._rules.values() for rule in rules):
            sheets = [sheet for sheet in self.sheets if rule in self._rules[sheet]]
            tables += [accuracy.accuracy_table(sheet, rule, self.spread) for sheet in sheets]
            if len(sheets) > 1:
                tables.append(accuracy.averages_table(sheets, rule, self.spread))
        for sheet, rules in self._rules.items():
            if {"validation", "variation"} <= set(rules):
                tables.append(accuracy.pooled_table(sheet, rules, self.spread))
        return tables

    def detail_tables(self) -> list[Table]:
        tables: list[Table | None] = []
        for sheet, rules in self._rules.items():
            tables += [published_table(sheet, rules), details.rule_quality_table(sheet, rules)]
            tables += [details.gains_table(sheet, rule) for rule in rules]
            tables += [details.winners_table(sheet, rule) for rule in rules]
        return [table for table in tables if table and table.rows]

    def cells(self, with_winners: bool = False) -> list[dict[str, Any]]:
        """One row for each cell of the accuracy tables, missing ones included."""
        return [
            _tidy(sheet, rule, row, variant, column)
            | (_winners(sheet.cell(rule, row, variant, column)) if with_winners else {})
            for sheet, rules in self._rules.items()
            for rule in rules
            for row in sheet.rows
            for variant in [None, *sheet.variants(rule)]
            for column in sheet.columns
        ]

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.cells(), columns=list(TIDY_COLUMNS))

    def records(self) -> "pd.DataFrame":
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

    def plots(self) -> "list[Plot]":
        import matplotlib

        from oodbench.reports.figures import dsi_plots, plots, selection_plots

        found: list[Plot] = []
        with matplotlib.rc_context(plots.STYLE):
            for sheet, rules in self._rules.items():
                found += dsi_plots.dsi_plots(sheet, rules[0], self.collection.root)
                found += selection_plots.selection_scatter(sheet)
                found += selection_plots.expansion_plot(sheet, self.collection.root)
                found += selection_plots.learning_curves(sheet, rules[0])
        return found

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

            return as_html(
                self.collection.root.resolve().name, self.tables(), self.detail_tables(), self.plots(), notes
            )
        writers = {"text": as_text, "markdown": as_markdown, "latex": as_latex}
        if output_format not in writers:
            raise unknown("format", output_format, FORMATS)
        return writers[output_format](self.tables() + (self.detail_tables() if with_details else []), notes)


def _default_rules(sheet: Sheet) -> list[str]:
    runs = [run for group in sheet.groups for run in group.runs]
    allowed = sorted(
        (rule for rule in RULES if any(map(RULES[rule].applies_to, runs))), key=lambda rule: RULES[rule].order
    )
    rows = {group.label: group.row for group in sheet.groups}
    return [rule for label in sheet.rows for rule in rows[label].selection or allowed or ["validation"]]


def _tidy(sheet: Sheet, rule: str, row: str, variant: str | None, column: Column) -> dict[str, Any]:
    cell, protocol = sheet.cell(rule, row, variant, column), sheet.protocol
    figures = Spread.of(cell.accuracies.values()) if cell.outcomes else (None, None, None)
    limit = [f"scored on at most {protocol.max_test_images:,} images"] if protocol.max_test_images else []
    recipe, picked = sheet.recipes[row], [outcome.pick.run.protocol for outcome in cell.outcomes.values()]
    backbones = [own.network["backbone"] for own in picked] or [(protocol.network | recipe.hparams)["backbone"]]
    values = [
        protocol.dataset,
        recipe.algorithm,
        rule,
        variant if sheet.is_dsi(variant) else "",
        ";".join(protocol.domains[env] for env in column.train_envs),
        protocol.domains[column.target],
        len(cell.outcomes),
        *(figure and round(figure, 10) for figure in figures),
        protocol.harness,
        ";".join(dict.fromkeys(backbones)),
        recipe.steps or protocol.steps,
        protocol.key,
        "; ".join([*cell.gaps, *protocol.differences, *limit]),
        row,
        variant or "",
    ]
    return dict(zip(TIDY_COLUMNS, values, strict=True))


def _winners(cell: Cell) -> dict[str, Any]:
    return {
        "trials": [
            {
                "trial_seed": trial,
                "accuracy": accuracy,
                "run_id": pick.run.id,
                "step": pick.checkpoint.step,
                "hparams": pick.run.hparams,
                "dsi": tried.as_json() if tried and applied and applied.method == "dsi" else None,
                "posthoc": tried and tried.as_json(),
            }
            for trial, (accuracy, pick, _, applied, tried) in cell.outcomes.items()
        ]
    }
