"""DomainBed's per-dataset table, which with DSI is that paper's Tables 1 to 4, 7 and 8."""

from dataclasses import replace

from oodbench.reports.cells import Column
from oodbench.reports.tables import captions
from oodbench.reports.tables.estimates import (
    INCOMPLETE,
    MISSING,
    Estimate,
    Spread,
    SpreadName,
    line_estimates,
    written,
    written_difference,
)
from oodbench.reports.tables.notes import table_notes
from oodbench.reports.tables.table import Entry, Table
from oodbench.reports.view import Line, View
from oodbench.results.metrics import METRICS


def title(view: View) -> str:
    named = view.metric != "accuracy" or view.sheet.metrics != ["accuracy"]
    return f"{view.sheet.title}: {view.rule} selection" + f", {METRICS[view.metric].description}" * named


def accuracy_table(view: View, spread: SpreadName, with_bold: bool = False) -> Table:
    sheet, variants = view.sheet, view.sheet.variants(view.rule)
    several, compared = len(sheet.columns) > 1, view.baseline is not None and len(view.lines) > 1
    header = ["Algorithm", *map(sheet.label, sheet.columns), *["Avg", "Worst"] * several]
    table = Table(title(view), _caption(view, spread), header, notes=table_notes(view))
    shown: list[Column | None] = [*sheet.columns, *[None] * several]
    estimates = {line: line_estimates(view, line) for line in view.lines}
    for line, own in estimates.items():
        bases = estimates[Line(line.row)]
        entries = [one.entry(spread, base if line.variant else None) for one, base in zip(own, bases, strict=True)]
        worst = Estimate.worst(own).entry(spread)
        table.add(captions.line_label(view, line), *entries[: len(shown)], *[worst] * several)
    if compared:
        _add_differences(table, view)
    if with_bold:
        _embolden(table, view, estimates, shown)
    for variant in variants:
        gains = [_average_gain(estimates, variant, position) for position in range(len(shown))]
        table.add(f"Average Gain{captions.variant_suffix(view, variant)}", *gains, *[""] * (several + compared))
    return table


def balanced_table(view: View, spread: SpreadName, with_bold: bool) -> Table:
    """Accompanies a table whose test classes are imbalanced."""
    view = replace(view, metric="balanced_accuracy")
    table = accuracy_table(view, spread, with_bold)
    imbalanced = ", ".join(
        view.sheet.label(column) for column in view.sheet.columns if column in view.imbalanced_columns
    )
    table.caption = f"The same models, because the classes of {imbalanced} are imbalanced. {table.caption}"
    return table


def _caption(view: View, spread: SpreadName) -> str:
    cells = [cell for line in view.lines for cell in view.cells(line)]
    caption = captions.describe_figures(view, cells, spread)
    caption += f" Selected by {captions.describe_rule(view.sheet, view.rule)}."
    if view.sheet.variants(view.rule):
        caption += (
            f" {captions.describe_variants(view)} ↑ marks a gain, and ⇑ one larger than both rows' standard deviations"
            " together. Average Gain is the mean ± standard deviation over algorithms"
        )
        caption += ", of the decrease." if METRICS[view.metric].lower_is_better else "."
    return caption


def _embolden(table: Table, view: View, estimates: dict[Line, list[Estimate]], shown: list[Column | None]) -> None:
    """Each column's best, and the lines that cannot be told from it."""
    sign, differences = METRICS[view.metric].sign, []
    for position, column in enumerate(shown):
        merits = {line: sign * mean for line, own in estimates.items() if (mean := own[position].mean) is not None}
        if len(merits) < 2:
            continue
        best = max(merits, key=merits.__getitem__)
        for entries, line in zip(table.rows, estimates, strict=True):
            behind = view.difference(line, best, column) if line != best else None
            differences.append(behind)
            if line == best or (behind and behind.includes_zero):
                entries[1 + position] = entries[1 + position]._replace(bold=True)
    if differences:
        legend = "Bold marks a column's best, and each line whose interval for its difference from that includes zero."
        table.bold_caption = " ".join([legend, *captions.describe_intervals(differences, unless_in=table.caption)])


def _add_differences(table: Table, view: View) -> None:
    differences = [view.against_baseline(line) for line in view.lines]
    table.header.append(f"{'Avg ' * (len(view.sheet.columns) > 1)}vs {view.baseline}")
    for entries, line, difference in zip(table.rows, view.lines, differences, strict=True):
        entries.append(Entry("" if line == (view.baseline, None) else written_difference(difference, view.metric)))
    legend = f"The last column is the difference from the baseline, {view.baseline}."
    table.caption = " ".join([table.caption, legend, *captions.describe_intervals(differences)])


def _average_gain(estimates: dict[Line, list[Estimate]], variant: str, position: int) -> str:
    pairs = [
        (own[position], estimates[Line(line.row)][position])
        for line, own in estimates.items()
        if line.variant == variant
    ]
    gains = [gain for own, base in pairs if (gain := own.gain_over(base)) is not None]
    if not gains:
        return MISSING
    (mean, std, _), metric = Spread.of(gains), pairs[0][0].metric
    text = written(mean, metric, signed=True) + ("" if std is None else f" ± {written(std, metric)}")
    return text + INCOMPLETE * any(own.incomplete for own, _ in pairs)
