"""Tables over several rules, or several datasets."""

from collections.abc import Sequence

from oodbench.networks import SMALL_CNNS
from oodbench.reports.sheets import POOLED, Sheet
from oodbench.reports.tables import captions
from oodbench.reports.tables.estimates import INCOMPLETE, MISSING, Estimate, SpreadName, gain_entries, line_estimates
from oodbench.reports.tables.notes import gap_notes, table_notes
from oodbench.reports.tables.table import Table
from oodbench.reports.view import Line, View
from oodbench.results.metrics import METRICS


def pooled_table(views: Sequence[View], spread: SpreadName) -> Table:
    """The variation paper's Table 1: each view's rule picks among the checkpoints of all algorithms."""
    sheet, pool = views[0].sheet, Line(POOLED)
    caption = captions.describe_figures(views[0], [cell for view in views for cell in view.cells(pool)], spread)
    caption += f" Each rule picks among all checkpoints of {', '.join(sheet.rows)}. "
    caption += " ".join(f"{view.rule}: {captions.describe_rule(sheet, view.rule)}." for view in views)
    gains = {view.rule: view.gain(pool, pool, base_rule="validation") for view in views if view.rule != "validation"}
    caption = " ".join([caption, "Gain is over validation.", *captions.describe_intervals(gains.values())])
    shown = [*map(sheet.label, sheet.columns), *["Avg"] * (len(sheet.columns) > 1)]
    header = ["Rule", *shown, "Gain", "95% interval"]
    table = Table(f"{sheet.title}: the rules compared, algorithms pooled", caption, header)
    if len({settings.model_dump_json() for settings in sheet.rule_settings.values()}) > 1:
        table.caption += f" The pool has the rule settings of {sheet.rows[0]}."
    for view in views:
        entries = (estimate.entry(spread) for estimate in line_estimates(view, pool)[: len(shown)])
        table.add(
            view.rule, *entries, *(gain_entries(gains[view.rule], view.metric) if view.rule in gains else ("", ""))
        )
    table.notes = table_notes(views[0], [note for view in views for note in gap_notes(view, pool, view.rule)])
    return table


def averages_table(views: Sequence[View], spread: SpreadName) -> Table:
    """DomainBed's table over datasets. The views have one rule."""
    rule, sheets, metrics = views[0].rule, [view.sheet for view in views], {view.metric for view in views}
    figure = captions.describe_metric(views[0].metric) if len(metrics) == 1 else "of each column's metric"
    choosers = captions.for_rows({sheet.title: captions.describe_rule(sheet, rule) for sheet in sheets})
    caption = f"Mean {figure} over each dataset's test domains; ± is {captions.SPREADS[spread]}, over trials."
    comparable = len(metrics) == 1 and _comparable(sheets)
    names = [view.sheet.title + f", {METRICS[view.metric].description}" * (len(metrics) > 1) for view in views]
    header = ["Algorithm", *names, *["Avg"] * comparable]
    table = Table(f"Averages: {rule} selection", f"{caption} Selected by {choosers}.", header)
    if not comparable:
        table.notes.append("There is no overall average, because these columns' protocols differ.")
    lines = dict.fromkeys(line for view in views for line in view.lines)
    rows = list(dict.fromkeys(line.row for line in lines))
    for line in sorted(lines, key=lambda line: rows.index(line.row)):
        estimates = [_marked(line_estimates(view, line)[-1], view.sheet) for view in views]
        overall = Estimate.average(estimates)._replace(by_trial={})
        entries = (estimate.entry(spread) for estimate in [*estimates, *[overall] * comparable])
        table.add(_label(sheets, line), *entries)
    if any(INCOMPLETE in entry.text or entry.text == MISSING for row in table.rows for entry in row[1:]):
        table.notes.append(f"{MISSING} and {INCOMPLETE}: that dataset's table says what is missing or in doubt.")
    if any(row[0].text.endswith(captions.UNLABELLED) for row in table.rows):
        table.notes.append(f"{captions.UNLABELLED} saw unlabelled test images, as that dataset's table says.")
    if refused := [view.sheet.title for view in views if view.refused_metric]:
        table.notes.append(f"Only accuracy can be given for {', '.join(refused)}, whose runs stored no predictions.")
    return table


def _marked(estimate: Estimate, sheet: Sheet) -> Estimate:
    cautioned = any(caution.concerns(*column) for caution in sheet.cautions for column in sheet.columns)
    in_doubt = bool(sheet.protocol.differences or sheet.protocol.max_test_images or cautioned)
    return estimate._replace(incomplete=estimate.incomplete or in_doubt)


def _label(sheets: Sequence[Sheet], line: Line) -> str:
    row, variant = line
    mark = captions.UNLABELLED * any(
        captions.adapts(sheet, row) or captions.streams(sheet, variant) for sheet in sheets
    )
    if any(sheet.is_dsi(variant) for sheet in sheets):
        return f"{row}* ({variant}){mark}"
    return (f"{row} + {variant}" if variant else row) + mark


def _comparable(sheets: Sequence[Sheet]) -> bool:
    """Each dataset once, all trained alike. Small images have networks of their own, as in DomainBed's average."""
    protocols = [sheet.protocol for sheet in sheets]
    shared = {"harness", "steps", "holdout_fraction", "max_test_images", "max_validation_images"}
    shared |= {"task", "uda_holdout_fraction"}
    procedures = {(str(s.protocol.model_dump(include=shared)), s.by_target) for s in sheets}
    large = [protocol for protocol in protocols if protocol.network["backbone"] not in SMALL_CNNS]
    networks = {(str(protocol.network), protocol.image_size) for protocol in large}
    return len(procedures) == 1 and len(networks) <= 1 and len({p.dataset for p in protocols}) == len(protocols)
