"""The tables' cells as flat records, for CSV, JSON and pandas."""

from typing import Any

from oodbench.reports.cells import Cell, Column
from oodbench.reports.tables.estimates import Spread
from oodbench.reports.tables.notes import cell_notes
from oodbench.reports.view import Line, View

TIDY_COLUMNS = (
    *("dataset", "algorithm", "selection", "dsi", "train_domains", "test_domain", "n", "mean", "std", "stderr"),
    *("harness", "backbone", "steps", "protocol", "notes", "row", "posthoc", "metric", "diff", "diff_low", "diff_high"),
)


def tidy(view: View, line: Line, column: Column) -> dict[str, Any]:
    sheet, cell, (row, variant) = view.sheet, view.cell(line, column), line
    protocol, recipe = sheet.protocol, sheet.recipes[row]
    figures = Spread.of(cell.values.values()) if cell.values else (None, None, None)
    picked = [outcome.pick.run.protocol for outcome in cell.outcomes.values()]
    backbones = [own.network["backbone"] for own in picked] or [(protocol.network | recipe.hparams)["backbone"]]
    notes = cell_notes(view, line, column)
    differences: list[float | None] = [None, None, None]
    if found := view.against_baseline(line, column):
        differences = [found.mean, *(found.limits or (None, None))]
        interval = {"trials": "is over trials", "images": "is over test images, and leaves out training noise"}
        notes.append(
            f"diff is from {view.baseline}" + f", and its interval {interval[found.unit]}" * bool(found.limits)
        )
    values = [
        protocol.dataset,
        recipe.algorithm,
        view.rule,
        variant if sheet.is_dsi(variant) else "",
        sheet.train_domains(column),
        sheet.test_domain(column),
        len(cell.outcomes),
        *map(_rounded, figures),
        protocol.harness,
        ";".join(dict.fromkeys(backbones)),
        recipe.steps or protocol.steps,
        protocol.key,
        "; ".join(notes),
        row,
        variant or "",
        view.metric,
        *map(_rounded, differences),
    ]
    return dict(zip(TIDY_COLUMNS, values, strict=True))


def _rounded(figure: float | None) -> float | None:
    return figure and round(figure, 10)


def winners(cell: Cell) -> list[dict[str, Any]]:
    return [
        {
            "trial_seed": trial,
            "accuracy": accuracy,
            "value": cell.values[trial],
            "run_id": pick.run.id,
            "step": pick.checkpoint.step,
            "hparams": pick.run.hparams,
            "dsi": tried.as_json() if tried and applied and applied.method == "dsi" else None,
            "posthoc": tried and tried.as_json(),
        }
        for trial, (accuracy, pick, _, applied, tried) in cell.outcomes.items()
    ]
