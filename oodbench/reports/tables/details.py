"""Tables beyond the papers': how sure DSI's gains are, how good the rules are, and what won."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from oodbench.reports.sheets import POOLED, Cell, Column, Sheet
from oodbench.reports.tables.accuracy import MISSING, describe_rule, row_label
from oodbench.reports.tables.table import Table
from oodbench.results.posthoc import Scores

_NORMAL_95 = 1.959964


def _cells(sheet: Sheet, rule: str, variants: Sequence[str | None]) -> Iterator[tuple[str, str, Column, Cell]]:
    for row in sheet.rows:
        for variant in variants:
            for column in sheet.columns:
                if (cell := sheet.cell(rule, row, variant, column)).outcomes:
                    yield row, row_label(sheet, rule, row, variant), column, cell


def gains_table(sheet: Sheet, rule: str) -> Table:
    caption = (
        "DSI's gain in points with two paired 95% intervals: Student's t over trials, and one trial's sampling error"
        " over the test images. Preserved and corrected are the percentages of the base method's right and wrong"
        " predictions that DSI gets right. Stops are the percentages of images that end at each level, untouched first."
        f" Selected by {describe_rule(sheet, rule)}."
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
    for row, label, column, cell in _cells(sheet, rule, sheet.variants(rule)):
        base = sheet.cell(rule, row, None, column).accuracies
        gains = [accuracy - base[trial] for trial, accuracy in cell.accuracies.items()]
        tests = [outcome.tried.test for outcome in cell.outcomes.values() if outcome.tried]
        right = sum(test.base_accuracy * test.images for test in tests)
        wrong = sum(test.images for test in tests) - right
        depth = max(len(test.level_shares) for test in tests)
        stops = [fmean((test.level_shares + [0] * depth)[level] for test in tests) for level in range(depth)]
        table.add(
            label,
            sheet.label(column),
            f"{fmean(gains):+.1f}",
            _interval(fmean(gains), trial_half_width(gains)),
            _interval(fmean(gains), 100 * _NORMAL_95 * math.sqrt(fmean(map(_paired_variance, tests)))),
            _percent(right - sum(test.spoilt for test in tests), right),
            _percent(sum(test.corrected for test in tests), wrong),
            f"{fmean(test.denoiser_calls for test in tests):.1f}",
            " / ".join(f"{100 * share:.0f}" for share in stops),
        )
    return table


def trial_half_width(gains: Sequence[float]) -> float | None:
    from scipy.special import stdtrit

    return stdtrit(len(gains) - 1, 0.975) * stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else None


def _paired_variance(test: Scores) -> float:
    n, up, down = test.images, test.corrected, test.spoilt
    return float(((up + down) / n - ((up - down) / n) ** 2) / n)


def _interval(centre: float, half_width: float | None) -> str:
    return "one trial" if half_width is None else f"{centre - half_width:+.1f} to {centre + half_width:+.1f}"


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}" if whole >= 0.5 else "none"


def rule_quality_table(sheet: Sheet, rules: Sequence[str]) -> Table:
    from scipy.stats import spearmanr

    caption = (
        "An analysis that reads test accuracy. Regret is the points by which the rule's pick trails the best"
        " checkpoint; rank correlation is Spearman's, between the rule's scores and test accuracy. Means over test"
        " domains and trials."
    )
    header = ["Rule", "Candidates from", "Candidates", "Regret", "Rank correlation"]
    table = Table(f"{sheet.title}: how well the rules select", caption, header, label_columns=2)
    for rule in rules:
        for row in [*sheet.rows, *[POOLED] * (len(sheet.rows) > 1)]:
            counts: list[float] = []
            regrets, correlations = [], []
            for column in sheet.columns:
                for outcome in sheet.cell(rule, row, None, column).outcomes.values():
                    scored, every = map(outcome.group.candidates, (rule, "validation"))
                    scores, accuracies = [c.score for c in scored], [c.test_accuracy(column.target) for c in scored]
                    counts.append(len(scored))
                    regrets.append(100 * max(c.test_accuracy(column.target) for c in every) - outcome.accuracy)
                    if len(set(scores)) > 1 and len(set(accuracies)) > 1:
                        correlations.append(spearmanr(scores, accuracies).statistic)
            figures = [
                f"{fmean(values):{form}}" if values else MISSING
                for values, form in [(counts, ".0f"), (regrets, ".1f"), (correlations, "+.2f")]
            ]
            table.add(rule, row, *figures)
    return table


def winners_table(sheet: Sheet, rule: str) -> Table:
    caption = (
        f"What is behind each cell, selected by {describe_rule(sheet, rule)}. Hyperparameters that never vary are"
        " left out."
    )
    header = ["Algorithm", "Test domain", "Trial", "Run", "Step", "Settings", "Accuracy"]
    table = Table(f"{sheet.title}: the winners of {rule} selection", caption, header, label_columns=6)
    varying = {row: _varying_hparams(sheet, row) for row in sheet.rows}
    for row, label, column, cell in _cells(sheet, rule, [None, *sheet.variants(rule)]):
        for trial, (accuracy, pick, _, _, tried) in cell.outcomes.items():
            settings = tried.setting if tried else {name: pick.run.hparams.get(name) for name in varying[row]}
            text = ", ".join(
                f"{name} {value:.3g}" if isinstance(value, float) and not tried else f"{name} {value}"
                for name, value in settings.items()
            )
            table.add(
                label, sheet.label(column), str(trial), pick.run.id, str(pick.checkpoint.step), text, f"{accuracy:.1f}"
            )
    return table


def _varying_hparams(sheet: Sheet, row: str) -> list[str]:
    drawn = [run.hparams for run in sheet.runs(row)]
    names = dict.fromkeys(name for hparams in drawn[:1] for name in hparams)
    return [name for name in names if any(hparams.get(name) != drawn[0][name] for hparams in drawn)]
