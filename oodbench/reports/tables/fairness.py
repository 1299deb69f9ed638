"""Notes on what a table's rows differ in."""

from collections.abc import Sequence
from typing import Any

from oodbench.datasets.shared_hparams import PHOTO_HPARAMS, RECIPE_DEFAULTS
from oodbench.reports.sheets import Sheet
from oodbench.reports.tables.captions import for_rows
from oodbench.results.recipes import Recipe
from oodbench.results.records import Run

_OF_A_ZERO_SHOT_MODEL = ("backbone", "prompts", "class_names")


def unequal_hparams(sheet: Sheet) -> list[str]:
    """One note for each setting that some row holds at a value which another does not."""
    settings = {row: _distinct_settings(sheet.runs(row)) for row in sheet.rows}
    stated = {name for recipe in sheet.recipes.values() for name in (*recipe.hparams, *recipe.grid, *recipe.search)}
    algorithms = {row: sheet.recipes[row].algorithm for row in sheet.rows}
    # A label that is not its algorithm's name does not tell which that is.
    is_hidden = len(set(algorithms.values())) > 1 and any(not row.startswith(name) for row, name in algorithms.items())
    notes = [f"The rows differ in algorithm: {for_rows(algorithms)}."] * is_hidden
    for name in dict.fromkeys([*PHOTO_HPARAMS, "steps", *sorted(stated)]):
        own = {}
        for row, runs in settings.items():
            if algorithms[row] == "ZeroShot" and name not in _OF_A_ZERO_SHOT_MODEL:
                continue
            if values := {str(run[name]) for run in runs if name in run}:
                is_stated = name in sheet.recipes[row].search or name in sheet.recipes[row].grid
                own[row] = _varied(sheet.recipes[row], name) if is_stated or len(values) > 1 else values.pop()
        if len(set(own.values())) > 1:
            notes.append(f"The rows differ in {name}: {for_rows(own)}.")
    return notes


def _distinct_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    distinct = {(run.hparams_text, run.protocol.steps): run for run in runs}
    return [RECIPE_DEFAULTS | run.hparams | {"steps": run.protocol.steps} for run in distinct.values()]


def _varied(recipe: Recipe, name: str) -> str:
    if name in recipe.search:
        return " ".join(f"{kind} {limits}" for kind, limits in recipe.search[name].items())
    return f"each of {recipe.grid[name]}" if name in recipe.grid else "several values"
