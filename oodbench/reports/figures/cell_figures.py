"""The figures of one cell of a table, and the captions that all of a table's cells share."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from oodbench.reports.cells import Column, gaps_of
from oodbench.reports.figures import errors
from oodbench.reports.figures.charts import Panels
from oodbench.reports.figures.curves import training_curves
from oodbench.reports.figures.search import search_charts
from oodbench.reports.tables.captions import describe_rule, scored_images
from oodbench.reports.view import Line, View
from oodbench.results.catalogue import Catalogue, read_catalogue
from oodbench.results.metrics.ece import BINS
from oodbench.results.predictions import Unavailable


class CellFigures(NamedTuple):
    curves: Panels | None
    confusion: errors.Confusion | None
    calibration: Panels | None
    mistakes: list[errors.Mistake]
    notes: list[str]


def cell_figures(view: View, line: Line, column: Column, catalogue: Catalogue | None) -> CellFigures | None:
    """None for a cell with no result. A post-hoc line has no curves of its own."""
    cell = view.sheet.cell(view.rule, *line, column)
    if not cell.outcomes:
        return None
    curves = None if line.variant else training_curves(cell.outcomes, with_test=not view.sheet.corruption)
    trials, reasons, n_classes = [], defaultdict(list), 0
    for trial, outcome in cell.outcomes.items():
        try:
            predictions = outcome.predictions()
            trials.append(errors.Answers.of(outcome, predictions))
            n_classes = predictions.n_classes
        except Unavailable as error:
            reasons[str(error)].append(trial)
    notes = [f"Incomplete: {gap}." for gap in cell.gaps]
    notes += [f"No confusions, calibration or mistakes: {gap}." for gap in gaps_of(reasons)]
    if not trials:
        return CellFigures(curves, None, None, [], notes)
    answers = errors.Answers.joined(trials)
    confusion = errors.confusion(answers, catalogue.classes if catalogue else [f"class {n}" for n in range(n_classes)])
    if catalogue is None:
        notes.append("The catalogue that names the classes and pictures is missing or damaged.")
    mistakes = errors.confident_mistakes(answers) if catalogue else []
    return CellFigures(curves, confusion, errors.calibration(answers), mistakes, notes)


def line_figure(view: View, line: Line) -> Panels | None:
    return None if line.variant else search_charts(view, line.row)


def catalogue_of(root: Path, view: View) -> Catalogue | None:
    try:
        return read_catalogue(root, view.sheet.protocol.data)
    except Unavailable:
        return None


def captions(view: View) -> dict[str, str]:
    """By the kind of figure."""
    sheet = view.sheet
    reads = "An analysis that reads test labels. " * sheet.has_targets
    images = f"{scored_images(sheet)}, with the trials' predictions counted together"
    test = " The dashed lines read test accuracy; they are an analysis." * (sheet.has_targets and not sheet.corruption)
    return {
        "hyperparameters": (
            f"A point is one draw in one trial, at its best checkpoint. The score is {describe_rule(sheet, view.rule)}."
        ),
        "training curves": (
            "The picked run of each trial. Validation is on the training domains' held-out splits, and a logged value"
            f" is its mean since the checkpoint before.{test}"
        ),
        "confusion matrix": (
            f"{reads}Images by true class (rows) and predicted class (columns), shaded by their share of the row, on"
            f" {images}. Of more than {errors.MAX_CLASSES} classes, it has the {errors.KEPT_CLASSES} in the most"
            " frequent confusions."
        ),
        "calibration": f"{reads}Accuracy against mean confidence in {BINS} equal bins, on {images}.",
        "mistakes": (
            f"{reads}The most confident, as true class → predicted class."
            + " The pictures are shown without their corruption." * bool(sheet.corruption)
        ),
    }
