"""Every picked model's predictions as CSV, one line per test image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from oodbench.core.errors import UserError
from oodbench.core.files import whole
from oodbench.core.wording import counted
from oodbench.reports.cells import Outcome
from oodbench.reports.formats.escaping import write_csv
from oodbench.reports.view import View
from oodbench.results.catalogue import Catalogue, read_catalogue
from oodbench.results.predictions import NO_CLASS, Unavailable

COLUMNS = ("row", "posthoc", "selection", "test_domain", "trial", "path", "label", "predicted", "confidence")


def write_predictions(root: Path, views: Sequence[View], path: Path) -> list[str]:
    """Returns a note for each reason why a model was left out. It streams, as a large sweep has millions of lines."""
    catalogue_of, skipped, n_written = cache(partial(read_catalogue, root)), Counter[str](), 0

    def lines() -> Iterator[dict[str, Any]]:
        nonlocal n_written
        for view, line, column in ((v, line, c) for v in views for line in v.lines for c in v.sheet.columns):
            sheet = view.sheet
            for trial, outcome in sheet.cell(view.rule, *line, column).outcomes.items():
                model = {"row": line.row, "posthoc": line.variant or "", "selection": view.rule, "trial": trial}
                model |= {"table": sheet.title, "train_domains": sheet.train_domains(column)}
                try:
                    yield from (model | image for image in _images(outcome, catalogue_of(sheet.protocol.data)))
                    n_written += 1
                except Unavailable as error:
                    skipped[str(error)] += 1

    sheets = {view.sheet for view in views}
    is_ambiguous = len(sheets) > 1 or not all(sheet.by_target for sheet in sheets)
    with whole(path) as scratch, scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        write_csv(file, [*COLUMNS, *["table", "train_domains"] * is_ambiguous], lines())
        if not n_written:
            raise UserError(f"there are no predictions to write: {min(skipped, default='no run has finished')}")
    return [f"Left out {counted(number, 'model')}: {reason}." for reason, number in skipped.items()]


def _images(outcome: Outcome, catalogue: Catalogue) -> Iterator[dict[str, Any]]:
    predictions, envs = outcome.predictions(), [outcome.group.target] * len(outcome.predictions())
    if outcome.group.target is None:
        envs = [env for env, own in outcome.plain_predictions().items() for _ in range(len(own))]
    columns = (predictions.indices, predictions.labels, predictions.predicted, predictions.confidence)
    for env, index, label, predicted, confidence in zip(envs, *map(np.ndarray.tolist, columns), strict=True):
        yield {
            "test_domain": catalogue.domains[env],
            "path": catalogue.path(env, index),
            "label": catalogue.classes[label],
            "predicted": "" if predicted == NO_CLASS else catalogue.classes[predicted],
            "confidence": confidence,
        }
