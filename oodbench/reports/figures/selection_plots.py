"""The variation paper's figures, and learning curves."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import safe_open

from oodbench.core import layout
from oodbench.reports.cells import Column
from oodbench.reports.figures.plots import MAX_PANELS, Plot, colour, legend, panels, the_first
from oodbench.reports.sheets import Sheet
from oodbench.results.records import Checkpoint
from oodbench.results.scores import validation_accuracy
from oodbench.results.variations import PLAIN, model_variation, shared_estimate

ENVELOPE_DELTAS = (0.0, 0.15, 0.3)
_MAX_POINTS = 100_000
_MAX_CHECKPOINTS = 1500
"""In one panel. More would only hide each other."""


def learning_curves(sheet: Sheet, rule: str) -> Iterator[Plot]:
    columns = sheet.columns[:MAX_PANELS]
    figure, every_axes = panels(len(columns))
    handles = {}
    for axes, column in zip(every_axes, columns, strict=True):
        for number, row in enumerate(sheet.rows):
            for outcome in list(sheet.cell(rule, row, None, column).outcomes.values())[:1]:
                records = outcome.pick.run.checkpoints
                steps = [record.step for record in records]
                validation = [100 * validation_accuracy(record, column.train_envs) for record in records]
                (handles[row],) = axes.plot(steps, validation, ".-", color=colour(number))
                test = [100 * _test_accuracy(record, column) for record in records]
                axes.plot(steps, test, "x--", color=colour(number), markersize=4)
        axes.set(title=sheet.label(column), xlabel="step", ylabel="accuracy, %")
    if handles:
        legend(figure, handles)
        caption = (
            f"An analysis that reads test accuracy. The run that the {rule} rule picked in the first trial: validation"
            f" accuracy (solid) and test accuracy (dashed).{the_first(len(columns), len(sheet.columns), 'columns')}"
        )
        yield Plot(f"{sheet.title}: learning curves", caption, figure)


def _test_accuracy(checkpoint: Checkpoint, column: Column) -> float:
    assert column.target is not None
    return checkpoint.accuracy(column.target, "in")


def selection_scatter(sheet: Sheet) -> Iterator[Plot]:
    """Figure 3."""
    delta = sheet.rule_settings[sheet.rows[0]].delta
    estimate = shared_estimate(run for group in sheet.groups for run in group.runs)
    measure = "variation" if estimate == PLAIN else "corrected variation"
    columns = sheet.columns[: MAX_PANELS // 2]
    figure, every_axes = panels(2 * len(columns))
    per_row, random, is_sample = max(1, _MAX_CHECKPOINTS // len(sheet.rows)), np.random.default_rng(0), False
    handles = {}
    for position, column in enumerate(columns):
        by_accuracy, by_variation = every_axes[2 * position : 2 * position + 2]
        for number, row in enumerate(sheet.rows):
            groups = filter(None, (sheet.group(row, column, trial) for trial in sheet.trials))
            points = [
                (
                    100 * validation_accuracy(record, column.train_envs),
                    variation,
                    100 * _test_accuracy(record, column),
                )
                for group in groups
                for run in group.runs
                for record in run.checkpoints
                if (variation := model_variation(run, record, delta, estimate)) is not None
            ]
            if points:
                is_sample |= len(points) > per_row
                validation, variations, test = random.permutation(np.array(points))[:per_row].T
                handles[row] = by_accuracy.scatter(validation, test, s=14, linewidths=0, color=colour(number))
                by_variation.scatter(variations, test, s=14, linewidths=0, color=colour(number))
        by_accuracy.set(title=sheet.label(column), xlabel="validation accuracy, %", ylabel="test accuracy, %")
        by_variation.set(title=sheet.label(column), xlabel=measure, ylabel="test accuracy, %")
    if handles:
        legend(figure, handles)
        caption = (
            "An analysis that reads test accuracy. A point is a checkpoint with an informative feature (δ ="
            f" {delta:g})."
            + f" A panel has at most {per_row:,} of a row's checkpoints, drawn at random." * is_sample
            + the_first(len(columns), len(sheet.columns), "columns")
        )
        yield Plot(f"{sheet.title}: what predicts test accuracy", caption, figure)


def envelope(available: np.ndarray, everywhere: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least rising function that no feature lies above."""
    order = available.argsort()
    return available[order], np.maximum.accumulate(everywhere[order])


def expansion_plot(sheet: Sheet, root: Path) -> Iterator[Plot]:
    """Figure 1."""
    targets = {
        run.id: (sheet.label(column), run.protocol.variation_samples)
        for column in sheet.columns
        for group in sheet.groups
        if (group.place.train_envs, group.target) == column
        for run in group.runs
    }
    # A run may have been measured on both kinds of samples. It counts once, on those that its protocol names.
    paths: dict[str, Path] = {}
    for path in sorted(root.glob(f"expansion/*/{layout.EXPANSION}")):
        with safe_open(path, "np") as file:
            run_id, samples = file.metadata()["run_id"], file.metadata().get("samples", "validation")
        if run_id in targets and (run_id not in paths or samples == targets[run_id][1]):
            paths[run_id] = path
    found: dict[str, list[np.ndarray]] = {}
    bounds = []
    for run_id, path in paths.items():
        with safe_open(path, "np") as file:
            names = ("variation_available", "variation_all", "informativeness")
            found.setdefault(targets[run_id][0], []).append(np.stack([file.get_tensor(name) for name in names]))
            bounds.append(file.get_tensor("sup_variation_lower_bound").item())
    for target, measures in sorted(found.items())[:MAX_PANELS]:
        available, everywhere, informativeness = features = np.hstack(measures)
        figure, every_axes = panels(len(ENVELOPE_DELTAS))
        for axes, delta in zip(every_axes, ENVELOPE_DELTAS, strict=True):
            kept = informativeness >= delta
            x, y, shade = features[:, kept][:, :: 1 + kept.sum() // _MAX_POINTS]
            points = axes.scatter(x, y, c=shade, s=3, vmin=0, vmax=informativeness.max(), rasterized=True)
            axes.step(*envelope(available[kept], everywhere[kept]), where="post", color="red")
            axes.set(title=f"δ = {delta:g}", xlabel="V on the training domains", ylabel="V on all domains")
            axes.set(xlim=(0, 1.05 * available.max() or 1), ylim=(0, 1.05 * everywhere.max() or 1))
        figure.colorbar(points, ax=every_axes, label="informativeness")
        caption = (
            f"An analysis that reads the test domain. A point is one of {len(available):,} features of"
            f" {len(measures)} models, and the red line is the envelope of those with informativeness δ or more."
            " Over this dataset's models, a search over directions puts V^sup on the training domains at no less"
            f" than {min(bounds):.2f} to {max(bounds):.2f}."
            + f" Only the first {MAX_PANELS} of {len(found)} columns have this figure."
            * (len(found) > MAX_PANELS)
        )
        yield Plot(f"{sheet.title}: expansion function for {target}", caption, figure)
