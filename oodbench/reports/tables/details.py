"""Tables beyond the papers': how sure DSI's gains are, how good the rules are, and what won."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from oodbench.reports.cells import Cell, Column, Outcome
from oodbench.reports.comparisons import NORMAL_95, paired_variance, trial_half_width
from oodbench.reports.sheets import POOLED
from oodbench.reports.tables.captions import describe_rule, line_label, sentence_case
from oodbench.reports.tables.draws import varying_hparams, written_hparams
from oodbench.reports.tables.estimates import MISSING, written
from oodbench.reports.tables.notes import written_settings
from oodbench.reports.tables.table import Table
from oodbench.reports.view import Line, View
from oodbench.results.metrics import METRICS
from oodbench.results.predictions import Unavailable
from oodbench.results.rules import Candidate


def _cells(view: View, lines: Sequence[Line]) -> Iterator[tuple[Line, Column, Cell]]:
    for line in lines:
        for column in view.sheet.columns:
            if (cell := view.cell(line, column)).outcomes:
                yield line, column, cell


def gains_table(view: View) -> Table:
    """DSI's own figures, which are counts of right and wrong predictions whatever the metric."""
    sheet, rule, view = view.sheet, view.rule, replace(view, metric="accuracy")
    caption = (
        "DSI's gain in points of accuracy, with two paired 95% intervals: Student's t over trials, and one trial's"
        " sampling error over the test images. Preserved and corrected are the percentages of the base method's right"
        " and wrong predictions that DSI gets right. Stops are the percentages of images that end at each level,"
        f" untouched first. Selected by {describe_rule(sheet, rule)}."
    )
    header = [
        "Algorithm",
        "Test domain",
        "Gain",
        "Over trials",
        "Over images",
        "Preserved",
        "Corrected",
        "Calls per image",
        "Stops",
    ]
    table = Table(f"{sheet.title}: DSI's gains under {rule} selection", caption, header, label_columns=2)
    for line, column, cell in _cells(view, [line for line in view.lines if sheet.is_dsi(line.variant)]):
        base = view.cell(Line(line.row), column).values
        gains = [accuracy - base[trial] for trial, accuracy in cell.values.items()]
        tests = [outcome.tried.test for outcome in cell.outcomes.values() if outcome.tried]
        right = sum(test.base_accuracy * test.images for test in tests)
        wrong = sum(test.images for test in tests) - right
        variance = fmean(paired_variance(test.corrected, test.spoilt, test.images) for test in tests)
        depth = max(len(test.level_shares) for test in tests)
        stops = [fmean((test.level_shares + [0] * depth)[level] for test in tests) for level in range(depth)]
        table.add(
            line_label(view, line),
            sheet.label(column),
            f"{fmean(gains):+.1f}",
            _interval(fmean(gains), trial_half_width(gains)),
            _interval(fmean(gains), 100 * NORMAL_95 * math.sqrt(variance)),
            _percent(right - sum(test.spoilt for test in tests), right),
            _percent(sum(test.corrected for test in tests), wrong),
            f"{fmean(test.denoiser_calls for test in tests):.1f}",
            " / ".join(f"{100 * share:.0f}" for share in stops),
        )
    return table


def _interval(centre: float, half_width: float | None) -> str:
    return "one trial" if half_width is None else f"{centre - half_width:+.1f} to {centre + half_width:+.1f}"


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}" if whole >= 0.5 else "none"


def rule_quality_table(views: Sequence[View]) -> Table:
    """The views differ in their rule alone."""
    sheet, metric = views[0].sheet, views[0].metric
    name = METRICS[metric].description
    caption = (
        f"An analysis that reads test {name}. Regret is by how much the rule's pick trails the best checkpoint; rank"
        f" correlation is Spearman's, between the rule's scores and test {name}. Means over test domains and trials."
    )
    header = ["Rule", "Candidates from", "Candidates", "Regret", "Rank correlation"]
    table = Table(f"{sheet.title}: how well the rules select", caption, header, label_columns=2)
    for view in views:
        for row in [*sheet.rows, *[POOLED] * (len(sheet.rows) > 1 and len(sheet.metrics) == 1)]:
            try:
                found = [_quality(view, outcome) for outcome in view.outcomes(Line(row))]
            except Unavailable:
                found = []
            if not found:
                table.add(view.rule, row, *[MISSING] * 3)
                continue
            counts, regrets, correlations = zip(*found, strict=True)
            defined = [correlation for correlation in correlations if correlation is not None]
            correlation = f"{fmean(defined):+.2f}" if defined else MISSING
            table.add(view.rule, row, f"{fmean(counts):.0f}", written(fmean(regrets), metric), correlation)
    return table


def _quality(view: View, outcome: Outcome) -> tuple[int, float, float | None]:
    """The number of candidates, the regret and the rank correlation."""
    from scipy.stats import spearmanr

    metric, group = METRICS[view.metric], outcome.group

    def merit(candidate: Candidate) -> float:
        return metric.sign * metric.scale * candidate.test_value(view.metric, group.target)

    scored = group.candidates(view.rule)
    scores, merits = [candidate.score for candidate in scored], list(map(merit, scored))
    regret = max([*merits, *map(merit, group.candidates("validation"))]) - merit(outcome.pick)
    varies = len(set(scores)) > 1 and len(set(merits)) > 1
    return len(scored), regret, spearmanr(scores, merits).statistic if varies else None


def winners_table(view: View) -> Table:
    sheet, name = view.sheet, METRICS[view.metric].description
    caption = (
        f"What is behind each cell, selected by {describe_rule(sheet, view.rule)}. Hyperparameters that never vary are"
        " left out."
    )
    header = ["Algorithm", "Test domain", "Trial", "Run", "Step", "Settings", sentence_case(name)]
    table = Table(f"{sheet.title}: the winners of {view.rule} selection", caption, header, label_columns=6)
    varying = {row: varying_hparams(sheet, row) for row in sheet.rows}
    for line, column, cell in _cells(view, view.lines):
        for trial, (_, pick, _, _, tried) in cell.outcomes.items():
            settings = written_hparams(pick.run.hparams, varying[line.row])
            if tried and line.variant:
                settings = written_settings(tried.setting)
            place = [line_label(view, line), sheet.label(column), str(trial), pick.run.id, str(pick.checkpoint.step)]
            table.add(*place, settings, written(cell.values[trial], view.metric))
    return table
