"""Notes on what a table's rows differ in, besides their algorithm."""

from collections import defaultdict

from oodbench.datasets.shared_hparams import PHOTO_HPARAMS
from oodbench.reports.sheets import Sheet
from oodbench.results.recipes import Recipe


def unequal_hparams(sheet: Sheet) -> list[str]:
    """One note for each setting that some row holds at a value which another does not."""
    settings = {row: [run.hparams | {"steps": run.protocol.steps} for run in sheet.runs(row)] for row in sheet.rows}
    stated = {name for recipe in sheet.recipes.values() for name in (*recipe.hparams, *recipe.grid, *recipe.search)}
    notes = []
    for name in dict.fromkeys([*PHOTO_HPARAMS, "steps", *sorted(stated)]):
        rows: dict[str, list[str]] = defaultdict(list)
        for row, runs in settings.items():
            if values := {str(run[name]) for run in runs if name in run}:
                rows[values.pop() if len(values) == 1 else _varied(sheet.recipes[row], name)].append(row)
        if len(rows) > 1:
            listed = "; ".join(f"{value} for {', '.join(own)}" for value, own in rows.items())
            notes.append(f"The algorithms differ in {name}: {listed}.")
    return notes


def _varied(recipe: Recipe, name: str) -> str:
    if name in recipe.search:
        return " ".join(f"{kind} {limits}" for kind, limits in recipe.search[name].items())
    return f"each of {recipe.grid[name]}" if name in recipe.grid else "several values"
