"""A results folder as tables, frames, figures and files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oodbench.core.errors import unknown
from oodbench.core.files import safe_name, whole
from oodbench.reports.formats.escaping import csv_text
from oodbench.reports.formats.latex import as_latex
from oodbench.reports.formats.markdown import as_markdown
from oodbench.reports.formats.text import as_text
from oodbench.reports.sheets import Cell, Column, Sheet, Spread, make_sheets
from oodbench.reports.tables import accuracy, details
from oodbench.reports.tables.published import published_table
from oodbench.reports.tables.table import Table
from oodbench.results.collection import Collection
from oodbench.results.rules import RULES, RuleSettings, check_rule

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
    ) -> None:
        for rule in selection or ():
            check_rule(rule)
        self.collection = Collection.read(Path(input_dir))
        stated = {name: value for name, value in {"delta": delta, "r0": r0}.items() if value is not None}
        settings = RuleSettings.parse(self.collection.rule_settings.model_dump() | stated)
        self.sheets, self.spread = make_sheets(self.collection, settings), spread
        chosen = list(dict.fromkeys(selection or self.collection.selection or ()))
        self._rules = {sheet: chosen or _supported_rules(sheet) for sheet in self.sheets}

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
            _tidy(sheet, rule, algorithm, variant, column)
            | (_winners(sheet.cell(rule, algorithm, variant, column)) if with_winners else {})
            for sheet, rules in self._rules.items()
            for rule in rules
            for algorithm in sheet.algorithms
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
                **run.slot._asdict(),
                "hparams_seed": run.hparams_seed,
            }
            shared |= {f"hparams.{name}": value for name, value in run.hparams.items()}
            rows += [shared | record for record in run.checkpoints]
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


def _supported_rules(sheet: Sheet) -> list[str]:
    runs = [run for group in sheet.groups for run in group.runs]
    supported = {
        "variation": any("variation" in run.checkpoints[0] for run in runs),
        "leave_one_out": any(run.auxiliary for run in runs),
    }
    return [rule for rule in RULES if supported.get(rule, True)]


def _tidy(sheet: Sheet, rule: str, algorithm: str, variant: str | None, column: Column) -> dict[str, Any]:
    cell, protocol = sheet.cell(rule, algorithm, variant, column), sheet.protocol
    figures = Spread.of(cell.accuracies.values()) if cell.outcomes else (None, None, None)
    limit = [f"scored on at most {protocol.max_test_images:,} images"] if protocol.max_test_images else []
    values = [
        protocol.dataset,
        algorithm,
        rule,
        variant or "",
        ";".join(protocol.domains[env] for env in column.train_envs),
        protocol.domains[column.target],
        len(cell.outcomes),
        *(figure and round(figure, 10) for figure in figures),
        protocol.harness,
        protocol.network["backbone"],
        protocol.steps,
        sheet.groups[0].slot.protocol,
        "; ".join([*cell.gaps, *protocol.differences, *limit]),
    ]
    return dict(zip(TIDY_COLUMNS, values, strict=True))


def _winners(cell: Cell) -> dict[str, Any]:
    return {
        "trials": [
            {
                "trial_seed": trial,
                "accuracy": accuracy,
                "run_id": pick.run.id,
                "step": pick.record["step"],
                "hparams": pick.run.hparams,
                "dsi": dsi,
            }
            for trial, (accuracy, pick, _, dsi) in cell.outcomes.items()
        ]
    }
